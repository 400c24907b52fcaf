"""Chat templates: rendering conversations, and choosing the tokens to train on."""
