"""Fits a conversation that has outgrown the context, by dropping its oldest rounds."""
