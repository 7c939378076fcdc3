"""What all learners share: the estimator interface, the training loop and saving."""
