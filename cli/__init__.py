"""The pawl command: parse, call, print."""
