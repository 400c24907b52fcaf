"""External engines such as vLLM and SGLang, each driven in a child process that may use another Python environment."""
