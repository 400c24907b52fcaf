"""The code that commands share to find a recipe and launch a run."""
