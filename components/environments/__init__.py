"""What turns completions into rewards."""
