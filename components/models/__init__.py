"""Running stock Hugging Face models on shared prefixes."""
