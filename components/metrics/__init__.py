"""Metrics of batches, updates and held-out rows, and the decisions that rest on them."""
