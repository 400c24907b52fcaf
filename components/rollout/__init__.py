"""Rollouts: sampling groups of completions or episodes from an engine."""
