"""One loss and its metrics per task."""
