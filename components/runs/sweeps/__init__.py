"""Sweeps: their combinations, their record, the stages that their runs share, and the dropping of runs."""
