"""Hashing and copying a Python callable, with everything that it uses."""
