"""The files that the page serves: validation images, and exports. Each is a response's headers and its body."""

import io
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from tunerd.client.client import Client
from tunerd.client.downloads import CARD
from tunerd.client.handles import RunHandle, artifact_chunks
from tunerd.errors import NotFoundError
from tunerd.report.pictures import media_type
from tunerd.ui.query import Query
from tunerd_proto.v1 import Artifact

File = tuple[dict[str, str], Iterator[bytes]]


def _image(client: Client, query: Query) -> File:
    artifact = Artifact(name=query.text("name"), sha256=query.text("sha256"))
    if not artifact.name.startswith("validations/"):
        raise NotFoundError("There is no such image.")
    data = b"".join(artifact_chunks(client.run(query.text("run")), artifact))
    cache = "private, max-age=86400, immutable"  # The address has the checksum.
    headers = {"Content-Type": media_type(artifact), "Content-Length": str(len(data)), "Cache-Control": cache}
    return headers, iter([data])


def _weights(client: Client, query: Query) -> File:
    """An export that has been made: as one file if it is one adapter, and otherwise as a ZIP archive."""
    run, step = client.run(query.text("run")), query.step() or 0
    folder, stem = f"exports/step-{step:06d}", f"{run.status().id}-step-{step}"
    if not (artifacts := list(run.artifacts(f"{folder}/"))):
        raise NotFoundError(f"Step {step} has not been exported.")
    only, *others = (each for each in artifacts if each.name != f"{folder}/{CARD}")
    name = f"{stem}.zip" if others else f"{stem}.safetensors"
    headers = {"Content-Type": "application/octet-stream", "Content-Disposition": f'attachment; filename="{name}"'}
    if others:
        return headers, _zipped(run, artifacts, folder, stem)
    return headers | {"Content-Length": str(only.size_bytes)}, _last_once_checked(artifact_chunks(run, only))


def _last_once_checked(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Holds each chunk back until the next, so that a file which fails its checksum never arrives whole."""
    held = b""
    for chunk in chunks:
        yield held
        held = chunk
    yield held


class _Pipe(io.RawIOBase):
    """A file that cannot seek, so that zipfile writes an archive as a stream."""

    def __init__(self) -> None:
        self.written: list[bytes] = []

    def write(self, data: Any) -> int:
        self.written.append(bytes(data))
        return len(self.written[-1])

    def drain(self) -> bytes:
        data, self.written = b"".join(self.written), []
        return data


def _zipped(run: RunHandle, artifacts: Sequence[Artifact], folder: str, stem: str) -> Iterator[bytes]:
    with zipfile.ZipFile(pipe := _Pipe(), "w") as archive:
        for artifact in artifacts:
            name = f"{stem}/{PurePosixPath(artifact.name).relative_to(folder)}"
            with archive.open(name, "w", force_zip64=True) as member:
                for chunk in artifact_chunks(run, artifact):
                    member.write(chunk)
                    yield pipe.drain()
    yield pipe.drain()


FILES: dict[str, Callable[[Client, Query], File]] = {"image": _image, "weights": _weights}
