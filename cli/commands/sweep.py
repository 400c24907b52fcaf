"""`pawl sweep`, which trains a run for each combination of values."""
