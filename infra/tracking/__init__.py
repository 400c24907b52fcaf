"""Sending a run's figures to MLflow, TensorBoard and W&B."""
