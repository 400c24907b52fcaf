"""Pipelines of several stages: their file format, their directory, and how they are checked and run."""
