"""Running the notebooks through papermill, and the pages made from what they file."""
