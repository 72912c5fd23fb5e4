"""How the daemon and its jobs write their logs."""

import json
import logging
from datetime import UTC, datetime

from tunerd_server.telemetry.redaction import Redactor


class _Formatter(logging.Formatter):
    def __init__(self, style: str, redactor: Redactor) -> None:
        super().__init__("%(asctime)s %(message)s" if style == "text" else "%(message)s")
        self._is_json, self._redactor = style == "json", redactor

    def format(self, record: logging.LogRecord) -> str:
        text = self._redactor.text(super().format(record))
        if not self._is_json:
            return text
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        about = {name: getattr(record, name) for name in ("run", "step", "audit") if hasattr(record, name)}
        return json.dumps({"time": time, "level": record.levelname.lower(), "message": text, **about})


def start_logging(style: str, redactor: Redactor) -> None:
    """`style` is `text`, `json`, or `plain` for the message alone."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(style, redactor))
    logging.basicConfig(handlers=[handler], force=True)
    for name in ("huggingface_hub", "transformers", "diffusers"):  # Their own handlers would mask nothing.
        logging.getLogger(name).handlers.clear()
        logging.getLogger(name).propagate = True
    logging.getLogger("tunerd_server").setLevel(logging.INFO)
