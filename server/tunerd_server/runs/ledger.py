"""One run's stored state. Every change to it goes through here: stored first, then shown."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy

from tunerd_proto.artifacts import files_of
from tunerd_proto.internal import OperationRecord, Recipe, RunRecord
from tunerd_proto.names import full_id
from tunerd_proto.v1 import (
    OPERATION_STATE_FAILED,
    OPERATION_STATE_SUCCEEDED,
    RUN_STATE_PREPARING,
    RUN_STATE_QUEUED,
    Event,
    Problem,
    RunAction,
    RunState,
)
from tunerd_server.runs.actions import action_of, add_action
from tunerd_server.runs.event_text import event_text
from tunerd_server.runs.resources import Resources
from tunerd_server.runs.states import ENDED
from tunerd_trainer.core.journal import spec_at, timeline, total_steps
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.run.divergence import go_back
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.listing import show_saved
from tunerd_trainer.storage.interface import printable

log = logging.getLogger(__name__)

MEAN_LOSS_STEPS = 100


def run_not_found(run_id: str) -> ProblemError:
    return refusal("RUN_NOT_FOUND", f"There is no run named {run_id!r}.", "`tunerd list` shows the runs.")


class Ledger:
    def __init__(self, record: RunRecord, resources: Resources) -> None:
        self.record, self.run, self.journal = record, record.run, record.recipe.journal
        self.folder = RunFolder(resources.runs_dir / self.run.id)
        self.run.tenant = resources.tenant.name
        self._store, self._metrics, self._audit = resources.store, resources.host.metrics, resources.host.audit
        self._disk_use_changed, self._retention_changed = resources.host.disk_use_changed, resources.retention_changed
        self._changed, self._deleted = asyncio.Event(), False

    def recipe(self) -> Recipe:
        return deepcopy(self.record.recipe)

    async def stored(self) -> None:
        """Waits until every write is committed, which a full disk can delay."""
        while not self._store.flush():  # noqa: ASYNC110
            await asyncio.sleep(1)

    async def until(self, condition: Callable[[], object]) -> None:
        while not self._deleted and not condition():
            await self._changed.wait()
        if self._deleted:
            raise run_not_found(self.run.id)

    @contextmanager
    def change(self, *, durable: bool = True) -> Iterator[None]:
        """Stores the block's writes and the updated record in one transaction."""
        if self._deleted:
            raise run_not_found(self.run.id)
        with self._store.transaction(durable=durable):
            yield
            if not self._deleted:
                self._store.put_run(self.record)
        self._changed.set()
        self._changed = asyncio.Event()

    def emit(self, event: Event) -> None:
        frequent = event.WhichOneof("kind") in ("step_done", "progress")
        with self.change(durable=not frequent):
            self._apply(event)
            self.run.last_sequence += 1
            event.sequence, event.attempt, event.step = self.run.last_sequence, self.run.attempt, self.run.step
            event.time.GetCurrentTime()
            event.message = printable(event_text(event, self.run))
            if event.HasField("warning"):
                self.run.last_warning.CopyFrom(event)
            self._store.add_event(self.run.id, event)
        self._metrics.observe(self.run, event)
        if event.WhichOneof("kind") in ("state", "revision_scheduled", "export"):
            self._disk_use_changed.set()
        if event.state in ENDED:
            self._retention_changed.set()
        if (kind := event.WhichOneof("kind")) in ("state", "warning", "waiting_for", "outcome"):
            level = logging.WARNING if kind in ("warning", "waiting_for") else logging.INFO
            name = full_id(self.run)
            log.log(level, "%s: %s", name, event.message, extra={"run": name, "step": event.step})
        with suppress(OSError), self.folder.log.open("a") as file:  # Best effort: the database has the events.
            file.write(f"{event.time.ToDatetime():%Y-%m-%dT%H:%M:%SZ} {event.message}\n")

    def enter(self, state: RunState.ValueType, problems: Iterable[Problem] = ()) -> None:
        """Changes the run's state. Checkpoints and the saved step are read from disk, since no worker may be alive."""
        show_saved(self.run, self.folder)
        saved = self.run.checkpoints[-1].step if self.run.checkpoints else 0
        if state not in ENDED and saved < self.run.step:
            notice = f"Back from step {self.run.step} to {saved}, the last checkpoint. The steps since are redone."
            self.emit(Event(notice=notice))
        del self.run.problems[:]
        self.run.problems.extend(problems)
        self.emit(Event(state=state, step=self.run.step if state in ENDED else saved))

    def free_devices(self) -> None:
        with self.change():
            self.run.device = ""
        self._metrics.show_devices(self.run)

    def note(self, action: RunAction) -> None:
        """Records who did something to the run, and why."""
        with self.change():
            add_action(self.run, action)
        self._audit.change(
            action.principal, action.kind, run=full_id(self.run), detail=action.detail, reason=action.reason
        )

    def show_recipe(self) -> None:
        self.run.spec.CopyFrom(spec_at(self.record.recipe, self.record.furthest_step))
        self.run.total_steps = total_steps(self.record.recipe)

    def rewind(self, saved: int) -> None:
        """Goes back to a checkpoint from before the run diverged, so that changes can apply from that step."""
        record = self.record
        go_back(self.folder, saved)
        with self.change():
            show_saved(self.run, self.folder)
            record.outdated_exports[:] = self.folder.export_folders()  # Some may come from the steps to redo.
            self.run.step = record.furthest_step = saved
            self.run.ClearField("outcome")
            self.run.ClearField("mean_loss")
            self.emit(Event(notice=f"Back to step {saved}, from before the run diverged."))

    def pending(self) -> list[OperationRecord]:
        return self._store.pending_operations(self.run.id)

    def put(self, record: OperationRecord) -> None:
        operation = record.operation
        with self.change():
            if not self._store.operation(operation.id):
                self.note(action_of(record, self.run))
            self._store.put_operation(record)
            for change in self.run.changes:
                if change.operation_id == operation.id:
                    change.state = operation.state
                    if operation.HasField("step"):
                        change.step = operation.step
            self.show_recipe()
        if self.run.state in ENDED:  # Retention spares a run while a request is under way, or while it is pinned.
            self._retention_changed.set()

    def settle(self, record: OperationRecord, problems: Iterable[Problem] = ()) -> None:
        operation = record.operation
        operation.problems.extend(problems)
        operation.state = OPERATION_STATE_FAILED if operation.problems else OPERATION_STATE_SUCCEEDED
        self.put(record)

    def settle_applied(self, step: int) -> None:
        reached = {change.operation_id for change in timeline(self.journal) if change.step <= step}
        for record in self.pending():
            if record.operation.id in reached:
                self.settle(record)

    def unreserve(self, operation_id: str) -> None:
        """Removes the operation's entries from the journal. Call it within `change`."""
        for change in [change for change in self.journal.changes if change.operation_id == operation_id]:
            self.journal.changes.remove(change)

    def delete(self) -> None:
        with self.change():
            self._store.delete_run(self.run.id)
            self._deleted = True
        self._metrics.forget(full_id(self.run))
        self._disk_use_changed.set()

    def _apply(self, event: Event) -> None:
        run = self.run
        match event.WhichOneof("kind"):
            case "state":
                self._start_timing(event.state)
                run.state, run.step = event.state, event.step
                run.ClearField("progress")
                run.ClearField("end_time")
                run.ClearField("waiting_for")
                if run.state in ENDED:
                    run.end_time.GetCurrentTime()
                    self.record.lease_seconds = 0
                else:
                    run.ClearField("outcome")
            case "outcome":
                run.outcome.CopyFrom(event.outcome)
            case "progress":
                run.progress.CopyFrom(event.progress)
                if event.progress.done == event.progress.total:
                    run.ClearField("progress")
            case "step_done":
                run.step = event.step
                run.last_step.CopyFrom(event.step_done)
                if not event.step_done.skipped:
                    steps = event.step - self.record.recipe.first_step if run.HasField("mean_loss") else 1
                    run.mean_loss += (event.step_done.loss - run.mean_loss) / min(steps, MEAN_LOSS_STEPS)
                if event.step <= self.record.furthest_step and event.step in run.kept_steps:
                    self._outdate_exports(event.step)
                run.skipped_steps += event.step_done.skipped and event.step > self.record.furthest_step
            case "revision_scheduled":
                run.revisions.append(event.revision_scheduled)
                self.show_recipe()
            case "revision_applied":
                run.dataset_revision = event.revision_applied
                self.settle_applied(event.step)
            case "update_applied":
                self.settle_applied(event.step)
            case "memory_relief":
                self.journal.changes.add(step=event.step, relief=event.memory_relief)
            case "waiting_for":
                run.ClearField("waiting_for")
                if event.waiting_for.code:
                    run.waiting_for.CopyFrom(event.waiting_for)
            case "checkpoint":
                show_saved(self.run, self.folder)
            case "validation":
                validation = event.validation
                show_saved(run, self.folder)
                if not validation.on_request or validation.step >= run.last_validation.step:
                    run.last_validation.CopyFrom(validation)
                self._store.put_artifacts(run.id, files_of(validation))
            case "export":
                self._store.put_artifacts(run.id, event.export.artifacts)
            case "warning":
                run.ClearField("progress")  # The phase that failed will not finish.
        self.record.furthest_step = max(self.record.furthest_step, run.step)

    def _start_timing(self, state: RunState.ValueType) -> None:
        run = self.run
        if (run.state, state) == (RUN_STATE_QUEUED, RUN_STATE_PREPARING):
            self._metrics.fleet.observe_wait(run.tenant, time.time() - run.state_time.ToNanoseconds() / 1e9)
        if state != run.state or not run.HasField("state_time"):
            run.state_time.GetCurrentTime()

    def _outdate_exports(self, step: int) -> None:
        """The step has been redone after a crash, which on CUDA can give other weights."""
        own = self.folder.export(step).relative_to(self.folder.root).as_posix()
        self.record.outdated_exports.extend(
            each for each in self.folder.export_folders() if f"{each}-".startswith(f"{own}-")
        )
