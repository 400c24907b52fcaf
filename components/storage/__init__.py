"""The run directory, which holds all of a run's state."""
