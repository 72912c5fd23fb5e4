"""Decides how many steps fit in a window, and fetches and scans the shards that they need. It needs no device."""

from collections.abc import Iterable
from pathlib import Path

from tunerd_proto.internal import Job, MissingEntries, PlannedWindow, PlanWindow
from tunerd_proto.v1 import DatasetRevision
from tunerd_trainer.core.journal import data_at
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.cache import Cache
from tunerd_trainer.data.cache_use import mark_used, shard_copies_folder
from tunerd_trainer.data.entry_sizes import EntrySizes, SizedEntry
from tunerd_trainer.data.scanner import Scanner
from tunerd_trainer.data.shard_copies import ShardCopies
from tunerd_trainer.data.shard_scanner import NoRoomError, ShardScanner
from tunerd_trainer.data.shard_sets import Shard
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.revisions import counted_from, held_out_views, manifest_of, plan_of
from tunerd_trainer.storage.allowed import AllowedPaths


def choose_window(job: Job, request: PlanWindow, scanner: Scanner) -> PlannedWindow:
    """A shard that cannot be read ends the window, and fails the next."""
    recipe, folder = job.recipe, RunFolder(Path(job.run_folder))
    change = data_at(recipe.journal, request.from_step)
    copies, sizes = copies_for(job, change.revision), _entry_sizes(job)
    held_out = [view.sample for view in held_out_views(recipe, folder)]
    scans = ShardScanner(
        folder.shard_scans, recipe.held_out.manifest_sha256, held_out, change.revision.datasets, scanner, copies
    )
    plan, checked = plan_of(recipe, folder, change.revision, scans), set[Shard]()
    stop, size, scans.room_bytes = request.from_step, 0, request.room_bytes
    try:
        while stop < request.until_step:
            scanner.reporter.idle()
            entries = [entry for view in plan.batch(stop - change.step) for entry in sizes.new_in(view)]
            size += sum(entry.size for entry in entries)
            scans.room_bytes = request.room_bytes - size
            if scans.fetched_bytes > scans.room_bytes:
                raise NoRoomError(scans.fetched_bytes)
            if unchecked := _shards_to_read(entries, copies) - checked:
                scans.fetch(unchecked)
                checked |= unchecked
            stop += 1
    except NoRoomError as error:
        if stop == request.from_step:
            return PlannedWindow(until_step=stop, needed_bytes=size + error.needed_bytes)
    except ProblemError:
        if stop == request.from_step:
            raise
    copies.keep_only(scans.opened)
    return PlannedWindow(until_step=stop, skipped=scans.skipped)


def missing_entries(job: Job, request: PlanWindow, reporter: Reporter) -> MissingEntries:
    """Marks the entries that are there as used, so that making room for the others does not remove them."""
    change, sizes, missing = data_at(job.recipe.journal, request.from_step), _entry_sizes(job), MissingEntries()
    plan = plan_of(job.recipe, RunFolder(Path(job.run_folder)), change.revision)
    for view in plan.reached(counted_from(change, range(request.from_step, request.until_step))):
        reporter.idle()
        for entry in (entry for entry in sizes.new_in(view) if not mark_used(entry.path)):
            missing.text_bytes += entry.size if entry.is_text else 0
            missing.image_bytes += 0 if entry.is_text else entry.size
        if missing.image_bytes > request.room_bytes:
            break
    return missing


def copies_for(job: Job, revision: DatasetRevision) -> ShardCopies:
    cache, streamed = Path(job.cache_folder), manifest_of(RunFolder(Path(job.run_folder)), revision).streamed()
    folder = shard_copies_folder(cache, job.run_folder) / str(revision.number)
    return ShardCopies(cache, AllowedPaths(job.allowed_paths), folder, streamed)


def _entry_sizes(job: Job) -> EntrySizes:
    recipe = job.recipe
    return EntrySizes(
        Cache.of(Path(job.cache_folder), recipe), BaseModel(recipe).family, Placement.of(recipe.spec, "cpu")
    )


def _shards_to_read(entries: Iterable[SizedEntry], copies: ShardCopies) -> set[Shard]:
    paths = {crop.asset.location.path for entry in entries if entry.is_missing for crop in entry.sources}
    return {copies.shards[path] for path in paths if path in copies.shards}
