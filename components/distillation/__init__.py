"""Running teachers, caching their outputs, and comparing them with a student that has another tokenizer."""
