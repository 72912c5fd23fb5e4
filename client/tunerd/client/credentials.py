"""The client's token and TLS files."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import grpc

from tunerd.errors import RefusedError

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Credentials:
    """Any of the three PEM files turns TLS on. Without `ca_file`, the usual public authorities are trusted."""

    token: str = field(default="", repr=False)
    ca_file: File = ""
    cert_file: File = ""
    key_file: File = ""

    @classmethod
    def from_environment(cls) -> Self:
        """Reads TUNERD_TOKEN, TUNERD_CA_FILE, TUNERD_CERT_FILE and TUNERD_KEY_FILE."""
        return cls(*(os.environ.get(f"TUNERD_{name}", "") for name in ("TOKEN", "CA_FILE", "CERT_FILE", "KEY_FILE")))

    def metadata(self) -> list[tuple[str, str]]:
        token = re.sub(r"\s#.*", "", self.token).strip()  # A line of a token file may end in a comment.
        if not re.fullmatch(r"[!-~]*", token):  # gRPC's own error would leak it.
            raise RefusedError("The token contains a space, a line break or a non-ASCII character. Check TUNERD_TOKEN.")
        return [("authorization", f"Bearer {token}")] if token else []

    def tls(self, *, required: bool) -> grpc.ChannelCredentials | None:
        files = (self.ca_file, self.key_file, self.cert_file)
        if bool(self.cert_file) != bool(self.key_file):
            raise RefusedError("A client certificate needs both TUNERD_CERT_FILE and TUNERD_KEY_FILE.")
        try:
            contents = [Path(file).read_bytes() if file else None for file in files]
        except OSError as error:
            raise RefusedError(f"{error.filename} cannot be read: {error.strerror}.") from None
        return grpc.ssl_channel_credentials(*contents) if required or any(files) else None
