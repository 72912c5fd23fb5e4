"""Accepts requests for one run, and carries each out as a task that a restarted daemon starts again."""

import asyncio
import logging
from collections.abc import Collection

from tunerd_proto.internal.job_pb2 import Command, Draw, Job
from tunerd_proto.internal.stored_pb2 import OperationRecord, RunRecord
from tunerd_proto.v1.run_pb2 import (
    OPERATION_STATE_ACCEPTED,
    RUN_STATE_CANCELLED,
    RUN_STATE_RUNNING,
    Checkpoint,
    Event,
    Problem,
)
from tunerd_server.resources import Resources
from tunerd_server.runs.changes import Changes
from tunerd_server.runs.jobs import Jobs
from tunerd_server.runs.ledger import Ledger
from tunerd_server.runs.states import ACTIVE, require_state
from tunerd_server.runs.training import Training
from tunerd_trainer.exports.options import option_problems, resolved
from tunerd_trainer.families.catalog import FAMILIES
from tunerd_trainer.handshake.doubts import unused_text
from tunerd_trainer.handshake.values import prompt_problems
from tunerd_trainer.problems import ProblemError, problem_from, refusal
from tunerd_trainer.run.journal import specs_of
from tunerd_trainer.validation.prompts import prompts_in

log = logging.getLogger(__name__)

MOST_OPERATIONS = 100


