"""Streams a backup while runs train. Each run is taken as a crash at one moment could have left it."""

import asyncio
import os
import shutil
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from tunerd_proto.internal import RunRecord
from tunerd_server.runs.extra_exports import export_folder_of, is_extra
from tunerd_server.store.archive import CHUNK_BYTES, STATE_FILE, ArchiveWriter
from tunerd_server.store.database import Store
from tunerd_server.store.layout import StateFolder
from tunerd_trainer.core.files import PARTIAL_NAME, link_or_copy, scratch_folder
from tunerd_trainer.data.cache_use import uploads_of
from tunerd_trainer.problems import refusal
from tunerd_trainer.run.folder import RunFolder

MAX_TRIES = 20


async def stream_backup(state: StateFolder, tenants: Sequence[str]) -> AsyncGenerator[bytes, None]:
    """All the work is done in one thread, with database connections of its own."""
    chunks, thread = _joined(_archive(state, tenants)), ThreadPoolExecutor(1)
    try:
        while chunk := await asyncio.wrap_future(thread.submit(next, chunks, b"")):
            yield chunk
    finally:
        thread.submit(chunks.close)
        thread.shutdown(wait=False)


def _joined(pieces: Generator[bytes, None, None]) -> Generator[bytes, None, None]:
    with closing(pieces):
        chunk = bytearray()
        for piece in pieces:
            chunk += piece
            if len(chunk) >= CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
        yield bytes(chunk)


def _archive(state: StateFolder, tenants: Sequence[str]) -> Generator[bytes, None, None]:
    archive = ArchiveWriter()
    yield from archive.begin()
    for tenant in tenants:
        with scratch_folder(state.root / "backup") as scratch:
            with closing(Store(state.database(tenant))) as source, closing(Store(scratch / "copy.db")) as target:
                yield from _runs(archive, state, tenant, source, target)
            yield from archive.add(state.database(tenant).relative_to(state.root).as_posix(), scratch / "copy.db")
    yield from _members(archive, sorted(state.audit.glob("*")), state.root)
    yield from archive.end()


def _runs(archive: ArchiveWriter, state: StateFolder, tenant: str, source: Store, target: Store) -> Iterator[bytes]:
    sent_uploads = set[Path]()
    for run_id in source.run_ids():
        folder = RunFolder(state.runs(tenant) / run_id)
        # Hard links hold on to the files at no cost, while the run replaces its checkpoints or is deleted.
        with scratch_folder(state.runs(tenant) / "backup") as scratch:
            copy = RunFolder(scratch / folder.root.relative_to(state.root))
            if record := _snapshot(folder, copy, source, target):
                coming = [dataset for each in target.pending_operations(run_id) for dataset in each.swap.datasets]
                uploads = set(uploads_of(record.recipe, coming, state.cache(tenant))) - sent_uploads
                sent_uploads |= uploads
                yield from _members(archive, sorted(uploads), state.root)
                yield from _members(archive, _files_in(scratch), scratch)


def _snapshot(folder: RunFolder, copy: RunFolder, source: Store, target: Store) -> RunRecord | None:
    """Returns None if the run has been deleted.

    The checkpoints are taken before the rows, so that none has a change which the journal lacks. The other files are
    taken after the rows, so that all which the rows name are there.
    """
    run_id = folder.root.name
    for _ in range(MAX_TRIES):
        if not (before := source.run(run_id)):
            return None
        has_steps = _link_kept_steps(folder, copy)
        target.copy_run(source, run_id)
        if has_steps and (record := target.run(run_id)):
            _link_other_files(record, folder, copy, target)
            if (after := source.run(run_id)) and _course(before) == _course(after) and folder.root.exists():
                return record
        target.delete_run(run_id)
        shutil.rmtree(copy.root, ignore_errors=True)
    raise refusal("WRONG_STATE", f"{folder.root} is missing or keeps changing.", "Try again, or delete that run.")


def _course(record: RunRecord) -> tuple[object, ...]:
    """Stays the same while a run just trains on, or stands still."""
    run = record.run
    return run.create_time, run.state, run.attempt, len(run.changes), run.HasField("outcome")


def _link_kept_steps(folder: RunFolder, copy: RunFolder) -> bool:
    """Returns False if the run has replaced the newest checkpoint meanwhile."""
    newest = folder.saved_step()
    for step in reversed(folder.kept_steps()):
        with folder.reading(step):
            for saved, target in ((folder.checkpoint, copy.checkpoint), (folder.weights, copy.weights)):
                try:
                    _link(sorted(saved(step).iterdir()), folder, copy)
                except FileNotFoundError:
                    shutil.rmtree(target(step), ignore_errors=True)
    return copy.saved_step() >= newest


def _link_other_files(record: RunRecord, folder: RunFolder, copy: RunFolder, target: Store) -> None:
    """Leaves out the extra exports, and marks them as pruned."""
    extra = [name for name in folder.export_folders() if is_extra(name, record.run, copy)]
    left_out = [folder.checkpoint(0).parent, folder.weights(0).parent, *(folder.root / name for name in extra)]
    for path in _files_in(folder.root, left_out):
        with suppress(FileNotFoundError):
            _link([path], folder, copy)
    exported = target.artifacts(record.run.id, "exports/")
    target.mark_pruned(
        record.run.id, [each for each in exported if not (copy.root / export_folder_of(each.name)).exists()]
    )


def _link(paths: Iterable[Path], folder: RunFolder, copy: RunFolder) -> None:
    for path in paths:
        (linked := copy.root / path.relative_to(folder.root)).parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(path, linked)


def _files_in(root: Path, left_out: Sequence[Path] = ()) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if _is_whole(name) and Path(folder, name) not in left_out)
        paths = (Path(folder, name) for name in sorted(names) if _is_whole(name))
        yield from (path for path in paths if path.is_file() and not path.is_symlink())


def _is_whole(name: str) -> bool:
    return not PARTIAL_NAME.fullmatch(name)


def _members(archive: ArchiveWriter, paths: Iterable[Path], root: Path) -> Iterator[bytes]:
    for path in paths:
        with suppress(FileNotFoundError):  # An ended run's upload may have been pruned.
            if STATE_FILE.fullmatch(name := path.relative_to(root).as_posix()):  # Or a restore would refuse it all.
                yield from archive.add(name, path)
