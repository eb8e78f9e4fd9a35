"""Rebuilds a source checkpoint's tokenizer, templates and defaults from a GGUF's metadata."""
