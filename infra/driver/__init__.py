"""The state and decisions of the process that drives a run."""
