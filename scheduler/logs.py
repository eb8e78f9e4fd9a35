"""Log lines, as text or as JSON. A record's `fields` are its figures, never a request's text."""

import json
import logging


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__("%(asctime)s %(message)s")
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        if not self._as_json:
            return " ".join([super().format(record), *map(_pair, fields.items())])
        line = {
            "time": round(record.created, 3),
            "level": record.levelname,
            "message": record.getMessage(),
        }
        trace = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(line | fields | trace)


def _pair(field: tuple[str, object]) -> str:
    name, value = field
    return f"{name}={json.dumps(value, ensure_ascii=False) if ' ' in str(value) else value}"


def configure_logs(as_json: bool) -> None:
    """Each process calls this. Call it again after importing a library that has a handler of its
    own, whose lines would otherwise bypass the format.
    """
    for name in ("transformers", "huggingface_hub"):
        logging.getLogger(name).handlers.clear()
        logging.getLogger(name).propagate = True
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    logging.getLogger("reins").setLevel(logging.INFO)
