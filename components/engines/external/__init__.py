"""vLLM and SGLang, each driven in a child process that may belong to another Python environment."""
