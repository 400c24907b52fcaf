"""The policy behind OpenAI's API."""
