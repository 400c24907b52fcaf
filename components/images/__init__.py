"""Code that reads and stores images, and works out the tokens that stand for them."""
