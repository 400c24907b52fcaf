"""The recipe's settings, as plain dataclasses that need neither torch nor pydantic."""
