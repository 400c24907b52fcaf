"""Code that loads stock Hugging Face models, and runs them on sequences that share their prefixes."""
