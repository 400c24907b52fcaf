"""Rewards that users write as Python functions, in Pawl's, TRL's or verl's signature."""
