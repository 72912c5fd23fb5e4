"""The jobs that a run needs around its training: fetching, scanning, encoding, exporting."""

import asyncio
from collections.abc import Sequence

from tunerd_proto.internal.job_pb2 import Change, Job, Result
from tunerd_proto.v1.run_pb2 import DatasetRevision, Event, Export, Problem
from tunerd_proto.v1.spec_pb2 import DatasetSpec
from tunerd_server.resources import Resources
from tunerd_server.runs.ledger import Ledger
from tunerd_trainer.problems import ProblemError

MOST_TRIES = 4
FIRST_RETRY_SECONDS = 0.25


async def retry_or_raise(ledger: Ledger, error: ProblemError, failures: int) -> None:
    """After the `failures`-th failure in a row: says so and backs off, or gives up."""
    if not error.transient:
        raise error
    cause = error.problems[0]
    if failures >= MOST_TRIES:
        reason = f"{cause.reason} It was tried {failures} times."
        raise ProblemError([Problem(code=cause.code, field=cause.field, reason=reason, fix=cause.fix)]) from error
    ledger.emit(Event(warning=Problem(code=cause.code, reason=cause.reason, fix="Trying again.")))
    await asyncio.sleep(FIRST_RETRY_SECONDS * 3 ** (failures - 1))


class Jobs:
    def __init__(self, ledger: Ledger, resources: Resources) -> None:
        self._ledger, self._resources = ledger, resources
        self._pinning, self._first_scan, self._exporting = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()

    def complete(self, task: Job) -> Job:
        """Adds the run's recipe, unless the task has its own, and its folders."""
        job = Job(run_folder=str(self._ledger.folder.root), cache_folder=str(self._resources.cache_dir))
        if not task.HasField("recipe"):
            job.recipe.CopyFrom(self._ledger.recipe())
        job.MergeFrom(task)
        return job

    async def run(self, task: Job) -> Result:
        failures = 0
        while True:
            try:
                async with self._resources.launcher.launch(self._ledger.folder.log) as process:
                    process.send(self.complete(task))
                    return await process.result(self._ledger.emit)
            except ProblemError as error:
                failures += 1
                await retry_or_raise(self._ledger, error, failures)

    async def pin_model(self) -> None:
        """Fetches the base model the first time; later, sees that it has not changed."""
        async with self._pinning:
            result = await self.run(Job(pin=True))
            with self._ledger.change():
                self._ledger.record.model.CopyFrom(result.model)

    async def scan_first_datasets(self) -> None:
        ledger = self._ledger
        async with self._first_scan:
            if not ledger.run.revisions:
                revision = await self.scan(ledger.run.spec.datasets)
                with ledger.change():
                    ledger.record.journal.changes.insert(0, Change(revision=revision))
                    ledger.emit(Event(revision_scheduled=revision))

    async def scan(self, datasets: Sequence[DatasetSpec]) -> DatasetRevision:
        """The next revision. A failed swap gives its number back, so that it leaves no mark on the sample order."""
        run = self._ledger.run
        revision = DatasetRevision(number=len(run.revisions) + 1, datasets=datasets, device=run.spec.device)
        return (await self.run(Job(scan=revision))).revision

    async def export(self, step: int) -> Export:
        ledger = self._ledger
        async with self._exporting:
            folder = ledger.folder.export(step).relative_to(ledger.folder.root).as_posix()
            artifacts = self._resources.store.artifacts(ledger.run.id, f"{folder}/")
            if artifacts and all((ledger.folder.root / artifact.name).exists() for artifact in artifacts):
                return Export(step=step, folder=folder, artifacts=artifacts)
            result = await self.run(Job(export=step, device="cpu"))
            ledger.emit(Event(export=result.export))
            return result.export
