"""A job, the loop that makes it, its record and metrics, and the cluster."""
