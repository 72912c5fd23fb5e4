"""The audit trail: who changed what, and who was refused. Each entry goes to the daemon's log and to a file."""

import json
import logging
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from tunerd_proto.text import one_line
from tunerd_server.telemetry.redaction import Redactor

log = logging.getLogger(__name__)

MAX_FILE_BYTES, OLD_FILES, MAX_TEXT = 20 * 10**6, 9, 1000


class AuditTrail:
    """Denials have a file of their own, so that no number of them can push a change out of the trail."""

    def __init__(self, folder: Path, redactor: Redactor) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._changes, self._denials = _File(folder / "changes.jsonl"), _File(folder / "denials.jsonl")
        self._redactor = redactor

    def change(self, principal: str, action: str, *, run: str = "", detail: str = "", reason: str = "") -> None:
        self._write(self._changes, principal=principal, action=action, run=run, detail=detail, reason=reason)

    def denial(self, principal: str, action: str, code: str, *, peer: str, run: str = "", detail: str = "") -> None:
        self._write(self._denials, principal=principal, action=action, run=run, denied=code, peer=peer, detail=detail)

    def close(self) -> None:
        self._changes.close()
        self._denials.close()

    def _write(self, file: "_File", **fields: str) -> None:
        entry = {name: self._redactor.text(value)[:MAX_TEXT] for name, value in fields.items() if value}
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        file.handle(logging.makeLogRecord({"msg": json.dumps({"time": time, **entry})}))
        text = " ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in entry.items())
        log.info("audit: %s", one_line(text), extra={"audit": entry})


class _File(RotatingFileHandler):
    def __init__(self, path: Path) -> None:
        super().__init__(path, maxBytes=MAX_FILE_BYTES, backupCount=OLD_FILES, encoding="utf-8", delay=True)

    def handleError(self, record: logging.LogRecord) -> None:
        log.warning("%s cannot be written, so the next entry is only in this log.", self.baseFilename)

    def close(self) -> None:
        try:
            super().close()
        except OSError:
            log.warning("%s lacks its last entries, which are in this log.", self.baseFilename)
