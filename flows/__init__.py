"""The run flow and the step flow."""
