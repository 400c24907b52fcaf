"""Loading and checking recipes, and generating their reference page."""
