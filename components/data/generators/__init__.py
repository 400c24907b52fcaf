"""The built-in datasets, which are generated from a seed."""
