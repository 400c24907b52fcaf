"""From files of rows to the prompts of each step."""
