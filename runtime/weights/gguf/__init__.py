"""Reads GGUF files, and hands out what they hold as if it came from the source checkpoint."""
