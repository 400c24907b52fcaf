"""Images: reading and storing them, and the tokens that stand for them."""
