"""`pawl pipeline`, which runs the stages of a pipeline file."""
