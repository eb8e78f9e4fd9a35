class LoadError(Exception):
    """The model cannot be served as asked. The message is one line that says what to do."""


def refusal(reason: str) -> LoadError:
    return LoadError(f"Reins cannot run this model: {reason}. docs/models.md lists those it can.")


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
