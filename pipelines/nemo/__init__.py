"""Translation of NeMo RL recipes. `table.py` maps the keys, and Pawl's own schema knows nothing of them."""
