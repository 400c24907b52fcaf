"""Serves the policy over OpenAI's API."""
