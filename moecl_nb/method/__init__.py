"""The paper: experts (3.1), temperature (3.2), weighting (3.3), and the mixture that joins them."""
