"""The trainers, which hold the weights that learn and their optimisers."""
