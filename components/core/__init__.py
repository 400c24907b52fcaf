"""Small utilities that every other layer may use."""
