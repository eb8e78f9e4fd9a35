class LoadError(Exception):
    """The model cannot be served as asked. The message is one line that says what to do."""
