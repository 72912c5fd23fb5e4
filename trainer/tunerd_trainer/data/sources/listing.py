"""Lists a dataset, and reads what the listing names."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby

from tunerd_proto.dataset_files import (
    ARCHIVE,
    MEDIA_SUFFIXES,
    change_paths,
    is_table_shard,
    is_tar,
    is_unread_archive,
    is_video,
    reads_subfolders,
    role_folders,
    split_suffix,
    uses_sidecar_masks,
)
from tunerd_proto.v1 import DatasetSpec, Problem
from tunerd_trainer.data.sources.entries import (
    FRAME_FOLDER,
    Entry,
    Finding,
    Ignored,
    Location,
    Note,
    Shards,
    Skip,
    first_few,
)
from tunerd_trainer.data.sources.folders import list_folder
from tunerd_trainer.data.sources.frame_folders import packed_frames
from tunerd_trainer.data.sources.heic import reads_heic, require_decoder
from tunerd_trainer.data.sources.pairs import paired, with_sidecar_masks
from tunerd_trainer.data.sources.refusals import KOHYA_FOLDER, packed
from tunerd_trainer.data.sources.shards import SAMPLED_BYTES, list_shard, named_shards, samples_to_stream
from tunerd_trainer.data.sources.tables import embedded_images, image_names, list_table
from tunerd_trainer.data.sources.tar_members import read_members
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.interface import File, printable
from tunerd_trainer.storage.paths import Storage, outages

TRIED_SHARDS = 3  # If none of the first has a usable image, the spec is probably wrong.


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    skips: list[Skip]
    notes: list[str]
    # For a streamed dataset, whose entries and skips are only those at the start of one shard.
    shards: Sequence[File] = ()
    estimated_images: int = 0


def list_dataset(storage: Storage, dataset: DatasetSpec, field: str, *, may_stream: bool = False) -> Listing:
    """`dataset` must have its defaults filled in, and `field` is its key in the spec. Raises `ProblemError`."""
    with listing_errors(dataset, field):
        change_paths(dataset := copy(dataset), storage.pinned)
        if not (shards := named_shards(storage, dataset)):
            dataset = _within_archives(storage, dataset, field)
        listed = [shards] if shards else list(_findings(storage, dataset, field))
        files = [file for each in listed if isinstance(each, Shards) for file in each.files]
        findings: Iterable[Finding] = [each for each in listed if not isinstance(each, Shards)]
        if may_stream and files and (streamed := _streamed(storage, files, findings, dataset, field)):
            return streamed
        findings = chain(*(list_shard(storage, file, dataset, field) for file in files), findings)
        for role, folder in role_folders(dataset):
            findings = paired(storage, findings, dataset, field, role, folder)
        found = list(findings)
        if uses_sidecar_masks(dataset) and (root := _sidecars_root(storage, found, dataset)):
            found = list(with_sidecar_masks(storage, found, root))
        for entry in () if reads_heic() else (each for each in found if isinstance(each, Entry)):
            require_decoder(printable(entry.file.path))
    if may_stream and dataset.stream:
        found.append(Note("`stream` has no effect, since the path does not name shards that have the images in them."))
    return listing_of(found)


def listing_of(found: Sequence[Finding]) -> Listing:
    return Listing(
        [each for each in found if isinstance(each, Entry)],
        [each for each in found if isinstance(each, Skip)],
        [*_ignored_notes(found), *dict.fromkeys(each.text for each in found if isinstance(each, Note))],
    )


@contextmanager
def listing_errors(dataset: DatasetSpec, field: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        reason = f"{dataset.path!r} does not exist" + ("." if "://" in dataset.path else " on the daemon's machine.")
        fix = "Give a folder of images or a table. To send one to a daemon on another machine, add --upload."
        if re.search(r"[*?{]|%0\d", dataset.path):
            fix = "A pattern of shards ends in .tar, .parquet or .arrow, as in train-*.tar or train-{000..127}.tar."
        raise refusal("DATASET_NOT_FOUND", reason, fix, field=f"{field}.path") from error
    except OSError as error:
        reason = f"{printable(str(error.filename or dataset.path))} cannot be read: {error.strerror}."
        raise refusal("DATASET_UNREADABLE", reason, "Let the daemon's user read it.", field=f"{field}.path") from error
    except ProblemError as error:
        for problem in error.problems:
            problem.field = problem.field or f"{field}.path"
        raise ProblemError(error.problems) from error


def name_images(storage: Storage, dataset: DatasetSpec) -> list[str]:
    if not (file := storage.file(dataset.path)):
        raise refusal("DATASET_NOT_FOUND", f"{printable(dataset.path)} is not a table.", field="dataset.path")
    return image_names(storage, file, dataset, "datasets[0]")


def skip_problems(dataset: DatasetSpec, field: str, usable: int, skips: Sequence[Skip]) -> Iterator[Problem]:
    total = usable + len(skips)
    if not total:
        yield Problem(code="DATASET_EMPTY", field=f"{field}.path", reason=f"{dataset.path} contains no image.")
    elif skips and (not usable or len(skips) / total > dataset.max_skipped):
        reason = f"{len(skips):,} of the {total:,} images in {dataset.path} cannot be used. The first is "
        fix = "`tunerd inspect` lists them all. Fix them"
        yield Problem(
            code="DATASET_UNUSABLE",
            field=f"{field}.path",
            reason=f"{reason}{skips[0].name}: {skips[0].reason}.",
            fix=f"{fix}, or train on the rest with --set {field}.max_skipped=1" if usable else f"{fix}.",
            overrides=[f"{field}.max_skipped=1"] if usable else (),
        )


def reading_order(location: Location) -> tuple[str, str, int]:
    """A table is read a column at a time, and a tar shard from its start to its end."""
    return location.path, "" if is_tar(location.path) else location.column, location.row


def readers(storage: Storage, locations: Sequence[Location]) -> Iterator[Callable[[], bytes]]:
    """A thread-safe read function per location. A table or a shard is read once per series of ascending rows."""
    for (path, column), group in groupby(locations, lambda location: reading_order(location)[:2]):
        rows = [location.row for location in group]
        if rows[0] == FRAME_FOLDER:
            yield from (partial(packed_frames, storage, path) for _ in rows)
        elif rows[0] and is_tar(path):
            yield from (partial(bytes, data) for data in _members(storage, path, rows))
        elif column:
            yield from (partial(bytes, data) for data in embedded_images(storage, path, column, rows))
        else:
            yield from (partial(storage.read, path) for _ in rows)


def _members(storage: Storage, path: str, offsets: Sequence[int]) -> Iterator[bytes]:
    """Yields b"" for each member that can no longer be read."""
    done = 0
    with suppress(OSError), outages(path), storage.open(path) as stream:
        for data in read_members(stream, offsets):
            done += 1
            yield data
    yield from [b""] * (len(offsets) - done)


def _streamed(
    storage: Storage, shards: Sequence[File], others: Iterable[Finding], dataset: DatasetSpec, field: str
) -> Listing | None:
    """Tables whose rows name image files are not streamed, since each image takes a request of its own anyway."""
    if not (estimate := samples_to_stream(storage, shards, dataset)):
        return None
    starts = (list(list_shard(storage, shard, dataset, field, SAMPLED_BYTES)) for shard in shards[:TRIED_SHARDS])
    first = next(starts)
    first = next((found for found in chain([first], starts) if listing_of(found).entries), first)
    entries = [each for entry in listing_of(first).entries for each in (entry, *(other for _, other in entry.paired))]
    if role_folders(dataset) or not all(entry.column for entry in entries):
        return None
    return replace(listing_of([*first, *others]), shards=shards, estimated_images=estimate)


def _within_archives(storage: Storage, dataset: DatasetSpec, field: str) -> DatasetSpec:
    """An archive of a folder stands for that folder, so the paths that name one are extended by it."""

    def entered(path: str) -> str:
        if path == dataset.image_folder or not ARCHIVE.search(path) or not (archive := storage.file(path)):
            return path
        if is_unread_archive(archive.name):
            raise packed([archive], path, field)
        tops = {"".join(file.path[len(path) + 1 :].partition("/")[:2]) for file in storage.walk(path)}
        top = tops.pop() if len(tops) == 1 else ""
        return f"{path}/{top}" if top.endswith("/") and not KOHYA_FOLDER.match(f"/{top}") else f"{path}/"

    change_paths(within := copy(dataset), entered)
    return within


def _sidecars_root(storage: Storage, found: Sequence[Finding], dataset: DatasetSpec) -> str:
    """The folder that may have sidecar masks, or "". A folder that showed none is not listed a second time."""
    if any(isinstance(each, Ignored) for each in found):
        return dataset.path.rstrip("/")
    return (dataset.image_folder or dataset.path.rpartition("/")[0]) if storage.file(dataset.path) else ""


def _ignored_notes(found: Sequence[Finding]) -> Iterator[str]:
    used = {other.file.path for each in found if isinstance(each, Entry) for _, other in each.paired}
    names: dict[str, list[str]] = {}
    for each in found:
        if isinstance(each, Ignored) and each.file.path not in used:
            names.setdefault(each.note, []).append(each.file.name)
    return (f"{note}: {first_few(files)}." for note, files in names.items())


def _findings(storage: Storage, dataset: DatasetSpec, field: str) -> Iterator[Finding | Shards]:
    if not (file := storage.file(dataset.path)):
        yield from list_folder(storage, dataset, field)
        return
    if split_suffix(file.name)[1] in MEDIA_SUFFIXES:
        reason = f"{dataset.path} is one {'video' if is_video(file.name) else 'image'}."
        raise refusal("DATASET_NOT_FOUND", reason, "Give the folder that contains it.")
    if not reads_subfolders(dataset):
        yield Note("`subfolders` has no effect on a table, whose rows name the images.")
    yield from (
        [Shards([file])] if dataset.stream and is_table_shard(file.name) else list_table(storage, file, dataset, field)
    )
