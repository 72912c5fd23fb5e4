"""Keeps a run's samples encoded within --cache-size: all ahead of training if they fit, or else a window at a time."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, closing
from copy import deepcopy
from pathlib import Path

from tunerd_proto.internal import Change, Encode, Job, Journal, PlanWindow, Recipe, Window
from tunerd_proto.units import format_bytes
from tunerd_proto.v1 import DatasetRevision, Event, Problem
from tunerd_server.jobs.launcher import first_of
from tunerd_server.runs.cache_room import UNLIMITED
from tunerd_server.runs.jobs import Jobs, Retries
from tunerd_server.runs.ledger import Ledger
from tunerd_server.runs.resources import Resources
from tunerd_trainer.core import windows
from tunerd_trainer.core.journal import MAX_STEPS, spans, total_steps
from tunerd_trainer.core.windows import is_encoded, is_windowed, next_to_encode, window_of
from tunerd_trainer.data.cache_use import shard_copies_folder
from tunerd_trainer.problems import ProblemError, refusal

Encoder = Callable[[Job], Awaitable[object]]  # Runs an encode job on whichever devices it can get.


class Windows:
    """The windows are in the journal, which `editing_journal` sends to the worker."""

    def __init__(
        self,
        ledger: Ledger,
        jobs: Jobs,
        resources: Resources,
        editing_journal: Callable[[], AbstractAsyncContextManager[object]],
    ) -> None:
        self._ledger, self._jobs, self._editing_journal = ledger, jobs, editing_journal
        self._host, self._room = resources.host, resources.host.cache_room
        self._copies = shard_copies_folder(resources.cache_dir, ledger.folder.root)

    @property
    def must_wait(self) -> bool:
        """The run's next step is not encoded."""
        step = self._ledger.run.step
        return step < self._ledger.run.total_steps and not is_encoded(self._ledger.journal, step)

    def forget(self) -> None:
        """For a new attempt. While the run had no device, its windows may have been pruned."""
        with self._ledger.change(durable=False):
            self._ledger.journal.hands_over = False
            for window in self._ledger.journal.windows.values():
                window.Clear()

    async def remove_copies(self) -> None:
        if self._copies.exists():
            await asyncio.to_thread(shutil.rmtree, self._copies, ignore_errors=True)

    async def ask_to_hand_over(self) -> None:
        """The worker will save and exit at the first step that is not encoded."""
        async with self._editing_journal():
            with self._ledger.change(durable=False):
                self._ledger.journal.hands_over = True

    @asynccontextmanager
    async def room_for_all(self, recipe: Recipe, from_step: int) -> AsyncIterator[None]:
        """Sets room aside for each revision that fits. Marks the others as windowed, in `recipe` and in the run."""
        async with AsyncExitStack() as reservations:
            if held_out := self._held_out_bytes:
                await reservations.enter_async_context(self._room.reserved(0, held_out))
            for change, steps in spans(recipe.journal, from_step, total_steps(recipe)):
                was_windowed = is_windowed(recipe.journal, change.revision)
                if not steps or (not was_windowed and await self._reserve_for(recipe, steps, reservations)):
                    continue
                if not was_windowed and await self._has_only_the_cache(change):
                    continue
                self._require_room_for_windows(change.revision)
                if not was_windowed:
                    recipe.journal.windows[change.revision.number].Clear()
                    await self._switch_to_windows(change.revision)
            yield

    async def first_window(self, recipe: Recipe, change: Change, encode: Encoder) -> Window:
        """For data that is not in the run's journal yet. If the cache has no room now, the window stays empty."""
        steps = range(change.step, total_steps(recipe))[: windows.max_window_steps(recipe.spec, 0)]
        async with self._reserved(change.revision) as room:
            if room is None or not steps:
                return Window()
            stop = await self._plan(recipe, steps, room)
            await encode(Job(recipe=recipe, encode=Encode(from_step=steps.start, until_step=stop)))
        return Window(stop=stop - change.step, ready=stop - change.step)

    async def keep_ahead(self, encode: Encoder, *, verify: bool) -> None:
        """Encodes each window once training has entered the one before. It ends only by raising.

        It raises only when training has reached the window that failed, so that no step before it is lost.
        """
        ledger, earlier = self._ledger, 0
        while True:
            await ledger.until(self._due)
            if not (due := self._due()):
                continue
            change, steps = due[0], due[1][: windows.max_window_steps(ledger.run.spec, earlier)]
            stop = await first_of(
                self._encode_window(change, steps, encode, verify), self._until_replaced(change, steps)
            )
            async with self._editing_journal():
                with ledger.change(durable=False):
                    ledger.journal.hands_over = False
                    if stop:
                        ledger.journal.windows[change.revision.number].ready, earlier = stop - change.step, earlier + 1

    def _due(self) -> tuple[Change, range] | None:
        recipe, step = self._ledger.record.recipe, self._ledger.run.step
        if not any(is_windowed(recipe.journal, each) for each in self._ledger.run.revisions):
            return None
        if not (found := next_to_encode(recipe, step)):
            return None
        change, window = deepcopy(found[0]), window_of(recipe.journal, found[0].revision)
        return (change, found[1]) if not window.ready or step >= change.step + window.start else None

    async def _until_replaced(self, change: Change, steps: range) -> None:
        """Returns once a swap or an update has made these steps needless, or others more urgent."""

        def is_replaced() -> bool:
            found = next_to_encode(self._ledger.record.recipe, self._ledger.run.step)
            return not found or (found[0].revision.number, found[1].start) != (change.revision.number, steps.start)

        await self._ledger.until(is_replaced)

    async def _encode_window(self, change: Change, steps: range, encode: Encoder, verify: bool) -> int | None:
        """Returns the step after the window's last, or None after it has waited for room."""
        ledger, recipe = self._ledger, self._ledger.recipe()
        try:
            await self._remove_past_copies()
            async with self._reserved(change.revision) as room:
                if room is not None:
                    stop = await self._plan(recipe, steps, room)
                    await self._protect(change, range(steps.start, stop))
                    request = Encode(from_step=steps.start, until_step=stop, verify=verify, drop_first=True)
                    await encode(Job(recipe=recipe, encode=request))
                    return stop
            await self._wait_for_room(change.revision)
        except ProblemError as error:
            if not self.must_wait:
                cause, fix = error.problems[0], f"The run will be saved, and stop, at step {steps.start}."
                ledger.emit(Event(warning=Problem(code=cause.code, reason=cause.reason, fix=fix)))
            await ledger.until(lambda: self.must_wait)
            raise
        return None

    async def _protect(self, change: Change, steps: range) -> None:
        async with self._host.pruning:  # A pruning that is under way does not know that these steps are needed.
            with self._ledger.change(durable=False):
                window = self._ledger.journal.windows[change.revision.number]
                window.start, window.stop = steps.start - change.step, steps.stop - change.step

    async def _wait_for_room(self, revision: DatasetRevision) -> None:
        """The run's own windows free their space as it trains. After that, only other runs can."""
        if not self.must_wait:
            await self._ledger.until(lambda: self.must_wait)
            return
        needs = f"the next window needs {format_bytes(self._min_window_bytes(revision))}"
        reason = f"Other runs and files fill the cache's {format_bytes(int(self._room.limit))}, and {needs}."
        fix = "Finish, cancel or delete a run, or raise --cache-size. `tunerd cache` shows what takes the space."
        with closing(Retries(self._ledger, ["CACHE_FULL"])) as retries:
            while self.must_wait:
                await retries.back_off_or_raise(refusal("CACHE_FULL", reason, fix))
                async with self._reserved(revision) as room:
                    if room is not None:
                        return

    async def _plan(self, recipe: Recipe, steps: range, room: int) -> int:
        request = PlanWindow(from_step=steps.start, until_step=steps.stop, room_bytes=room)
        return (await self._jobs.run(Job(recipe=recipe, plan_window=request))).until_step

    def _reserved(self, revision: DatasetRevision) -> AbstractAsyncContextManager[int | None]:
        """The runs that have devices share the cache evenly."""
        runs = max(1, sum(bool(claim.evict) for claim in self._host.devices.holders()))
        least, share = self._min_window_bytes(revision), min(self._room.limit, UNLIMITED) / windows.WINDOWS_IN_CACHE
        return self._room.reserved(least, max(least, int(share / runs)))

    async def _reserve_for(self, recipe: Recipe, steps: range, reservations: AsyncExitStack) -> bool:
        if (limit := self._room.limit) > UNLIMITED:
            return True
        request = PlanWindow(from_step=steps.start, until_step=steps.stop, room_bytes=int(limit))
        if (missing := (await self._jobs.run(Job(recipe=recipe, count_missing=request))).missing_bytes) > limit:
            return False
        return await reservations.enter_async_context(self._room.reserved(missing, missing)) is not None

    async def _has_only_the_cache(self, change: Change) -> bool:
        """True if the run has trained on files that have changed since. Windows would drop what is left of those."""
        recipe = self._ledger.recipe()
        if max(change.step, recipe.first_step) >= self._ledger.record.furthest_step:
            return False
        recipe.journal.CopyFrom(Journal(changes=[change]))
        try:
            found = (await self._jobs.run(Job(recipe=recipe, compare=change.revision))).data_changes
        except ProblemError:
            return True
        return bool(found.changed or found.removed or found.moved)

    async def _switch_to_windows(self, revision: DatasetRevision) -> None:
        ledger = self._ledger
        why = f"Dataset revision {revision.number} does not fit in the cache, so it is encoded a window at a time."
        ledger.emit(Event(notice=f"{why} Its files must not change until the run ends."))
        if any(each.number == revision.number for each in ledger.run.revisions):
            async with self._editing_journal():
                with ledger.change():
                    ledger.journal.windows[revision.number].Clear()

    async def _remove_past_copies(self) -> None:
        ahead = spans(self._ledger.journal, self._ledger.run.step, MAX_STEPS)
        past = {change.revision.scan for change, _ in ahead} - {
            change.revision.scan for change, steps in ahead if steps
        }
        for folder in filter(Path.exists, (self._copies / str(scan) for scan in past)):
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    def _require_room_for_windows(self, revision: DatasetRevision) -> None:
        sizes = (self._min_window_bytes(revision), self._held_out_bytes, revision.shard_copy_bytes)
        if problem := windows.cache_too_small(self._room.limit, *sizes):
            raise ProblemError([problem])

    def _min_window_bytes(self, revision: DatasetRevision) -> int:
        return windows.min_window_bytes(self._ledger.run.spec, self._ledger.run.estimate, revision.shard_copy_bytes)

    @property
    def _held_out_bytes(self) -> int:
        return self._ledger.record.recipe.held_out.images * windows.sample_bytes(self._ledger.run.estimate)
