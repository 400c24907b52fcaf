"""Pawl's own decoding loop, which the built-in and Megatron engines share. Start reading at `decoding.py`."""
