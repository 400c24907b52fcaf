"""The shapes of dataset rows: their columns, messages and tool calls."""
