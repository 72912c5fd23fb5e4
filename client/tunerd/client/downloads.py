"""Fetches artifacts. A file gets its final name only once it is complete and matches its checksum."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import chain, count
from pathlib import Path, PurePosixPath

from tunerd.client.connection import Connection
from tunerd.errors import FailedError, RefusedError
from tunerd_proto.dataset_files import sha256_of
from tunerd_proto.v1 import Artifact, DownloadArtifactRequest, Export, Problem

# Called with the bytes transferred so far and the total.
OnBytes = Callable[[int, int], None]

CARD = "README.md"
LORA_STEM = "pytorch_lora_weights"


def paths_in(folder: Path, artifacts: Sequence[Artifact], under: str) -> dict[Path, Artifact]:
    """Maps each artifact to a path in `folder`: its name relative to `under`."""
    for artifact in artifacts:
        if ".." in (name := PurePosixPath(artifact.name)).parts or not name.is_relative_to(under):
            raise FailedError(f"The daemon sent a file name that leads out of its folder: {artifact.name!r}.")
    return {folder / PurePosixPath(artifact.name).relative_to(under): artifact for artifact in artifacts}


def is_one_file(target: Path) -> bool:
    return target.suffix.lower() == ".safetensors" and not target.is_dir()


def export_paths(target: Path, export: Export, known_sums: Collection[str], *, force: bool) -> dict[Path, Artifact]:
    """Where to save each file: in the folder `target`, model card last, or as the one adapter file `target`."""
    places = paths_in(target, export.artifacts, export.folder)
    card = places.pop(target / CARD)
    if is_one_file(target):
        if not all(path.name.startswith(LORA_STEM) for path in places):
            reason, fix = f"This export has several files, but {target} names one file.", "Give a folder."
            raise RefusedError(problems=[Problem(code="BAD_PATH", reason=reason, fix=fix)])
        return {target.with_name(path.name.replace(LORA_STEM, target.stem)): each for path, each in places.items()}
    # Force replaces an edited card, or another run's, but never a README that was not a card.
    names = chain([CARD, "README.tunerd.md"], (f"README.tunerd-{number}.md" for number in count(2)))
    paths = (target / name for name in names)
    free = (path for path in paths if not path.is_file() or sha256_of(path) in known_sums or (force and _is_card(path)))
    return places | {next(free): card}


def download_files(
    connection: Connection, run_id: str, places: Mapping[Path, Artifact], on_bytes: OnBytes | None = None
) -> list[Path]:
    total, done = sum(artifact.size_bytes for artifact in places.values()), 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if on_bytes:
            on_bytes(done, total)

    for path, artifact in places.items():
        _save(checked_bytes(connection, run_id, artifact), path, advance)
    return list(places)


def _is_card(path: Path) -> bool:
    return b"Trained with tunerd." in path.read_bytes()


def checked_bytes(connection: Connection, run_id: str, artifact: Artifact) -> Iterator[bytes]:
    """Yields the artifact in chunks, and raises after the last one if the checksum does not match."""
    request, digest = DownloadArtifactRequest(run_id=run_id, name=artifact.name), hashlib.sha256()
    for chunk in connection.stream(connection.stub.DownloadArtifact, lambda: request):
        request.offset += len(chunk.data)
        digest.update(chunk.data)
        yield chunk.data
    if digest.hexdigest() != artifact.sha256:
        raise FailedError(f"{artifact.name} does not match its checksum: the daemon's copy has been damaged.")


def _save(chunks: Iterator[bytes], path: Path, count: Callable[[int], None]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            for data in chunks:
                count(file.write(data))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
