"""What runs in the environment of an engine. It has neither Pawl nor Ray, so these import only each other."""
