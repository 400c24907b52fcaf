"""Tuned kernels, and the check that admits each of them on the device at hand."""
