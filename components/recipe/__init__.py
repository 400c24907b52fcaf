"""The recipe: its schema, its loader and its generated reference."""
