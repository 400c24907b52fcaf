"""The Megatron Core trainer. Only `building` and `support` can be imported where Megatron is not installed."""
