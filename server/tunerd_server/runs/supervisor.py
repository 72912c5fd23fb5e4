"""Accepts requests for one run, and carries each out as a task that a restarted daemon starts again."""

import asyncio
import logging
from collections.abc import Collection, Coroutine, Sequence
from contextlib import suppress

from tunerd_proto.internal import Command, Generate, Job, OperationRecord, RunRecord
from tunerd_proto.names import DAEMON, is_admin
from tunerd_proto.scores import holds_out
from tunerd_proto.v1 import (
    DataChanges,
    DatasetSpec,
    Event,
    ExportRunRequest,
    Problem,
    QueuePlace,
    RunAction,
    Validation,
    run_pb2,
)
from tunerd_server.jobs.claims import Claim
from tunerd_server.runs.changes import Changes
from tunerd_server.runs.checkpoints import kept_step, last_step_before_divergence, newest_checkpoint, reading_step
from tunerd_server.runs.eviction import evict
from tunerd_server.runs.exports import Exports
from tunerd_server.runs.jobs import Jobs
from tunerd_server.runs.lease import Lease
from tunerd_server.runs.ledger import Ledger
from tunerd_server.runs.pausing import pause_at_step, reserve_pause
from tunerd_server.runs.queue_place import queue_place
from tunerd_server.runs.resources import Resources
from tunerd_server.runs.states import ACTIVE, ENDED, require_state
from tunerd_server.runs.training import Training
from tunerd_server.tenants.limits import require_priority_allowed, require_queue_room, time_limit_problem
from tunerd_trainer.core.choices import ADAPTERS
from tunerd_trainer.core.files import write_file
from tunerd_trainer.core.journal import prompts_in, specs_of
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.problems import ProblemError, problem_from, refusal
from tunerd_trainer.spec.exports import export_options, option_problems
from tunerd_trainer.spec.values import prompt_problems
from tunerd_trainer.spec.warnings import unused_text_warnings

log = logging.getLogger(__name__)

MAX_OPERATIONS = 100


