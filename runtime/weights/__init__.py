"""Reads a checkpoint, and hands out its tensors by one set of names, a few rows at a time."""
