"""Loads a checkpoint and runs one forward pass over a flat batch."""
