"""A swap's two phases: prepare the new data while the old trains, then write it into the journal with its step."""

import asyncio
from collections.abc import Sequence

from tunerd_proto.internal.job_pb2 import Change, Encode, Job, Journal, OperationRecord, Recipe
from tunerd_proto.v1.operation_pb2 import OPERATION_STATE_SCHEDULED
from tunerd_proto.v1.run_pb2 import DatasetRevision, Event
from tunerd_proto.v1.spec_pb2 import DatasetSpec
from tunerd_server.handshake import Handshake
from tunerd_server.runs.jobs import Jobs
from tunerd_server.runs.ledger import Ledger
from tunerd_server.runs.states import require_state
from tunerd_server.runs.training import Training
from tunerd_trainer.handshake.check import check_swap
from tunerd_trainer.journal import total_steps
from tunerd_trainer.problems import problem_from, refusal


class Swaps:
    def __init__(self, ledger: Ledger, jobs: Jobs, training: Training, handshake: Handshake) -> None:
        self._ledger, self._jobs, self._training, self._handshake = ledger, jobs, training, handshake
        self._turn = asyncio.Lock()  # First come, first served, so that revisions are numbered as they were asked for.

    async def accept(self, record: OperationRecord) -> None:
        """Stores the operation. With `at_step`, it also reserves that step: the run will wait there."""
        ledger, request = self._ledger, record.swap
        require_state(ledger.run, "swap")
        await asyncio.to_thread(check_swap, request.datasets, ledger.recipe())
        async with self._training.editing_journal() as first_free:
            require_state(ledger.run, "swap")
            if request.HasField("at_step"):
                self._require_ahead(request.at_step, first_free)
            with ledger.change():
                if request.HasField("at_step"):
                    ledger.record.journal.changes.append(Change(operation_id=record.operation.id, step=request.at_step))
                ledger.put(record)

    async def prepare(self, record: OperationRecord) -> None:
        ledger, request = self._ledger, record.swap
        async with self._turn:
            try:
                await self._jobs.pin_model()
                await self._jobs.scan_first_datasets()
                await self._rehearse(request.datasets)
                revision = await self._jobs.scan(request.datasets)
                await self._encode(
                    revision, request.at_step if request.HasField("at_step") else ledger.record.furthest_step
                )
                async with self._training.editing_journal() as first_free:
                    revision.first_step = request.at_step if request.HasField("at_step") else first_free
                    self._require_ahead(revision.first_step, 0)
                    self._schedule(record, revision)
            except Exception as error:
                problem = problem_from(error, "SWAP_FAILED", "The swap failed")
                problem.fix = "The run keeps its data."
                async with self._training.editing_journal():
                    with ledger.change():
                        self._unreserve(record)
                        ledger.emit(Event(warning=problem))
                        ledger.settle(record, getattr(error, "problems", [problem]))

    async def _rehearse(self, datasets: Sequence[DatasetSpec]) -> None:
        """Larger images than the run was accepted for may not fit."""
        recipe, run = self._ledger.recipe(), self._ledger.run
        if {each.resolution for each in datasets} <= {each.resolution for each in recipe.spec.datasets}:
            return
        recipe.spec.datasets.extend(datasets)
        estimate = (await self._handshake.rehearse(recipe, await self._handshake.machine())).estimate
        run.estimate.activations = max(run.estimate.activations, estimate.activations)

    async def _encode(self, revision: DatasetRevision, earliest_step: int) -> None:
        """As if the revision held from `earliest_step` to the end: it can reach no more samples than that."""
        recipe = self._ledger.recipe()
        journal = Journal(changes=[recipe.journal.changes[0], Change(step=earliest_step, revision=revision)])
        supposed = Recipe(spec=recipe.spec, model=recipe.model, journal=journal)
        await self._training.run_beside(Job(recipe=supposed, encode=Encode(from_step=earliest_step)))

    def _schedule(self, record: OperationRecord, revision: DatasetRevision) -> None:
        ledger, operation = self._ledger, record.operation
        changes = ledger.record.journal.changes
        with ledger.change():
            reserved = [change for change in changes if change.operation_id == operation.id]
            change = reserved[0] if reserved else changes.add(operation_id=operation.id, step=revision.first_step)
            change.revision.CopyFrom(revision)
            operation.state = OPERATION_STATE_SCHEDULED
            operation.revision.CopyFrom(revision)
            ledger.put(record)
            ledger.emit(Event(revision_scheduled=revision))

    def _unreserve(self, record: OperationRecord) -> None:
        changes = self._ledger.record.journal.changes
        for change in [change for change in changes if change.operation_id == record.operation.id]:
            changes.remove(change)

    def _require_ahead(self, step: int, first_free: int) -> None:
        total = total_steps(self._ledger.recipe())
        if step < first_free:
            reason, fix = f"The run is already past step {step}.", f"Choose {first_free} or later, or leave it out."
            raise refusal("STEP_PASSED", reason, fix, field="at_step")
        if total and step >= total:
            raise refusal("STEP_PASSED", f"The run ends at step {total}, so no step would use data from step {step}.")
