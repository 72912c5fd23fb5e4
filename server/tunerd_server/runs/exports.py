"""Writes a run's exports, or reuses valid ones; publishes them; and removes the extra ones."""

import asyncio
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tunerd_proto.internal import Job, Publish
from tunerd_proto.v1 import Artifact, Event, Export, ExportRunRequest, ExportSpec, Problem
from tunerd_server.runs.checkpoints import reading_step
from tunerd_server.runs.extra_exports import ExtraExport, is_extra
from tunerd_server.runs.jobs import Jobs
from tunerd_server.runs.ledger import Ledger
from tunerd_server.store.database import Store
from tunerd_trainer.core.choices import PIPELINE_METHODS
from tunerd_trainer.core.files import discard
from tunerd_trainer.data.cache_use import mark_used
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.run.folder import export_folder
from tunerd_trainer.spec.exports import export_options


class Exports:
    def __init__(self, ledger: Ledger, jobs: Jobs, store: Store) -> None:
        self._ledger, self._jobs, self._store = ledger, jobs, store
        self._exporting, self._publishing = asyncio.Lock(), asyncio.Lock()
        self._readers = Counter[str]()  # By the export's folder.

    async def export(self, step: int | None, asked: ExportSpec) -> Export:
        """Exports the kept `step`, or the newest checkpoint if `step` is None."""
        options = export_options(self._ledger.run.spec, asked)
        with reading_step(self._ledger, step) as found:
            async with self._exporting:
                export = await self._find_or_make(found, options)
        if options.path:
            export.path = options.path
            with self.reading(export.folder):
                async with self._publishing:
                    request = Publish(export=export, options=options)
                    known = self._store.artifacts(self._ledger.run.id, "exports/", with_pruned=True)
                    request.pruned_sha256.extend(each.sha256 for each in known if each.pruned)
                    await self._jobs.run(Job(publish=request, device="cpu"))
            self._ledger.emit(Event(export=export))
        return export

    @contextmanager
    def reading(self, folder: str) -> Iterator[None]:
        """Keeps an export from being pruned during the block, and starts its grace period anew afterwards."""
        self._readers[folder] += 1
        try:
            yield
        finally:
            self._readers[folder] -= 1
            mark_used(self._ledger.folder.root / folder)

    async def prune(self, extra: ExtraExport, *, spare_in_use: bool) -> bool:
        """Removes an extra export, unless it is being read, or somebody has changed its files or added to them."""
        ledger, path = self._ledger, self._ledger.folder.root / extra.folder
        if self._exporting.locked() or (spare_in_use and extra.is_in_use):
            return False
        async with self._exporting:
            is_ours = await asyncio.to_thread(self._has_only, path, extra.artifacts)
            if not is_ours or self._readers[extra.folder] or not is_extra(extra.folder, ledger.run, ledger.folder):
                return False
            if spare_in_use and path.stat().st_mtime > extra.used:
                return False
            with ledger.change():
                self._store.mark_pruned(ledger.run.id, extra.artifacts)
            await asyncio.to_thread(shutil.rmtree, discard(path), ignore_errors=True)
        return True

    def _has_only(self, path: Path, artifacts: Sequence[Artifact]) -> bool:
        files = [each for each in path.rglob("*") if not each.is_dir()]
        return len(files) == len(artifacts) and self._is_valid(Export(artifacts=artifacts))

    async def _find_or_make(self, step: int, options: ExportSpec) -> Export:
        ledger = self._ledger
        folder = export_folder(ledger.folder, step, ledger.run.spec, options).relative_to(ledger.folder.root).as_posix()
        stored = Export(step=step, folder=folder, artifacts=self._store.artifacts(ledger.run.id, f"{folder}/"))
        is_valid = await asyncio.to_thread(self._is_valid, stored)
        if is_valid and folder not in ledger.record.outdated_exports:
            mark_used(ledger.folder.root / folder)
            return stored
        try:
            if ledger.run.spec.method in PIPELINE_METHODS:
                await self._jobs.pin_model()  # Downloads again any file that the Hub's cache has lost.
            else:
                await self._jobs.pin_model_if_lost()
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