class Supervisor:
    def __init__(self, record: RunRecord, resources: Resources) -> None:
        self.ledger = Ledger(record, resources)
        self.run = self.ledger.run
        self._jobs = Jobs(self.ledger, resources)
        self._training = Training(self.ledger, self._jobs, resources, self._on_finished)
        self._changes = Changes(self.ledger, self._jobs, self._training, resources)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._stopped, self._allowed = False, resources.allowed

    def start(self) -> None:
        """Takes up whatever the stored state says is under way."""
        with self.ledger.change():
            if self.run.device:  # A daemon that stops in good order gives it back.
                reason = f"The daemon ended without warning, after step {self.run.step}, and has been started again."
                fix = "If nobody killed it, see whether its machine or container ran out of memory."
                self.ledger.emit(Event(warning=Problem(code="DAEMON_DIED", reason=reason, fix=fix)))
            self.run.device = ""
        self.ledger.folder.remove_partials()
        if self.run.state in ACTIVE:
            self._training.start()
        for record in self.ledger.pending():
            if record.operation.state == OPERATION_STATE_ACCEPTED:
                self._spawn(record)

    async def stop(self, deadline_seconds: float) -> None:
        """For the daemon's shutdown: saves if there is time, and leaves the stored state for the next start."""
        self._stopped = True
        tasks = self._cancel_tasks(self._tasks)
        if self.run.state in ACTIVE:
            self.ledger.emit(Event(notice="The daemon was told to stop. The run goes on when it starts again."))
        await self._training.shut_down(deadline_seconds)
        await asyncio.gather(*tasks, return_exceptions=True)

    async def pause(self, record: OperationRecord) -> None:
        require_state(self.run, "pause")
        self._accept(record)

    async def resume(self, record: OperationRecord) -> None:
        require_state(self.run, "resume")
        await self._training.resume(record)

    async def cancel(self, record: OperationRecord) -> None:
        require_state(self.run, "cancel")
        self._training.kill()
        with self.ledger.change():
            tasks = self._abandon("The run was cancelled.")
            self.run.device = ""
            self.ledger.enter(RUN_STATE_CANCELLED)
            self.ledger.settle(record)
        await asyncio.gather(self._training.wait(), *tasks, return_exceptions=True)
        if not self._tasks:
            await asyncio.to_thread(self.ledger.folder.remove_partials)

    async def swap(self, record: OperationRecord) -> None:
        self._require_room()
        await self._changes.accept_swap(record)
        self._spawn(record)

    async def update(self, record: OperationRecord) -> None:
        self._require_room()
        await self._changes.accept_update(record)
        self._spawn(record)

    async def validate(self, record: OperationRecord) -> None:
        prompts = record.validate.prompts
        if not prompts:
            prompts.extend(prompts_in(self.run.spec.validation))
        if not prompts and not self.run.spec.validation.datasets and not self.run.spec.validation.split:
            raise refusal("REQUIRED", "The spec has no validation prompts.", "Give one with --prompt.", field="prompts")
        if problems := list(prompt_problems(prompts, "prompts")):
            raise ProblemError(problems)
        self._accept(record)
        for warning in unused_text(FAMILIES[self.run.family], {"prompts": any(prompts)}):
            self.ledger.emit(Event(warning=warning))

    async def checkpoint(self, record: OperationRecord) -> None:
        if self.run.state == RUN_STATE_RUNNING:
            self._accept(record)
        else:  # All that the run has is on disk already.
            record.operation.checkpoint.CopyFrom(self.kept_checkpoint(None))
            self.ledger.settle(record)

    async def export(self, record: OperationRecord) -> None:
        request = record.export
        spec = self.run.spec
        if problems := list(option_problems(resolved(spec, request.export), spec.method, FAMILIES[self.run.family])):
            raise ProblemError(problems)
        if request.export.path:
            self._allowed.require(request.export.path, "export.path")
        default = self.run.outcome.step if self.run.HasField("outcome") else None
        request.step = self.kept_checkpoint(request.step if request.HasField("step") else default).step
        self._accept(record)

    def kept_checkpoint(self, step: int | None) -> Checkpoint:
        kept = [checkpoint for checkpoint in self.run.checkpoints if step in (None, checkpoint.step)]
        if kept:
            return kept[-1]
        if not self.run.checkpoints:
            fix = f"Take one with: tunerd checkpoint {self.run.id}" if self.run.state == RUN_STATE_RUNNING else ""
            raise refusal("NO_CHECKPOINT", f"Run {self.run.id} has no checkpoint, since it has saved no step.", fix)
        steps = ", ".join(str(checkpoint.step) for checkpoint in self.run.checkpoints)
        raise refusal("NO_CHECKPOINT", f"Run {self.run.id} has no checkpoint of step {step}.", f"It keeps: {steps}.")

    def _require_room(self) -> None:
        if len(self._tasks) >= MOST_OPERATIONS:
            reason = f"Run {self.run.id} has {len(self._tasks)} requests under way."
            raise refusal("QUEUE_FULL", reason, "Wait for some of them.")

    def _accept(self, record: OperationRecord) -> None:
        self._require_room()
        self.ledger.put(record)
        self._spawn(record)

    def _spawn(self, record: OperationRecord) -> None:
        if self._stopped:  # It is stored, and the next start takes it up.
            return
        self._tasks[record.operation.id] = task = asyncio.create_task(self._carry_out(record))
        task.add_done_callback(lambda _: self._tasks.pop(record.operation.id))

    async def _carry_out(self, record: OperationRecord) -> None:
        operation = record.operation
        try:
            match operation.kind:
                case "swap" | "update":
                    return await self._changes.prepare(record)  # It succeeds when training reaches it.
                case "pause":
                    await self._training.pause(record.pause.hold)
                case "validate":
                    await self._draw(record)
                case "checkpoint":
                    answer = await self._training.ask(Command(checkpoint=True))
                    operation.checkpoint.CopyFrom(answer.event.checkpoint if answer else self.kept_checkpoint(None))
                case "export":
                    operation.export.CopyFrom(await self._jobs.export(record.export.step, record.export.export))
        except ProblemError as error:
            self.ledger.settle(record, error.problems)
        except Exception as error:
            log.exception("Operation %s failed in the daemon", operation.id)
            self.ledger.settle(record, [problem_from(error, "INTERNAL", "The daemon failed")])
        else:
            self.ledger.settle(record)

    async def _draw(self, record: OperationRecord) -> None:
        draw = Draw(label=record.operation.id, prompts=record.validate.prompts, base=record.validate.base)
        negatives = {spec.validation.negative_prompt for spec in specs_of(self.ledger.record.recipe)}
        await self._jobs.encode_prompts([*draw.prompts, *negatives])
        if not draw.base and (answer := await self._training.ask(Command(draw=draw))):
            validation = answer.event.validation
        else:
            validation = (await self._training.run_beside(Job(draw=draw))).validation
            self.ledger.emit(Event(validation=validation))
        record.operation.validation.CopyFrom(validation)

    def _on_finished(self) -> None:
        self.ledger.settle_applied(self.run.step)
        self._abandon("The run reached its last step first.", kinds=("swap", "update"))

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
