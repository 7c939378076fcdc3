"""A job, the loop that makes it, and its record and metrics."""
