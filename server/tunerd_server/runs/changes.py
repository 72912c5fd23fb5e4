"""Swaps and updates: each is accepted, prepared while training continues, and then scheduled in the journal."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from copy import deepcopy
from itertools import takewhile

from tunerd_proto.internal import Change, Encode, Job, OperationRecord, Recipe, Window
from tunerd_proto.names import full_id
from tunerd_proto.text import dataset_name
from tunerd_proto.v1 import DatasetRevision, DatasetSpec, Event, Operation, Problem, UpdateRunRequest, run_pb2
from tunerd_server.runs.baselines import remember_baseline
from tunerd_server.runs.event_text import summarise_update
from tunerd_server.runs.jobs import Jobs
from tunerd_server.runs.ledger import Ledger
from tunerd_server.runs.resources import Resources
from tunerd_server.runs.states import ACTIVE, require_state, require_step_ahead
from tunerd_server.runs.training import Training
from tunerd_trainer.core.journal import data_at, length_of, length_problems, spec_at, texts_in, timeline, total_steps
from tunerd_trainer.core.windows import is_windowed
from tunerd_trainer.data.mixing import epoch_problems, set_epoch
from tunerd_trainer.handshake.check import layout_for
from tunerd_trainer.problems import ProblemError, problem_from, refusal
from tunerd_trainer.run.divergence import latest_step_before, noted_divergence
from tunerd_trainer.spec.updates import MIXING_KEY, PROMPT_KEYS, RATES, check_update, reweighted


class Changes:
    def __init__(self, ledger: Ledger, jobs: Jobs, training: Training, resources: Resources) -> None:
        self._ledger, self._jobs, self._training, self._handshake = ledger, jobs, training, resources.handshake
        self._store, self._host, self._access = resources.store, resources.host, resources.access
        # Both locks are first come, first served. An update that leaves the data alone does not wait for a swap.
        self._update_lock, self._data_lock = asyncio.Lock(), asyncio.Lock()

    async def accept_swap(self, record: OperationRecord) -> None:
        request = record.swap
        require_state(self._ledger.run, "swap")
        warnings = await self._handshake.check_swap(request.datasets, self._ledger.recipe())
        if request.HasField("at_step"):
            record.operation.step = request.at_step
        await self._accept(record, f"swap to {', '.join(map(dataset_name, request.datasets))}", Change())
        for warning in warnings:
            self._ledger.emit(Event(warning=warning))

    async def accept_update(self, record: OperationRecord) -> None:
        request, ledger, operation = record.update, self._ledger, record.operation
        if not (reopens := request.reopen and ledger.run.state == run_pb2.RUN_STATE_SUCCEEDED):
            require_state(ledger.run, "update")
        if request.HasField("at_step"):
            operation.step = request.at_step
        change = await self._settings(request, self._earliest(operation))
        remember_baseline(ledger.record, change.settings, self._store)
        has_rewound = self._rewind_for(change, record)
        if reopens and ledger.run.state == run_pb2.RUN_STATE_SUCCEEDED:
            self._require_reachable(change)
            ledger.enter(run_pb2.RUN_STATE_PAUSED)
        is_at_end = ledger.run.state not in ACTIVE and ledger.run.step >= ledger.run.total_steps > 0
        if (has_rewound or is_at_end) and not operation.HasField("step"):
            operation.step = self._training.first_free_step  # So that a resume cannot overtake it.
        await self._accept(record, summarise_update(request), change)

    async def prepare(self, record: OperationRecord) -> None:
        """A failure here fails the operation, and leaves the run as if the operation had never been sent."""
        ledger, operation = self._ledger, record.operation
        try:
            await (self._prepare_swap(record) if record.HasField("swap") else self._prepare_update(record))
        except Exception as error:
            code = "SWAP_FAILED" if record.HasField("swap") else "UPDATE_FAILED"
            problem = problem_from(error, code, f"The {operation.kind} failed")
            problem.fix = f"The run continues without this {operation.kind}."
            async with self._training.editing_journal():
                with ledger.change():
                    ledger.unreserve(operation.id)
                    ledger.emit(Event(warning=problem))
                    ledger.settle(record, getattr(error, "problems", [problem]))

    async def _accept(self, record: OperationRecord, summary: str, change: Change) -> None:
        """Stores the operation. If it names a step, also reserves that step, so that the run waits there."""
        ledger, operation = self._ledger, record.operation
        async with self._training.editing_journal() as first_free:
            require_state(ledger.run, operation.kind)
            change.step = operation.step if operation.HasField("step") else first_free
            require_step_ahead(change.step, first_free)
            self._require_reachable(change)
            with ledger.change():
                when = f" at step {operation.step}" if operation.HasField("step") else ""
                ledger.emit(Event(notice=f"Accepted: {summary}{when}."))
                record.number = ledger.run.last_sequence
                ledger.run.changes.add(operation_id=operation.id, summary=summary)
                if operation.HasField("step"):
                    ledger.journal.changes.add(operation_id=operation.id, step=operation.step, reserved=True)
                ledger.put(record)

    def _rewind_for(self, change: Change, record: OperationRecord) -> bool:
        """A new learning rate must apply from before the run diverged, or the divergence would be replayed."""
        ledger, operation = self._ledger, record.operation
        changes_rate = any(key in RATES for key in change.keys)
        if ledger.run.state in ACTIVE or not changes_rate or not (divergence := noted_divergence(ledger.folder)):
            return False
        good_step = latest_step_before(divergence, ledger.record.recipe, ledger.folder)
        if operation.HasField("step") and not good_step <= operation.step < divergence.step:
            return False
        change.step, record.diverged_step = max(good_step, operation.step), divergence.step
        self._require_reachable(change)
        ledger.rewind(good_step)
        return True

    async def _prepare_swap(self, record: OperationRecord) -> None:
        async with self._data_lock:
            await self._jobs.pin_model()
            await self._jobs.scan_first_datasets()
            await self._dry_run(record.swap.datasets, Change())
            scanned = await self._jobs.scan(record.swap.datasets)
            change = Change(step=self._earliest(record.operation), revision=scanned.revision)
            await self._schedule(record, change, await self._encode_samples(change))

    async def _prepare_update(self, record: OperationRecord) -> None:
        request, ledger = record.update, self._ledger
        mixes = any(map(MIXING_KEY.fullmatch, request.update_mask.paths))
        async with self._update_lock, AsyncExitStack() as locks:
            change = await self._settings(request, self._earliest(record.operation))
            length = total_steps(self._recipe_with(change))
            lengthens = "steps" in change.keys and not 0 < length <= ledger.run.total_steps
            if PROMPT_KEYS & set(change.keys):
                validation = change.settings.validation
                await self._jobs.encode_prompts(texts_in(validation), validation.negative_prompt)
            if {*PROMPT_KEYS, "validation.resolution", "validation.frames"} & set(change.keys):
                await self._jobs.pin_model_if_lost()
                await self._dry_run([], change)
            if mixes or lengthens:
                await locks.enter_async_context(self._data_lock)
                await self._jobs.pin_model()
                await self._jobs.scan_first_datasets()
            while True:
                change.step = self._earliest(record.operation)
                basis = data_at(ledger.journal, change.step).revision if mixes else None
                if basis:
                    change.revision.CopyFrom(self._reweighted(basis, request))
                # A run with no worker encodes the missing samples when it next starts one.
                must_encode = (mixes or lengthens) and (ledger.run.state in ACTIVE or self._training.is_held)
                window = await self._encode_samples(change) if must_encode else None
                if await self._schedule(record, change, window, basis):
                    return

    async def _settings(self, request: UpdateRunRequest, step: int) -> Change:
        recipe, machine = self._ledger.recipe(), await self._host.machine()
        layout = await asyncio.to_thread(layout_for, recipe, self._access.allowed())
        change = check_update(spec_at(recipe, step), request.spec, request.update_mask.paths, machine, layout)
        change.step = step
        return change

    def _reweighted(self, basis: DatasetRevision, request: UpdateRunRequest) -> DatasetRevision:
        """Returns a revision with the same images and the request's mixing weights."""
        revision = deepcopy(basis)
        del revision.datasets[:]
        revision.datasets.extend(reweighted(basis.datasets, request.spec, request.update_mask.paths))
        if problems := list(epoch_problems(revision)):
            raise ProblemError(problems)
        revision.number = self._jobs.next_revision()
        set_epoch(revision)
        return revision

    async def _dry_run(self, datasets: Sequence[DatasetSpec], change: Change) -> None:
        """Checks memory again, since images larger than those the run was accepted with may not fit."""
        recipe, run = self._recipe_with(change), self._ledger.run
        recipe.spec.CopyFrom(spec_at(recipe, change.step))
        recipe.spec.datasets.extend(datasets)
        if recipe.spec.gradient_checkpointing.isdigit():  # The run recomputes more blocks if it must.
            recipe.spec.gradient_checkpointing = "always"
        if datasets:  # Likewise, a step offloads more blocks if it must. A validation does not.
            recipe.spec.model.ClearField("offloaded_blocks")
        elif offloaded := max((each.relief.offloaded_blocks for each in recipe.journal.changes), default=0):
            recipe.spec.model.offloaded_blocks = offloaded
        estimate = (await self._handshake.dry_run(recipe, await self._host.machine())).estimate
        run.estimate.activations_bytes = max(run.estimate.activations_bytes, estimate.activations_bytes)
        run.estimate.cached_image_bytes = max(run.estimate.cached_image_bytes, estimate.cached_image_bytes)
        run.estimate.validation_peak_bytes = max(run.estimate.validation_peak_bytes, estimate.validation_peak_bytes)

    async def _encode_samples(self, change: Change) -> Window | None:
        """Encodes every sample that `change` could need: as if it applied at its earliest step, with no later swap.

        If its data needs windows, this encodes only the first, and returns it.
        """
        recipe, windows, run_beside = self._recipe_with(change), self._training.windows, self._training.run_beside
        for later in recipe.journal.changes:
            if change.HasField("revision") and later.step > change.step:
                later.ClearField("revision")
        async with windows.room_for_all(recipe, change.step):
            if change.HasField("revision") and is_windowed(recipe.journal, change.revision):
                return await windows.first_window(recipe, change, run_beside)
            await run_beside(Job(recipe=recipe, encode=Encode(from_step=change.step)))
        return None

    async def _schedule(
        self, record: OperationRecord, change: Change, window: Window | None, basis: DatasetRevision | None = None
    ) -> bool:
        """Returns False if the run has meanwhile left `basis`, the revision that the change was computed from."""
        ledger, operation = self._ledger, record.operation
        async with self._training.editing_journal() as first_free:
            change.step = operation.step if operation.HasField("step") else first_free
            if basis and data_at(ledger.journal, change.step).revision != basis:
                return False
            self._require_reachable(change, is_reserved=operation.HasField("step"))
            change.operation_id, change.number, change.diverged_step = operation.id, record.number, record.diverged_step
            operation.state, operation.step = run_pb2.OPERATION_STATE_SCHEDULED, change.step
            with ledger.change():
                ledger.unreserve(operation.id)
                self._supersede_redone(change)
                if change.HasField("revision"):
                    change.revision.first_step = change.step
                    operation.revision.CopyFrom(change.revision)
                    self._fail_later_reweights(change)
                if window is not None:
                    ledger.journal.windows[change.revision.number].CopyFrom(window)
                ledger.journal.changes.append(change)
                ledger.put(record)
                if change.HasField("revision"):
                    ledger.emit(Event(revision_scheduled=change.revision))
        return True

    def _supersede_redone(self, change: Change) -> None:
        """After a rewind, settings that were applied during the steps to redo must not override `change`."""
        pending = {record.operation.id for record in self._ledger.pending()}
        for later in self._ledger.journal.changes:
            if later.step > change.step and later.operation_id not in pending:
                for keys in (later.keys, later.cleared_keys):
                    keys[:] = [key for key in keys if key not in change.keys]
                if change.HasField("revision"):
                    later.ClearField("revision")

    def _fail_later_reweights(self, change: Change) -> None:
        """A pending change of mixing weights has a copy of the data that `change` replaces, and would restore it."""
        ledger = self._ledger
        swaps = (each for each in timeline(ledger.journal) if each.HasField("revision"))
        later = (each for each in swaps if (each.step, each.number) > (change.step, change.number))
        reweights = takewhile(lambda each: each.revision.scan != each.revision.number, later)
        stale = {each.operation_id: each for each in reweights}
        for record in ledger.pending():
            if reweight := stale.get(record.operation.id):
                reason = f"The weights for step {reweight.step} are for datasets that change at step {change.step}."
                problem = Problem(code="SUPERSEDED", reason=reason, fix="Send that update again.")
                ledger.run.revisions.remove(
                    next(each for each in ledger.run.revisions if each.number == reweight.revision.number)
                )
                ledger.unreserve(record.operation.id)
                ledger.emit(Event(warning=problem))
                ledger.settle(record, [problem])

    def _earliest(self, operation: Operation) -> int:
        return operation.step if operation.HasField("step") else self._training.first_free_step

    def _recipe_with(self, change: Change) -> Recipe:
        recipe = self._ledger.recipe()
        recipe.journal.changes.append(change)
        recipe.journal.changes[-1].number = self._ledger.run.last_sequence + 1
        return recipe

    def _require_reachable(self, change: Change, *, is_reserved: bool = False) -> None:
        run = self._ledger.run
        # A run that is stopped at its last step can still be lengthened, or have its gates evaluated again.
        only_gates = change.keys and all(key.startswith("gates.") for key in change.keys)
        allowed_at_end = "steps" in change.keys or only_gates
        last = run.total_steps if allowed_at_end and (is_reserved or run.state not in ACTIVE) else run.total_steps - 1
        if run.total_steps and change.step > last:
            reason = f"The run ends at step {run.total_steps}, so a change at step {change.step} would do nothing."
            raise refusal("STEP_PASSED", reason, f"Add steps first: tunerd update {full_id(run)} --set steps=N")
        first = self._ledger.journal.changes[:1] if "steps" in change.keys else []
        if problems := [each for data in first for each in length_problems(change.settings, data.revision.samples)]:
            raise ProblemError(problems)
        length = length_of(change.settings, self._ledger.journal) if "steps" in change.keys else 0
        if 0 < length < change.step:
            reason = f"The run will have done {change.step} steps by then, so its length cannot be {length}."
            fix = f"Give at least {change.step} steps: --set steps={change.step}"
            raise refusal("STEP_PASSED", reason, fix, field="steps")
