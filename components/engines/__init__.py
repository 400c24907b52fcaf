"""Samplers: token ids in; token ids, logprobs and weight version out."""
