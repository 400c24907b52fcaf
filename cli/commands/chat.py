"""`pawl chat`, which talks to a model."""
