"""Code that runs in an engine's environment, which lacks Pawl. These modules import each other by relative imports."""
