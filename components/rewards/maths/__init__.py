"""The maths reward, which extracts a final answer and compares it with the row's."""
