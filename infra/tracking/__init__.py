"""Sending a run's metrics to MLflow, Prefect, TensorBoard and W&B."""
