"""Teachers: asking them, keeping their answers, and bridging another tokenizer."""
