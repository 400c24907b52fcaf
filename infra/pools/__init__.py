"""Pools of Ray workers, and how they share devices and weights."""
