"""Images, datasets and streams of tasks."""
