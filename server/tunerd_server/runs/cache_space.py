"""One run's claims on the cache: room for all of its samples if they fit, and otherwise for one window at a time."""

import asyncio
import math
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, closing, suppress
from pathlib import Path

from tunerd_proto.internal import Change, Job, PlanWindow, Recipe
from tunerd_proto.units import format_bytes
from tunerd_proto.v1 import DatasetRevision
from tunerd_server.runs.jobs import Jobs, Retries
from tunerd_server.runs.ledger import Ledger
from tunerd_server.runs.resources import Resources
from tunerd_trainer.core import windows
from tunerd_trainer.core.journal import spans, total_steps
from tunerd_trainer.data.cache_use import shard_copies_folder
from tunerd_trainer.problems import ProblemError, refusal


class CacheSpace:
    def __init__(self, ledger: Ledger, jobs: Jobs, resources: Resources) -> None:
        self._ledger, self._jobs = ledger, jobs
        self._devices, self._room = resources.host.devices, resources.host.cache_room
        self._copies = shard_copies_folder(resources.cache_dir, ledger.folder.root)

    @asynccontextmanager
    async def for_all(
        self, recipe: Recipe, from_step: int, on_too_large: Callable[[DatasetRevision], Awaitable[None]]
    ) -> AsyncIterator[None]:
        """Sets room aside for each revision that fits. Marks the others in `recipe` as needing windows."""
        async with AsyncExitStack() as reservations:
            if held_out := self._held_out_bytes:
                await reservations.enter_async_context(self._room.reserved(0, held_out))
            for change, steps in spans(recipe.journal, from_step, total_steps(recipe)):
                was_windowed = windows.is_windowed(recipe.journal, change.revision)
                if not steps or (not was_windowed and await self._stays_whole(recipe, change, steps, reservations)):
                    continue
                self._require_room_for_windows(change.revision)
                if not was_windowed:
                    recipe.journal.windows[change.revision.number].Clear()
                    await on_too_large(change.revision)
            yield

    def for_window(self, revision: DatasetRevision, needed: int = 0) -> AbstractAsyncContextManager[int | None]:
        """The runs that have devices share the cache evenly. `needed` is what the first step was found to need."""
        run, limit = self._ledger.run, min(self._room.limit, windows.UNLIMITED)
        if needed > windows.free_bytes(limit, self._held_out_bytes, math.inf):
            raise ProblemError([windows.step_too_large(needed + self._held_out_bytes)])
        runs = max(1, sum(bool(claim.evict) for claim in self._devices.holders()))
        least = max(needed, windows.min_window_bytes(run.spec, run.estimate, 0))
        share = int(limit / windows.WINDOWS_IN_CACHE / runs)
        return self._room.reserved(least, max(least, self._min_window_bytes(revision), share))

    async def wait_for_window(self, revision: DatasetRevision, needed: int) -> None:
        what = format_bytes(max(needed, self._min_window_bytes(revision)))
        reason = f"The samples that other runs need fill the cache, and this run's next window needs {what}."
        fix = "Finish, cancel or delete a run, or raise --cache-size. `tunerd cache` shows what takes the space."
        with closing(Retries(self._ledger, ["CACHE_FULL"])) as retries:
            while True:
                async with self.for_window(revision, needed) as room:
                    if room is not None:
                        return
                await retries.back_off_or_raise(refusal("CACHE_FULL", reason, fix))

    async def remove_copies(self, revisions: Iterable[int] | None = None) -> int:
        """Removes the shards that were fetched for these revisions, by default for all. Returns their size."""
        folders = [self._copies] if revisions is None else [self._copies / str(number) for number in revisions]
        return sum([await asyncio.to_thread(_remove, folder) for folder in folders if folder.exists()])

    async def _stays_whole(self, recipe: Recipe, change: Change, steps: range, reservations: AsyncExitStack) -> bool:
        if (limit := self._room.limit) == math.inf:
            return True
        least, record = self._min_window_bytes(change.revision), self._ledger.record
        request = PlanWindow(from_step=steps.start, until_step=steps.stop, room_bytes=max(int(limit), least))
        found = (await self._jobs.run(Job(recipe=recipe, count_missing=request))).missing
        missing = found.image_bytes + found.text_bytes
        if (
            missing <= limit
            and await reservations.enter_async_context(self._room.reserved(missing, missing)) is not None
        ):
            return True
        # The files of a run that has trained on its cached images may be gone, and windows would drop those images.
        has_begun = record.furthest_step > max(change.step, recipe.first_step)
        return has_begun and found.image_bytes <= least and total_steps(recipe) <= self._ledger.run.total_steps

    def _require_room_for_windows(self, revision: DatasetRevision) -> None:
        sizes = (self._min_window_bytes(revision), self._held_out_bytes, revision.shard_copy_bytes)
        if problem := windows.cache_too_small(self._room.limit, *sizes):
            raise ProblemError([problem])

    def _min_window_bytes(self, revision: DatasetRevision) -> int:
        return windows.min_window_bytes(self._ledger.run.spec, self._ledger.run.estimate, revision.shard_copy_bytes)

    @property
    def _held_out_bytes(self) -> int:
        return self._ledger.record.recipe.held_out.images * windows.sample_bytes(self._ledger.run.estimate)


def _remove(folder: Path) -> int:
    size = 0
    with suppress(FileNotFoundError):  # A swap's job may be replacing its own.
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    shutil.rmtree(folder, ignore_errors=True)
    return size
