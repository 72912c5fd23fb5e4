"""Sends local datasets to the daemon: only the files that it lacks."""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tunerd.connection import Connection
from tunerd.downloads import OnBytes
from tunerd.errors import RefusedError
from tunerd.spec import is_url
from tunerd_proto.v1.data_pb2 import UploadedFile, UploadListing
from tunerd_proto.v1.service_pb2 import FindMissingFilesRequest, UploadFilesRequest
from tunerd_proto.v1.spec_pb2 import DatasetSpec

PIECE_BYTES, SUMS_AT_ONCE = 2**20, 50_000
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".heif", ".jfif", ".bmp", ".gif", ".tif", ".tiff")
# Other trainers leave their caches and weights among the images.
NEVER_SENT = (".npz", ".npy", ".safetensors", ".ckpt", ".pt")


def upload_datasets(connection: Connection, datasets: Iterable[DatasetSpec], on_bytes: OnBytes | None = None) -> None:
    """Replaces each local path, which must be absolute, with that of its upload."""
    uploaded: dict[str, str] = {}
    for dataset in datasets:
        if dataset.path and not is_url(dataset.path):
            try:
                uploaded[dataset.path] = uploaded.get(dataset.path) or _upload(connection, dataset.path, on_bytes)
            except OSError as error:
                raise RefusedError(f"{error.filename} cannot be uploaded: {error.strerror}.") from None
            dataset.path = uploaded[dataset.path]


def _upload(connection: Connection, path: str, on_bytes: OnBytes | None) -> str:
    sizes = {file: file.stat().st_size for file in _files_of(Path(path))}
    if not sizes:
        raise RefusedError(f"{path} holds no file to upload.")
    _missing(connection, [], sum(sizes.values()))  # A refusal comes before the files are read.
    sums = {file: _sha256(file) for file in sizes}
    # Whole paths, so that a table's absolute ones lead to the same files.
    files = [UploadedFile(name=os.fsencode(file).lstrip(b"/"), sha256=sha256) for file, sha256 in sums.items()]
    listing = UploadListing(files=files).SerializeToString()
    name = hashlib.sha256(listing).hexdigest()
    sources: dict[str, Path | bytes] = {**{sha256: file for file, sha256 in sums.items()}, name: listing}

    def pieces() -> Iterator[UploadFilesRequest]:
        wanted = {sha256: sources[sha256] for sha256 in _missing(connection, list(sources), 0)}
        total = sum(sizes[each] if isinstance(each, Path) else len(each) for each in wanted.values())
        return _pieces(wanted, total, on_bytes)

    connection.send(connection.stub.UploadFiles, pieces)
    return f"upload://{name}{path}"


def _files_of(path: Path) -> list[Path]:
    """A folder's files; or a table, with the images in and below its folder."""
    if not path.is_file():
        return [file for file in _walk(path) if not file.name.lower().endswith(NEVER_SENT)]
    return [path, *(file for file in _walk(path.parent) if file.name.lower().endswith(IMAGE_SUFFIXES))]


def _walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) in ancestors:  # A link that leads back up.
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _walk(path, ancestors | {real})
        elif path.is_file() or not path.exists():  # A broken link must be named, and a pipe never read.
            yield path


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    for data in _blocks(path):
        digest.update(data)
    return digest.hexdigest()


def _missing(connection: Connection, sums: list[str], total_bytes: int) -> list[str]:
    parts = [sums[start : start + SUMS_AT_ONCE] for start in range(0, len(sums) or 1, SUMS_AT_ONCE)]
    requests = (FindMissingFilesRequest(sha256=part, total_bytes=total_bytes) for part in parts)
    return [sha256 for each in requests for sha256 in connection.call(connection.stub.FindMissingFiles, each).sha256]


def _pieces(wanted: dict[str, Path | bytes], total: int, on_bytes: OnBytes | None) -> Iterator[UploadFilesRequest]:
    done = 0
    for sha256, source in wanted.items():
        first = sha256
        with suppress(OSError):  # The daemon then refuses the file by its checksum.
            for data in _blocks(source):
                yield UploadFilesRequest(sha256=first, data=data)
                first, done = "", done + len(data)
                if on_bytes:
                    on_bytes(done, total)
        if first:
            yield UploadFilesRequest(sha256=first)


def _blocks(source: Path | bytes) -> Iterator[bytes]:
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        while data := file.read(PIECE_BYTES):
            yield data
