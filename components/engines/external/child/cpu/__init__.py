"""Plain torch stand-ins for the compiled kernels of vLLM and SGLang, used after `pawl engine install --cpu`."""
