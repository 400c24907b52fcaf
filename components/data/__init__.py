"""Datasets: the path from files of rows to the prompts and examples of each step."""
