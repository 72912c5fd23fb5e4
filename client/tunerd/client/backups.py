"""Fetches a backup. The file gets its name only once it is complete and on disk."""

import os
import tempfile
from pathlib import Path

from tunerd.client.connection import Connection
from tunerd.errors import RefusedError
from tunerd_proto.v1 import BackupRequest, Problem


def save_backup(connection: Connection, path: Path, *, force: bool) -> None:
    if os.path.lexists(path) and not (force and path.is_file()):
        fix = "Give another name, or replace it with --force." if path.is_file() else "Give the name of a regular file."
        raise RefusedError(problems=[Problem(code="OUTPUT_TAKEN", reason=f"{path} already exists.", fix=fix)])
    path.parent.mkdir(parents=True, exist_ok=True)
    # Only its owner can read a temporary file, which suits one that has every tenant's data.
    descriptor, partial = tempfile.mkstemp(prefix=f".{path.name}.", suffix=".partial", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:

            def from_the_start() -> BackupRequest:
                """A daemon that was restarted cannot continue the same backup."""
                file.truncate(file.seek(0))
                return BackupRequest()

            for chunk in connection.stream(connection.stub.Backup, from_the_start):
                file.write(chunk.data)
            file.flush()
            os.fsync(descriptor)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
