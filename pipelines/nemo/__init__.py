"""Running NeMo RL's recipes. `table.py` says what becomes of each key; the core schema knows nothing of them."""
