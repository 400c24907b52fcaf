"""Where things run: Ray pools, local servers and trackers."""
