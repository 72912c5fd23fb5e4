"""Keeps the windows of a run's samples encoded ahead of its training."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from copy import deepcopy

from tunerd_proto.internal import Change, Encode, Job, PlannedWindow, PlanWindow, Recipe, Window
from tunerd_proto.v1 import DatasetRevision, Event, Problem
from tunerd_server.jobs.launcher import first_of
from tunerd_server.runs.cache_space import CacheSpace
from tunerd_server.runs.jobs import Jobs
from tunerd_server.runs.ledger import Ledger
from tunerd_server.runs.resources import Resources
from tunerd_trainer.core.journal import MAX_STEPS, spans, total_steps
from tunerd_trainer.core.windows import is_encoded, is_windowed, max_window_steps, next_to_encode, window_of
from tunerd_trainer.data.mixing import MAX_COUNT
from tunerd_trainer.problems import ProblemError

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
        self._pruning, self.space = resources.host.pruning, CacheSpace(ledger, jobs, resources)
        self.on_devices = asyncio.Lock()  # The worker, and an encoding that needs all of its memory, hold it in turns.
        self._keeping: asyncio.Task[None] | None = None
        self._encoding: asyncio.Task[object] | None = None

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

    async def ask_to_hand_over(self) -> None:
        """The worker will save, exit and release `on_devices` at the first step that is not encoded."""
        async with self._editing_journal():
            with self._ledger.change(durable=False):
                self._ledger.journal.hands_over = True

    def room_for_all(self, recipe: Recipe, from_step: int) -> AbstractAsyncContextManager[None]:
        """For encoding `recipe` ahead. A revision that does not fit turns to windows, there and in the run."""
        return self.space.for_all(recipe, from_step, self._turn_to_windows)

    async def first_window(self, recipe: Recipe, change: Change, encode: Encoder) -> Window:
        """For data that is not in the run's journal yet. If the cache has no room now, the window stays empty."""
        steps = range(change.step, total_steps(recipe))[: max_window_steps(recipe.spec, 0)]
        async with self.space.for_window(change.revision) as room:
            if room is None or not steps:
                return Window()
            if not (planned := await self._plan(recipe, steps, room)).needed_bytes:
                await encode(Job(recipe=recipe, encode=Encode(from_step=steps.start, until_step=planned.until_step)))
        return Window(stop=planned.until_step - change.step, ready=planned.until_step - change.step)

    @asynccontextmanager
    async def kept_ahead(
        self, encode: Encoder, on_error: Callable[[Exception], None], *, verify: bool
    ) -> AsyncIterator[None]:
        """Encodes windows during the block. A window's problem is raised by `until_encoded`, once the run has saved."""

        async def keep_ahead() -> None:
            try:
                await self._keep_ahead(encode, verify)
            except Exception as error:
                on_error(error)
                raise

        self._keeping = asyncio.create_task(keep_ahead())
        try:
            yield
        finally:
            self.stop()
            await asyncio.gather(self._keeping, return_exceptions=True)

    def stop(self) -> None:
        """From this moment on, no job of a window changes the run's state."""
        for task in (self._keeping, self._encoding):
            if task and not task.cancelling():
                task.cancel()

    async def until_encoded(self) -> None:
        async def failure(keeping: asyncio.Task[None]) -> None:
            await asyncio.shield(keeping)

        if self._keeping and (self.must_wait or self._keeping.done()):
            await first_of(failure(self._keeping), self._ledger.until(lambda: not self.must_wait))

    async def _keep_ahead(self, encode: Encoder, verify: bool) -> None:
        """Encodes each window once training has entered the one before."""
        ledger, earlier = self._ledger, 0
        while True:
            await ledger.until(self._due)
            if not (due := self._due()):
                continue
            change, steps = due[0], due[1][: max_window_steps(ledger.run.spec, earlier)]
            stop = await first_of(self._insist_on(change, steps, encode, verify), self._until_replaced(change, steps))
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

    async def _insist_on(self, change: Change, steps: range, encode: Encoder, verify: bool) -> int:
        """A window that fails ahead of its time is tried again when the run reaches it."""
        self._encoding = asyncio.current_task()
        while True:
            try:
                return await self._encode_window(change, steps, encode, verify)
            except ProblemError as error:
                if self.must_wait:
                    await self.ask_to_hand_over()
                    async with self.on_devices:
                        raise
                cause, fix = error.problems[0], f"If it is still so at step {steps.start}, the run saves and stops."
                self._ledger.emit(Event(warning=Problem(code=cause.code, reason=cause.reason, fix=fix)))
            await self._ledger.until(lambda: self.must_wait)

    async def _encode_window(self, change: Change, steps: range, encode: Encoder, verify: bool) -> int:
        """Returns the step after the window's last."""
        ledger, needed = self._ledger, 0
        ahead = spans(ledger.journal, ledger.run.step, MAX_STEPS)
        await self.space.remove_copies(each.revision.number for each, left in ahead if not left)
        while True:
            async with self.space.for_window(change.revision, needed) as room:
                if room is not None:
                    planned = await self._plan(recipe := ledger.recipe(), steps, room)
                    if needed := planned.needed_bytes:
                        continue
                    await self._announce(change, range(steps.start, stop := planned.until_step), planned.skipped)
                    request = Encode(from_step=steps.start, until_step=stop, verify=verify, drop_first=True)
                    await encode(Job(recipe=recipe, encode=request))
                    return stop
            if self.must_wait:  # A run that waits keeps nothing, or two runs could each wait for the other's copies.
                needed += await self.space.remove_copies([change.revision.number]) if needed else 0
                await self.space.remove_copies()
                await self.space.wait_for_window(change.revision, needed)
            else:  # Its own windows free their space as it trains.
                await ledger.until(lambda: self.must_wait)

    async def _plan(self, recipe: Recipe, steps: range, room: int) -> PlannedWindow:
        request = PlanWindow(from_step=steps.start, until_step=steps.stop, room_bytes=room)
        return (await self._jobs.run(Job(recipe=recipe, plan_window=request))).planned_window

    async def _announce(self, change: Change, steps: range, skipped: int) -> None:
        ledger, number = self._ledger, change.revision.number
        async with self._pruning:  # A pruning that is under way does not know that these steps are needed.
            with ledger.change(durable=False):
                window = ledger.journal.windows[number]
                window.start, window.stop = steps.start - change.step, steps.stop - change.step
                for shown in (each for each in ledger.run.revisions if each.number == number):
                    shown.skipped = max(shown.skipped, min(skipped, MAX_COUNT))
                ledger.emit(Event(notice=f"Encoding the next window, up to step {steps.stop}."))

    async def _turn_to_windows(self, revision: DatasetRevision) -> None:
        ledger = self._ledger
        why = f"Dataset revision {revision.number} does not fit in the cache, so it is encoded a window at a time."
        ledger.emit(Event(notice=f"{why} Its files must not change until the run ends."))
        if any(each.number == revision.number for each in ledger.run.revisions):
            async with self._editing_journal():
                with ledger.change():
                    ledger.journal.windows[revision.number].Clear()
