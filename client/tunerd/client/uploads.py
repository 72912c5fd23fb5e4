"""Uploads local datasets: only the files that they use and that the daemon does not have yet."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from tunerd.client.connection import Connection
from tunerd.client.downloads import OnBytes
from tunerd.client.upload_selection import (
    archive_of,
    files_named,
    images_in,
    is_listed_only,
    select_files,
    shards_matching,
    sidecar_masks,
)
from tunerd.errors import RefusedError
from tunerd_proto.dataset_files import URL, change_paths, is_unread_archive, paths_of, sha256_of, uses_sidecar_masks
from tunerd_proto.shard_patterns import is_pattern
from tunerd_proto.v1 import (
    DatasetSpec,
    DescribeModelRequest,
    FindMissingFilesRequest,
    ListTableImagesRequest,
    ModelSpec,
    RunSpec,
    UploadedFile,
    UploadFilesRequest,
    UploadListing,
)

CHUNK_BYTES, SUMS_PER_REQUEST = 2**20, 50_000


def upload_data(connection: Connection, spec: RunSpec, on_bytes: OnBytes | None = None) -> None:
    """Replaces each local path, which must be absolute, with that of its upload."""
    sums: list[str] = []
    takes_video = cache(partial(_takes_video, connection, spec.model))
    for dataset in (*spec.datasets, *spec.validation.datasets):
        if local := {key: path for key, path in paths_of(dataset).items() if not URL.match(path)}:
            with _reading():
                paths, ignored = _files_of(connection, dataset, takes_video) if "path" in local else ([], [])
                paths += sidecar_masks(paths) if uses_sidecar_masks(dataset) else []
                whole = [
                    path for key, path in local.items() if key not in ("path", "image_folder") or "path" not in local
                ]
                paths += [image for folder in whole for image in images_in(Path(folder))]
                sums += (sent := _upload(connection, paths, ignored, on_bytes))
            change_paths(dataset, partial(_within_upload, sent[0]))
    for edit in spec.validation.edits:
        if files := [Path(path) for path in edit.references if not URL.match(path)]:
            with _reading():
                for file in files:
                    file.stat()
                sums += (sent := _upload(connection, files, [], on_bytes))
            edit.references[:] = [_within_upload(sent[0], path) for path in edit.references]
    _missing(connection, sums, 0)  # Asking about the files makes the daemon keep them for another hour.


def _within_upload(listing_sha256: str, path: str) -> str:
    return path if URL.match(path) else f"upload://{listing_sha256}{path}"


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RefusedError(f"{error.filename} cannot be uploaded: {error.strerror}.") from None


def _takes_video(connection: Connection, model: ModelSpec) -> bool:
    """False if the spec has no usable model. Its check then reports that, together with any other problem."""
    with suppress(RefusedError):
        return connection.call(connection.stub.DescribeModel, DescribeModelRequest(model=model)).takes_video
    return False


def _files_of(
    connection: Connection, dataset: DatasetSpec, takes_video: Callable[[], bool]
) -> tuple[list[Path], list[Path]]:
    if archive := archive_of(dataset.path):  # One that the daemon will refuse by its name is not sent.
        return ([], [archive]) if is_unread_archive(archive.name) else ([archive], [])
    if not (path := Path(dataset.path)).is_file():
        return (shards_matching(dataset.path), []) if is_pattern(dataset.path) else select_files(dataset, takes_video)
    request = ListTableImagesRequest(dataset=dataset)  # Only the daemon can read every kind of table.
    request.dataset.path = f"upload://{_upload(connection, [path], [], None)[0]}{path}"
    if not dataset.frames and takes_video():  # Then a column of videos is preferred to one of images.
        request.dataset.frames = 1
    responses = connection.stream(connection.stub.ListTableImages, lambda: request)
    names = (name for response in responses for name in response.names)
    return [path, *files_named(names, Path(dataset.image_folder or path.parent))], []


def _upload(connection: Connection, paths: list[Path], ignored: list[Path], on_bytes: OnBytes | None) -> list[str]:
    """Returns the checksums of the listing and then of its files. Files that are never read are sent empty."""
    sizes = {path: path.stat().st_size for path in paths if not is_listed_only(path)}
    _missing(connection, [], sum(sizes.values()))  # Lets the daemon refuse the size before any file is hashed.
    sums = {path: _sha256(path if path in sizes else b"") for path in (*paths, *ignored)}
    # Full paths, so that absolute paths in a table resolve to the same files.
    files = [UploadedFile(name=os.fsencode(path).lstrip(b"/"), sha256=sha256) for path, sha256 in sums.items()]
    listing = UploadListing(files=files).SerializeToString()
    sources: dict[str, Path | bytes] = {_sha256(listing): listing}
    sources |= {sha256: path if path in sizes else b"" for path, sha256 in sums.items()}

    def chunks() -> Iterator[UploadFilesRequest]:
        wanted = {sha256: sources[sha256] for sha256 in _missing(connection, list(sources), 0)}
        total = sum(sizes[each] if isinstance(each, Path) else len(each) for each in wanted.values())
        return _chunks(wanted, total, on_bytes)

    connection.send(connection.stub.UploadFiles, chunks)
    return list(sources)


def _sha256(source: Path | bytes) -> str:
    return sha256_of(source) if isinstance(source, Path) else hashlib.sha256(source).hexdigest()


def _missing(connection: Connection, sums: list[str], total_bytes: int) -> list[str]:
    parts = [sums[start : start + SUMS_PER_REQUEST] for start in range(0, len(sums) or 1, SUMS_PER_REQUEST)]
    requests = (FindMissingFilesRequest(sha256=part, total_bytes=total_bytes) for part in parts)
    return [sha256 for each in requests for sha256 in connection.call(connection.stub.FindMissingFiles, each).sha256]


def _chunks(wanted: dict[str, Path | bytes], total: int, on_bytes: OnBytes | None) -> Iterator[UploadFilesRequest]:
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
        while data := file.read(CHUNK_BYTES):
            yield data
