"""The Megatron Core trainer. Only `building`, `support` and `stock_parts` can be imported without Megatron."""
