"""Who may call what."""

import hashlib
import hmac
import re
from contextlib import suppress
from pathlib import Path

from tunerd_trainer.problems import ProblemError, refusal


class Tokens:
    """With neither file, anyone may call anything."""

    def __init__(self, full: Path | None, read_only: Path | None) -> None:
        self._full, self._read_only = _TokenFile(full), _TokenFile(read_only)
        self._is_open = not full and not read_only

    def denial(self, authorization: str, *, only_reads: bool) -> ProblemError | None:
        if self._is_open:
            return None
        scheme, _, token = authorization.partition(" ")
        digest = _digest(token.strip()) if scheme.lower() == "bearer" else b""
        may_write, may_read = self._full.holds(digest), self._read_only.holds(digest)
        if may_write or (may_read and only_reads):
            return None
        if may_read:
            return refusal("PERMISSION_DENIED", "This token may only read.", "Use one from the daemon's --token-file.")
        reason = "The daemon does not know this token." if authorization else "The daemon needs a token."
        return refusal("UNAUTHENTICATED", reason, "Set TUNERD_TOKEN to one from the daemon's --token-file.")


class _TokenFile:
    """One token a line. It is read for every call, so that tokens can be replaced with no restart."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        try:
            tokens = self._read()
        except (OSError, ValueError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise refusal("BAD_TOKEN_FILE", f"{path} cannot be read: {why}.") from None
        if path and not (tokens and all(re.fullmatch(r"[!-~]+", token) for token in tokens)):
            reason = f"{path} must hold one token a line, in ASCII and without spaces."
            raise refusal("BAD_TOKEN_FILE", reason, "Make one with: openssl rand -hex 32")

    def holds(self, digest: bytes) -> bool:
        """Digests are of one length and are all compared, so the time taken says nothing of any token."""
        with suppress(OSError, ValueError):
            return sum(hmac.compare_digest(digest, _digest(token)) for token in self._read()) > 0
        return False

    def _read(self) -> list[str]:
        lines = self._path.read_text("utf-8-sig").splitlines() if self._path else []
        return [line.strip() for line in lines if line.strip()]


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
