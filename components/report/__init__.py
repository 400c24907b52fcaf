"""The HTML report: figures from a run's files, and the page in `assets/` that shows them."""