class Supervisor:
    def __init__(self, record: RunRecord, resources: Resources) -> None:
        self.ledger = Ledger(record, resources)
        self.run = self.ledger.run
        self._jobs = Jobs(self.ledger, resources)
        self.exports = Exports(self.ledger, self._jobs, resources.store)
        self._lease = Lease(self.ledger, lambda: self._in_background(self._cancel_for_lease()))
        self._training = Training(self.ledger, self._jobs, self.exports, resources, self._on_finished, self._on_evicted)
        self._changes = Changes(self.ledger, self._jobs, self._training, resources)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._background: set[asyncio.Task[None]] = set()  # Tasks that belong to no operation.
        self._stopped, self._resources = False, resources

    def start(self, *, paused: bool = False) -> None:
        """Restarts the training and the operations that the stored state says are in progress."""
        with self.ledger.change():
            if self.run.device:  # A clean shutdown clears this field.
                reason = f"The daemon ended without warning, after step {self.run.step}, and has been started again."
                fix = "If nobody killed the daemon, check whether its machine or container ran out of memory."
                self.ledger.emit(Event(warning=Problem(code="DAEMON_DIED", reason=reason, fix=fix)))
            self.run.device = ""
        self.ledger.folder.remove_partials()
        self._lease.renew(self.ledger.record.lease_seconds)
        if self.run.state in ACTIVE and paused:
            self.ledger.enter(run_pb2.RUN_STATE_PAUSED)
        elif self.run.state in ACTIVE:
            self._training.start()
        for record in self.ledger.pending():
            if record.operation.state == run_pb2.OPERATION_STATE_ACCEPTED:
                self._spawn(record)

    async def stop(self, deadline_seconds: float) -> None:
        """For the daemon's shutdown: saves if there is time, and leaves the stored state for the next start."""
        self._stopped = True
        self._lease.stop()
        for task in self._background:
            task.cancel()
        tasks = [*self._cancel_tasks(self._tasks), *self._background]
        if self.run.state in ACTIVE:
            self.ledger.emit(Event(notice="The daemon was told to stop. The run goes on when it starts again."))
        await self._training.shut_down(deadline_seconds)
        await asyncio.gather(*tasks, return_exceptions=True)

    async def pause(self, record: OperationRecord) -> None:
        require_state(self.run, "pause")
        if record.pause.HasField("at_step"):
            self._require_room()
            await reserve_pause(record, self.ledger, self._training)
            self._spawn(record)
        else:
            self._accept(record)

    async def resume(self, record: OperationRecord) -> None:
        require_state(self.run, "resume")
        if problem := time_limit_problem(self._resources.tenant, self.run):
            raise ProblemError([problem])
        if self.run.state in ENDED:
            require_queue_room(self._resources.tenant, self._resources.store.count_unended())
        await self._training.resume(record)
        if self.run.revisions:
            self._in_background(self._warn_of_changed_data())

    async def cancel(self, record: OperationRecord) -> None:
        await self._cancel(save=not record.cancel.no_save, record=record)

    async def prioritize(self, record: OperationRecord) -> None:
        request, run, by_admin = record.priority, self.run, is_admin(record.operation.principal)
        require_state(run, "prioritize")
        if not by_admin and request.priority > run.priority:
            require_priority_allowed(self._resources.tenant, request.priority)
        with self.ledger.change():
            run.priority = request.priority
            if request.HasField("preempt"):
                run.preempt = run.preempt_by_admin = request.preempt
            run.preempt_by_admin &= by_admin
            self.ledger.settle(record)
        self._resources.host.devices.reschedule()

    async def pin(self, record: OperationRecord) -> None:
        write_file(self.ledger.folder.pin, b"")
        self.run.pinned = True
        self.ledger.settle(record)

    async def unpin(self, record: OperationRecord) -> None:
        self.ledger.folder.pin.unlink(missing_ok=True)
        self.run.pinned = False
        self.ledger.settle(record)

    def queue_place(self, *, for_admin: bool) -> QueuePlace | None:
        if (claim := self._training.queued_claim) and claim.users and claim.ticket == self.ledger.record.ticket:
            return queue_place(claim, self._resources.host.devices, for_admin=for_admin)
        is_pinning = self.run.spec.model.path in self._resources.pinning
        return QueuePlace(reason="Its model is being downloaded or hashed. It keeps its place.") if is_pinning else None

    def renew_lease(self, seconds: float) -> None:
        self._lease.renew(seconds)

    async def compare_datasets(self, datasets: Sequence[DatasetSpec]) -> DataChanges:
        if datasets:
            await self._resources.handshake.check_swap(datasets, self.ledger.recipe())
        return await self._jobs.compare(datasets)

    async def swap(self, record: OperationRecord) -> None:
        self._require_room()
        await self._resources.disk.require_room(0, "a swap")
        await self._changes.accept_swap(record)
        self._spawn(record)

    async def update(self, record: OperationRecord) -> None:
        self._require_room()
        await self._changes.accept_update(record)
        self._spawn(record)

    async def validate(self, record: OperationRecord) -> None:
        await self._resources.disk.require_room(0, "a validation")
        prompts = record.validate.prompts
        if not prompts:
            prompts.extend(prompts_in(self.run.spec.validation))
        if not prompts and not holds_out(self.run.spec):
            raise refusal("REQUIRED", "The spec has no validation prompts.", "Give one with --prompt.", field="prompts")
        if problems := list(prompt_problems(prompts, "prompts")):
            raise ProblemError(problems)
        if record.validate.HasField("step") and record.validate.base:
            raise refusal("OUT_OF_RANGE", "The request asks for both a step and the base model.", "Give one of them.")
        if record.validate.HasField("step") and not record.validate.step:
            record.validate.ClearField("step")
            record.validate.base = True
        if record.validate.HasField("step"):
            kept_step(self.run, record.validate.step)
        self._accept(record)
        for warning in unused_text_warnings(FAMILIES[self.run.family], {"prompts": any(prompts)}):
            self.ledger.emit(Event(warning=warning))

    async def checkpoint(self, record: OperationRecord) -> None:
        if self.run.state == run_pb2.RUN_STATE_RUNNING:
            self._accept(record)
        else:  # A run that is not training has nothing more to save.
            record.operation.checkpoint.CopyFrom(newest_checkpoint(self.run))
            self.ledger.settle(record)

    async def export(self, record: OperationRecord) -> None:
        request, spec = record.export, self.run.spec
        if problems := list(option_problems(export_options(spec, request.export), spec, FAMILIES[self.run.family])):
            raise ProblemError(problems)
        if request.export.path:
            self._resources.access.allowed().require(request.export.path, "export.path")
        if not request.HasField("step") and (
            result := self.run.outcome.step or last_step_before_divergence(self.ledger)
        ):
            request.step = result
        kept_step(self.run, _step_of(request))
        self._accept(record)

    async def _cancel(self, *, save: bool, record: OperationRecord | None = None) -> None:
        require_state(self.run, "cancel")
        if save:
            await self._training.save_before_kill()
        if self.run.state == run_pb2.RUN_STATE_CANCELLED:  # By another request, meanwhile.
            if record:
                self.ledger.settle(record)
            return
        require_state(self.run, "cancel")  # The run may have ended meanwhile.
        self._training.kill()
        with self.ledger.change():
            tasks = self._abandon("The run was cancelled.")
            if (saved := self.ledger.folder.saved_step()) < self.run.step:
                self.ledger.emit(Event(notice=f"The steps after step {saved} were not saved."))
            self.run.device, self.run.step = "", max(saved, self.run.step)
            self.ledger.enter(run_pb2.RUN_STATE_CANCELLED)
            if record:
                self.ledger.settle(record)
        await asyncio.gather(self._training.wait(), *tasks, return_exceptions=True)
        if not self._tasks:
            await asyncio.to_thread(self.ledger.folder.remove_partials)

    async def _cancel_for_lease(self) -> None:
        reason = f"The run's client has not renewed its lease for {self.ledger.record.lease_seconds:g} s."
        self.ledger.emit(Event(warning=Problem(code="LEASE_EXPIRED", reason=reason, fix="The run is cancelled.")))
        with suppress(ProblemError):  # The run has ended meanwhile.
            await self._cancel(save=True)
            self.ledger.note(RunAction(principal=DAEMON, kind="cancel", reason=reason))

    def _on_evicted(self, claim: Claim, why: str) -> None:
        if not self._stopped:
            self._in_background(evict(claim, why, self.ledger, self._training, self._resources.host))

    async def _warn_of_changed_data(self) -> None:
        try:
            difference = (await self._jobs.compare()).summary
        except ProblemError as error:
            difference = error.problems[0].reason.rstrip(".")
        if difference and self.run.state not in ENDED:
            reason = f"The run keeps its data as it was scanned, but the files differ now: {difference}."
            fix = "To train on the current files, use `tunerd swap`, or `tunerd train` without --keep-data."
            self.ledger.emit(Event(warning=Problem(code="DATA_CHANGED", reason=reason, fix=fix)))

    def _in_background(self, work: Coroutine[None, None, None]) -> None:
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.remove)

    def _require_room(self) -> None:
        if len(self._tasks) >= MAX_OPERATIONS:
            reason = f"Run {self.run.id} has {len(self._tasks)} requests under way, which is the limit."
            raise refusal("QUEUE_FULL", reason, "Wait for some of them to finish.")

    def _accept(self, record: OperationRecord) -> None:
        self._require_room()
        self.ledger.put(record)
        self._spawn(record)

    def _spawn(self, record: OperationRecord) -> None:
        if self._stopped:  # The operation is stored, and the next start carries it out.
            return
        self._tasks[record.operation.id] = task = asyncio.create_task(self._carry_out(record))
        task.add_done_callback(lambda _: self._tasks.pop(record.operation.id))

    async def _carry_out(self, record: OperationRecord) -> None:
        operation = record.operation
        try:
            match operation.kind:
                case "swap" | "update":
                    return await self._changes.prepare(record)  # Succeeds when training reaches its step.
                case "pause" if record.pause.HasField("at_step"):
                    await pause_at_step(record, self.ledger, self._training)
                case "pause":
                    await self._training.pause(record.pause.hold)
                case "validate":
                    await self._validate(record)
                case "checkpoint":
                    answer = await self._training.ask(Command(checkpoint=True))
                    saved = answer.event.checkpoint if answer else newest_checkpoint(self.run)
                    operation.checkpoint.CopyFrom(saved)
                case "export":
                    operation.export.CopyFrom(await self.exports.export(_step_of(record.export), record.export.export))
        except ProblemError as error:
            self.ledger.settle(record, error.problems)
        except Exception as error:
            log.exception("Operation %s failed in the daemon", operation.id)
            self.ledger.settle(record, [problem_from(error, "INTERNAL", "The daemon failed")])
        else:
            self.ledger.settle(record)

    async def _validate(self, record: OperationRecord) -> None:
        request = Generate(label=record.operation.id, prompts=record.validate.prompts, base=record.validate.base)
        negatives = {spec.validation.negative_prompt for spec in specs_of(self.ledger.record.recipe)}
        await self._jobs.encode_prompts([*request.prompts, *self.run.spec.validation.drift_prompts, *negatives])
        # With its adapter switched off, the model that is loaded is the base, unless the run started from a LoRA.
        has_base = self.run.spec.method in ADAPTERS and not self.run.spec.lora.init
        if record.validate.HasField("step"):
            with reading_step(self.ledger, record.validate.step) as request.step:
                validation = await self._validate_in_job(request)
        elif (has_base or not request.base) and (answer := await self._training.ask(Command(generate=request))):
            validation = answer.event.validation
        else:
            validation = await self._validate_in_job(request)
        record.operation.validation.CopyFrom(validation)

    async def _validate_in_job(self, request: Generate) -> Validation:
        validation = (await self._training.run_beside(Job(generate=request))).validation
        self.ledger.emit(Event(validation=validation))
        return validation

    def _on_finished(self) -> None:
        self.ledger.settle_applied(self.run.step)
        self._abandon("The run reached its last step before the change took effect.", kinds=("swap", "update"))

    def _abandon(self, reason: str, kinds: Collection[str] | None = None) -> list[asyncio.Task[None]]:
        records = [record for record in self.ledger.pending() if kinds is None or record.operation.kind in kinds]
        for record in records:
            self.ledger.settle(record, [Problem(code="RUN_ENDED", reason=reason)])
        return self._cancel_tasks([record.operation.id for record in records])

    def _cancel_tasks(self, operation_ids: Collection[str]) -> list[asyncio.Task[None]]:
        tasks = [task for operation_id, task in self._tasks.items() if operation_id in operation_ids]
        for task in tasks:
            task.cancel()
        return tasks


def _step_of(request: ExportRunRequest) -> int | None:
    return request.step if request.HasField("step") else None
