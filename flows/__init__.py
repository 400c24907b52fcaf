"""The run flow and the step flows."""
