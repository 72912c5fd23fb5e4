"""Finds out who is calling, from the bearer token."""

import hashlib
import hmac
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tunerd_proto.names import ADMIN
from tunerd_server.tenants.tenant import Tenant, why_unreadable
from tunerd_trainer.problems import refusal

log = logging.getLogger(__name__)

COMMENT = re.compile(r"(^|\s)#.*")
TOKEN_NAME = re.compile(r"\s#\s*name:\s*(\S.*)")
MAX_NAME = 64


@dataclass(frozen=True)
class Caller:
    tenant: str = ADMIN
    name: str = ""  # Of its token or its certificate.
    may_write: bool = True

    @property
    def principal(self) -> str:
        return f"{self.tenant}/{self.name[:MAX_NAME]}" if self.name else self.tenant


UNKNOWN_CALLER = Caller(tenant="?", may_write=False)


class Tokens:
    """If no tenant has a token file, every caller is the admin."""

    def __init__(self, tenants: Sequence[Tenant]) -> None:
        self._files = [
            _TokenFile(path, tenant.name, may_write)
            for tenant in tenants
            for path, may_write in ((tenant.token_file, True), (tenant.read_token_file, False))
            if path
        ]
        for file in self._files:
            for digest in file.names:
                if other := next((each for each in self._having(digest) if each.tenant != file.tenant), None):
                    reason = f"Tenants {file.tenant} and {other.tenant} have a token in common, in {file.path}."
                    raise refusal("BAD_TOKEN_FILE", reason, "Give each its own: openssl rand -hex 32")

    def caller(self, authorization: str) -> Caller:
        """Reads the token's file anew, and all of them for an unknown token, so that no change needs a restart."""
        if not self._files:
            return Caller()
        digest = _digest(token := bearer_token(authorization))
        for stale in (self._having(digest), self._files) if token else ():
            for file in stale:
                file.reread()
            if found := self._having(digest):
                if len({file.tenant for file in found}) > 1:
                    log.warning(
                        "%s have a token in common, which is refused.", " and ".join(str(each.path) for each in found)
                    )
                    break
                return Caller(found[0].tenant, found[0].names[digest], found[0].may_write)
        reason = "The daemon does not know this token." if authorization else "The daemon needs a token."
        raise refusal("UNAUTHENTICATED", reason, "Set TUNERD_TOKEN to one from the daemon's --token-file or --tenants.")

    def _having(self, digest: bytes) -> list["_TokenFile"]:
        """All digests have the same length and all are compared, so the timing reveals nothing about any token."""
        return [file for file in self._files if sum(hmac.compare_digest(digest, each) for each in file.names)]


def bearer_token(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


class _TokenFile:
    """One token per line; `#` begins a comment, and `# name: NAME` after a token names its holder."""

    def __init__(self, path: Path, tenant: str, may_write: bool) -> None:
        self.path, self.tenant, self.may_write = path, tenant, may_write
        self.names, self._fault = self._read()  # By the token's digest.
        if self._fault:
            raise refusal("BAD_TOKEN_FILE", self._fault, "Make a token with: openssl rand -hex 32")

    def reread(self) -> None:
        self.names, fault = self._read()
        if fault not in ("", self._fault):
            log.warning("%s Callers may be locked out.", fault)
        self._fault = fault

    def _read(self) -> tuple[dict[bytes, str], str]:
        """Also returns an error message, which is empty for a valid file and never quotes its contents."""
        try:
            lines = self.path.read_text("utf-8-sig").splitlines()
        except (OSError, ValueError) as error:
            why = why_unreadable(error)
            return {}, f"{self.path} cannot be read: {why}."
        names, bad = {}, []
        for number, line in enumerate(lines, 1):
            if re.fullmatch("[!-~]+", token := COMMENT.sub("", line).strip()):
                names[_digest(token)] = name[1].strip() if (name := TOKEN_NAME.search(line)) else ""
            elif token:
                bad.append(number)
        rule = f"{self.path} must contain one token per line, in ASCII and without spaces"
        if bad:
            return names, f"{rule}, but line {bad[0]} does not."
        return names, "" if names else f"{rule}, but it has no tokens."


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
