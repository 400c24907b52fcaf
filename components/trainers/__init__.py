"""Trainers: the owners of the policy's weights and optimiser."""
