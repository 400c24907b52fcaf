"""From files of rows to the prompts and examples of each step."""
