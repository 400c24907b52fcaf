"""Losses: pure functions from per-token tensors to a number."""
