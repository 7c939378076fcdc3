"""Running the notebooks through papermill, their runs on a cluster, and the pages made from what they file."""
