"""Job definitions for Slurm and Kubernetes."""
