"""The jobs that a run needs around its training: fetching, scanning and encoding."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import closing

from tunerd_proto.internal import Encode, Job, Result, Scanned
from tunerd_proto.v1 import DataChanges, DatasetRevision, DatasetSpec, Event, Problem
from tunerd_server.jobs.encoding import encode_in_shares
from tunerd_server.runs.ledger import Ledger
from tunerd_server.runs.resources import Resources
from tunerd_trainer.core.journal import latest_revision, record_first_scan
from tunerd_trainer.models.pinning import has_configs, is_quick_to_pin
from tunerd_trainer.problems import ProblemError

MAX_TRIES, MAX_OUTAGE_TRIES = 4, 25  # 25 tries take about ten minutes.
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.25, 30


class Retries:
    """Decides, after each failure of one piece of work, whether it is tried again."""

    def __init__(self, ledger: Ledger, waits_for: Collection[str] = ()) -> None:
        """A full disk, and any problem whose code is in `waits_for`, is waited out for as long as it takes."""
        self._ledger, self._waits_for = ledger, ("DISK_FULL", *waits_for)
        self._failures = self._waits = 0

    def made_progress(self) -> None:
        self._failures = 0

    async def back_off_or_raise(self, error: ProblemError) -> None:
        cause, ledger = error.problems[0], self._ledger
        if cause.code in self._waits_for:
            if ledger.run.waiting_for != cause:
                ledger.emit(Event(waiting_for=cause))
            self._waits += 1
            await asyncio.sleep(min(FIRST_RETRY_SECONDS * 2 ** min(self._waits, 10), MAX_RETRY_SECONDS))
            return
        self._failures += 1
        if not error.retryable:
            raise error
        if self._failures >= (MAX_OUTAGE_TRIES if cause.code.endswith("_UNREACHABLE") else MAX_TRIES):
            cause.reason += f" It was tried {self._failures} times."
            error = ProblemError([cause])
            error.retryable = False  # Otherwise the enclosing training attempt would repeat all these tries.
            raise error
        ledger.emit(Event(warning=Problem(code=cause.code, reason=cause.reason, fix="Trying again.")))
        await asyncio.sleep(min(FIRST_RETRY_SECONDS * 3 ** (self._failures - 1), MAX_RETRY_SECONDS))

    def close(self) -> None:
        if self._waits and self._ledger.run.HasField("waiting_for"):
            self._ledger.emit(Event(waiting_for=Problem()))


class Jobs:
    def __init__(self, ledger: Ledger, resources: Resources) -> None:
        self._ledger, self._resources, self._launcher = ledger, resources, resources.host.launcher
        self._pinning, self._first_scan = asyncio.Lock(), asyncio.Lock()

    def complete(self, task: Job) -> Job:
        """Adds the run's recipe, unless the task has its own, its folders and its tenant's access."""
        job = self._resources.access.granted(Job(run_folder=str(self._ledger.folder.root)))
        if not task.HasField("recipe"):
            job.recipe.CopyFrom(self._ledger.recipe())
        job.MergeFrom(task)
        return job

    async def run(self, task: Job, devices: Sequence[str] = (), waits_for: Collection[str] = ()) -> Result:
        """An encode job needs `devices`, and uses them all. Any other job uses the first, or else its own."""
        launcher, log, emit = self._launcher, self._ledger.folder.log, self._ledger.emit
        with closing(Retries(self._ledger, waits_for)) as retries:
            while True:
                job = self.complete(task)
                job.device = devices[0] if devices else task.device
                try:
                    if job.HasField("encode"):
                        return await encode_in_shares(launcher, job, devices, log, emit)
                    return await launcher.run(job, log, emit)
                except ProblemError as error:
                    await retries.back_off_or_raise(error)

    async def pin_model(self) -> None:
        """Fetches the base model the first time; later, checks that it has not changed."""
        async with self._pinning:
            result = await self.run(Job(pin=True))
            with self._ledger.change():
                self._ledger.record.recipe.model.CopyFrom(result.model)
                self._ledger.record.awaits_model = False

    async def pin_model_if_lost(self) -> None:
        """For work that needs only the model's configs, which a restored state folder may not have yet."""
        if not has_configs(self._ledger.record.recipe.model):
            await self.pin_model()

    async def is_quick_to_pin(self) -> bool:
        access = self._resources.access
        return await asyncio.to_thread(is_quick_to_pin, self._ledger.recipe(), access.cache_dir, access.allowed())

    async def pin_model_or_wait(self) -> bool:
        """Returns False if it only waited for another run to pin the same model. Both then requeue together."""
        pinning, path = self._resources.pinning, self._ledger.run.spec.model.path
        if path in pinning:
            await pinning[path].wait()
            return False
        pinning[path] = asyncio.Event()
        try:
            async with self._resources.host.fetching:
                await self.pin_model()
        finally:
            pinning.pop(path).set()
        return True

    async def scan_first_datasets(self) -> None:
        ledger, recipe = self._ledger, self._ledger.record.recipe
        async with self._first_scan:
            if not ledger.run.revisions:
                scanned = await self.scan(recipe.spec.datasets)
                with ledger.change():
                    ledger.emit(Event(revision_scheduled=record_first_scan(recipe, scanned)))

    async def scan(self, datasets: Sequence[DatasetSpec]) -> Scanned:
        revision = DatasetRevision(number=self.next_revision(), datasets=datasets, device=self._ledger.run.spec.device)
        return (await self.run(Job(scan=revision))).scanned

    async def compare(self, datasets: Sequence[DatasetSpec] = ()) -> DataChanges:
        """Compares `datasets` (by default the run's own) with the latest revision. Tries once, and emits no event."""
        if not self._ledger.run.revisions:
            return DataChanges()
        await self.pin_model_if_lost()
        revision = DatasetRevision(datasets=datasets or latest_revision(self._ledger.journal).datasets)
        return (await self._launcher.run(self.complete(Job(compare=revision)), self._ledger.folder.log)).data_changes

    def next_revision(self) -> int:
        """A failed swap's number is reused, so that the failure does not change the sample order."""
        return max((revision.number for revision in self._ledger.run.revisions), default=0) + 1

    async def encode_prompts(self, prompts: Sequence[str], negative_prompt: str = "") -> None:
        await self.pin_model()
        async with self._resources.host.prompt_encoding:
            await self.run(Job(encode=Encode(prompts=prompts, negative_prompt=negative_prompt)), ["cpu"])
