"""The comparison of a stored step with the same step computed again."""
