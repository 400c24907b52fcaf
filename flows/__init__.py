"""The Prefect flows of a run. Start with `training_run.py`, which calls a step flow for each step."""
