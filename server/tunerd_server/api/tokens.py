"""Bearer token authentication."""

import hashlib
import hmac
import logging
import re
from pathlib import Path

from tunerd_trainer.problems import ProblemError, refusal

log = logging.getLogger(__name__)

COMMENT = re.compile(r"(^|\s)#.*")


class Tokens:
    """With neither file, no call needs a token."""

    def __init__(self, full: Path | None, read_only: Path | None) -> None:
        self._full, self._read_only = _TokenFile(full), _TokenFile(read_only)
        self._is_open = not full and not read_only

    def denial(self, authorization: str, *, only_reads: bool) -> ProblemError | None:
        if self._is_open:
            return None
        scheme, _, token = authorization.partition(" ")
        digest = _digest(token.strip()) if scheme.lower() == "bearer" else b""
        may_write, may_read = self._full.contains(digest), self._read_only.contains(digest)
        if may_write or (may_read and only_reads):
            return None
        if may_read:
            return refusal("PERMISSION_DENIED", "This token may only read.", "Use one from the daemon's --token-file.")
        reason = "The daemon does not know this token." if authorization else "The daemon needs a token."
        return refusal("UNAUTHENTICATED", reason, "Set TUNERD_TOKEN to one from the daemon's --token-file.")


class _TokenFile:
    """One token per line; `#` begins a comment. The file is read on every call, so a new token needs no restart."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        _, self._fault = self._read()
        if self._fault:
            raise refusal("BAD_TOKEN_FILE", self._fault, "Make a token with: openssl rand -hex 32")

    def contains(self, digest: bytes) -> bool:
        """All digests have the same length and all are compared, so the timing reveals nothing about any token."""
        tokens, fault = self._read()
        if fault not in ("", self._fault):
            log.warning("%s Callers may be locked out.", fault)
        self._fault = fault
        return sum(hmac.compare_digest(digest, _digest(token)) for token in tokens) > 0

    def _read(self) -> tuple[list[str], str]:
        """Returns the tokens and an error message, which is empty for a valid file and never quotes its contents."""
        if not self._path:
            return [], ""
        try:
            lines = [COMMENT.sub("", line).strip() for line in self._path.read_text("utf-8-sig").splitlines()]
        except (OSError, ValueError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            return [], f"{self._path} cannot be read: {why}."
        tokens = [line for line in lines if re.fullmatch("[!-~]+", line)]
        rule = f"{self._path} must contain one token per line, in ASCII and without spaces"
        if bad := [number for number, line in enumerate(lines, 1) if line and line not in tokens]:
            return tokens, f"{rule}, but line {bad[0]} does not."
        return tokens, "" if tokens else f"{rule}, but it has no tokens."


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
