"""Writes a run's exports, or reuses valid ones, and publishes them."""

import asyncio
from contextlib import suppress

from tunerd_proto.internal import Job, Publish
from tunerd_proto.v1 import Event, Export, ExportRunRequest, ExportSpec, Problem
from tunerd_server.runs.checkpoints import reading_step
from tunerd_server.runs.jobs import Jobs
from tunerd_server.runs.ledger import Ledger
from tunerd_server.store.database import Store
from tunerd_trainer.core.choices import PIPELINE_METHODS
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.run.folder import export_folder
from tunerd_trainer.spec.exports import export_options


class Exports:
    def __init__(self, ledger: Ledger, jobs: Jobs, store: Store) -> None:
        self._ledger, self._jobs, self._store = ledger, jobs, store
        self._exporting, self._publishing = asyncio.Lock(), asyncio.Lock()

    async def export(self, step: int | None, asked: ExportSpec) -> Export:
        """Exports the kept `step`, or the newest checkpoint if `step` is None."""
        options = export_options(self._ledger.run.spec, asked)
        with reading_step(self._ledger, step) as found:
            async with self._exporting:
                export = await self._find_or_make(found, options)
        if options.path:
            export.path = options.path
            async with self._publishing:
                await self._jobs.run(Job(publish=Publish(export=export, options=options), device="cpu"))
            self._ledger.emit(Event(export=export))
        return export

    async def _find_or_make(self, step: int, options: ExportSpec) -> Export:
        ledger = self._ledger
        folder = export_folder(ledger.folder, step, ledger.run.spec, options).relative_to(ledger.folder.root).as_posix()
        stored = Export(step=step, folder=folder, artifacts=self._store.artifacts(ledger.run.id, f"{folder}/"))
        is_valid = await asyncio.to_thread(self._is_valid, stored)
        if is_valid and folder not in ledger.record.outdated_exports:
            return stored
        try:
            if ledger.run.spec.method in PIPELINE_METHODS:
                await self._jobs.pin_model()  # Downloads again any file that the Hub's cache has lost.
            job = Job(export=ExportRunRequest(step=step, export=options), device="cpu")
            export = (await self._jobs.run(job)).export
        except ProblemError as error:
            if not is_valid:
                raise
            cause = error.problems[0]
            reason = f"The earlier export of step {step} is reused, since it cannot be written again: {cause.reason}"
            ledger.emit(Event(warning=Problem(code=cause.code, reason=reason, fix=cause.fix)))
            return stored
        with ledger.change():
            ledger.record.outdated_exports[:] = [each for each in ledger.record.outdated_exports if each != folder]
            self._store.delete_artifacts(ledger.run.id, f"{folder}/")
            ledger.emit(Event(export=export))
        return export

    def _is_valid(self, export: Export) -> bool:
        folder = self._ledger.folder
        with suppress(OSError):
            on_disk = (folder.artifact(folder.root / each.name) for each in export.artifacts)
            return bool(export.artifacts) and list(on_disk) == list(export.artifacts)
        return False
