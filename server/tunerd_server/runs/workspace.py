"""All the runs of one tenant."""

import asyncio
import os
import secrets
import shutil
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tunerd_proto.adapters import with_stored_targets
from tunerd_proto.internal import OperationRecord, Recipe, RunRecord
from tunerd_proto.names import ID, full_id, is_admin, qualified
from tunerd_proto.units import format_memory
from tunerd_proto.v1 import CheckSpecResponse, CreateRunRequest, Event, Operation, Run, RunSpec, run_pb2
from tunerd_server.runs.baselines import remember_baseline
from tunerd_server.runs.checkpoints import reading_step, require_before_divergence
from tunerd_server.runs.forks import copy_files, holds_out_alike, inherit, with_parents_commit
from tunerd_server.runs.history import Histories
from tunerd_server.runs.labels import require_valid_labels, write_labels
from tunerd_server.runs.lease import require_lease_length
from tunerd_server.runs.ledger import run_not_found
from tunerd_server.runs.rebuilding import rebuild_run
from tunerd_server.runs.resources import Resources
from tunerd_server.runs.states import require_state
from tunerd_server.runs.supervisor import Supervisor
from tunerd_server.store.database import daemon_disk_full
from tunerd_server.tenants.limits import require_queue_room, time_limit_warnings
from tunerd_trainer.core.files import discard, remove_partials, write_folder
from tunerd_trainer.handshake.memory_sizes import peak_of
from tunerd_trainer.problems import refusal
from tunerd_trainer.run.folder import RunFolder

Action = Callable[[OperationRecord], Awaitable[None]]


class Workspace:
    """It has a database, a folder of runs and a cache of its own, so no id or checksum means anything to another."""

    def __init__(self, resources: Resources, require_daemon_room: Callable[[], None]) -> None:
        self._require_daemon_room = require_daemon_room
        self.resources, self.tenant = resources, resources.tenant
        self.store, self.handshake = resources.store, resources.handshake
        self.histories = Histories(resources.store)
        self._supervisors: dict[str, Supervisor] = {}
        self._in_flight: dict[str, asyncio.Future[None]] = {}
        self._changing: set[str] = set()  # The ids of runs that are being made or removed.

    def start(self, *, pause_runs: bool) -> None:
        remove_partials(self.resources.runs_dir)
        for folder in sorted(self.resources.runs_dir.glob("*/")):
            if ID.fullmatch(folder.name) and not self.store.is_taken(folder.name) and not _is_unused(folder):
                rebuild_run(folder.name, self.resources)
        for run_id in self.store.runs_with_work():
            supervisor = self.supervisor(run_id)
            self.resources.host.metrics.show(supervisor.run)
            supervisor.start(paused=pause_runs)

    async def stop(self, deadline_seconds: float) -> None:
        await asyncio.gather(*(supervisor.stop(deadline_seconds) for supervisor in self._supervisors.values()))

    def count_unended(self) -> int:
        return self.store.count_unended() + len(self._changing)

    def supervisor(self, run_id: str) -> Supervisor:
        if run_id not in self._supervisors:
            if run_id in self._changing or not (record := self.store.run(run_id)):
                raise run_not_found(run_id)
            self._supervisors[run_id] = Supervisor(record, self.resources)
        return self._supervisors[run_id]

    def operation(self, operation_id: str) -> Operation:
        if record := self.store.operation(operation_id):
            return record.operation
        raise refusal("OPERATION_NOT_FOUND", f"There is no operation {operation_id!r}.")

    async def once(
        self, kind: str, run_id: str, request_id: str, action: Action, record: OperationRecord | None = None
    ) -> Operation:
        """Runs `action`, which stores the operation or raises, unless this request has been seen before."""
        operation_id = _checked_id(request_id, "request_id") or secrets.token_hex(8)
        if operation_id not in self._in_flight and not self.store.operation(operation_id):
            if kind not in ("cancel", "delete") and not self.store.flush():
                raise daemon_disk_full()
            record = record or OperationRecord()
            accepted = Operation(id=operation_id, run_id=run_id, kind=kind, state=run_pb2.OPERATION_STATE_ACCEPTED)
            record.operation.MergeFrom(accepted)
            record.operation.create_time.GetCurrentTime()
            self._in_flight[operation_id] = task = asyncio.ensure_future(action(record))
            task.add_done_callback(lambda _: self._in_flight.pop(operation_id))
        if operation_id in self._in_flight:
            await asyncio.shield(self._in_flight[operation_id])  # A caller that hangs up must not leave it half done.
        if kind != "cancel" and not self.store.flush():
            raise refusal("DISK_FULL", "The daemon's disk is full. The request will be stored when space is freed.")
        operation = self.operation(operation_id)
        if operation.kind != kind or run_id not in ("", operation.run_id):
            reason = f"{operation_id!r} was already used to {operation.kind} run {operation.run_id}."
            raise refusal("REQUEST_ID_REUSED", reason, "Give each request an id of its own.", field="request_id")
        return operation

    async def check(
        self, spec: RunSpec, assume_device: str = "", *, fork_step: int | None = None, keep_data: bool = False
    ) -> CheckSpecResponse:
        """The handshake, and then the tenant's limits that depend on its estimate."""
        checked = await self.handshake.check(spec, assume_device, is_fork=fork_step is not None, keep_data=keep_data)
        estimate = checked.estimate
        if not assume_device:
            await self.resources.disk.require_room(estimate.disk_bytes + estimate.download_bytes, "the run")
        seconds = estimate.run_seconds - (fork_step or 0) * estimate.step_seconds
        checked.warnings.extend(time_limit_warnings(self.tenant, seconds))
        return checked

    async def create(self, request: CreateRunRequest, record: OperationRecord) -> None:
        run_id = record.operation.run_id = _checked_id(request.run_id, "run_id") or f"run-{secrets.token_hex(4)}"
        self._require_room_for(run_id)
        require_lease_length(request.lease_seconds, "lease_seconds")
        require_valid_labels(request.labels)
        checked, stored = await (self._fork if request.HasField("origin") else self._new_run)(request, run_id)
        stored.run.preempt_by_admin = request.preempt and is_admin(record.operation.principal)
        supervisor = Supervisor(stored, self.resources)
        ledger = supervisor.ledger
        with ledger.change():
            for warning in checked.warnings:
                ledger.emit(Event(warning=warning))
            for notice in (_plan_notice(checked), *checked.skipped_checks):
                ledger.emit(Event(notice=notice))
            if request.paused:
                ledger.enter(run_pb2.RUN_STATE_PAUSED)
            else:
                supervisor.run.state = run_pb2.RUN_STATE_QUEUED
                supervisor.start()
            supervisor.renew_lease(request.lease_seconds)
            ledger.settle(record)
        self._supervisors[run_id] = supervisor

    async def delete(self, record: OperationRecord) -> None:
        run_id = record.operation.run_id
        supervisor = self.supervisor(run_id)
        require_state(supervisor.run, "delete")
        if supervisor.run.pinned:
            raise refusal("RUN_PINNED", f"Run {run_id} is pinned.", f"First: tunerd unpin {full_id(supervisor.run)}")
        self._changing.add(run_id)
        try:
            del self._supervisors[run_id]
            await supervisor.stop(0)
            # The folder goes first. Without its record, it would be taken for a run that the database has lost.
            discarded = discard(root) if (root := supervisor.ledger.folder.root).exists() else None
            record.operation.state = run_pb2.OPERATION_STATE_SUCCEEDED
            with self.store.transaction():
                supervisor.ledger.delete()
                self.store.put_operation(record)
            asked = record.operation
            self.resources.host.audit.change(
                asked.principal, "delete", run=full_id(supervisor.run), reason=asked.reason
            )
            if discarded:
                await asyncio.to_thread(shutil.rmtree, discarded)
        finally:
            self._changing.remove(run_id)

    async def _new_run(self, request: CreateRunRequest, run_id: str) -> tuple[CheckSpecResponse, RunRecord]:
        checked = await self.check(request.spec)
        stored = self._record_of(request, checked, run_id)
        with self._new_folder(run_id, request.labels):
            return checked, stored

    async def _fork(self, request: CreateRunRequest, run_id: str) -> tuple[CheckSpecResponse, RunRecord]:
        origin = self.supervisor(request.origin.run_id).ledger
        with reading_step(origin, request.origin.step) as step:
            require_before_divergence(origin, step)
            parent = origin.recipe()
            spec = with_stored_targets(with_parents_commit(request.spec, parent), parent.spec)
            checked = await self.check(spec, fork_step=step, keep_data=request.keep_data)
            stored = self._record_of(request, checked, run_id)
            stored.run.origin.CopyFrom(request.origin)
            inherit(stored, parent, step, keep_data=request.keep_data)
            with self._new_folder(run_id, request.labels) as folder:
                await asyncio.to_thread(copy_files, stored.recipe, parent, origin.folder, folder)
                if not holds_out_alike(stored.recipe, parent):  # The parent may have trained on the held-out images.
                    await self.handshake.try_scan(stored.recipe, folder)
        return checked, stored

    @contextmanager
    def _new_folder(self, run_id: str, labels: Mapping[str, str]) -> Iterator[RunFolder]:
        self._require_room_for(run_id)
        self._changing.add(run_id)
        try:
            with write_folder(self.resources.runs_dir / run_id) as draft:
                RunFolder(draft).log.touch()
                write_labels(RunFolder(draft), labels)
                yield RunFolder(draft)
        finally:
            self._changing.remove(run_id)

    def _require_room_for(self, run_id: str) -> None:
        if run_id in self._changing or self.store.is_taken(run_id):
            fix = f"Choose another id, or remove that run with: tunerd delete {qualified(self.tenant.name, run_id)}"
            raise refusal("RUN_EXISTS", f"There is already a run named {run_id!r}.", fix)
        if not _is_unused(folder := self.resources.runs_dir / run_id):
            reason = f"{folder} already exists, and is not a run that this daemon knows or can rebuild."
            raise refusal("FOLDER_TAKEN", reason, "Move it away, or choose another id or --state-dir.")
        require_queue_room(self.tenant, self.count_unended())
        self._require_daemon_room()

    def _record_of(self, request: CreateRunRequest, checked: CheckSpecResponse, run_id: str) -> RunRecord:
        run = Run(id=run_id, spec=checked.spec, family=checked.family, estimate=checked.estimate)
        run.MergeFrom(Run(priority=request.priority, preempt=request.preempt, labels=request.labels))
        run.create_time.GetCurrentTime()
        run.queue_time.FromNanoseconds(ticket := time.time_ns())
        record = RunRecord(run=run, recipe=Recipe(spec=checked.spec, written=request.spec), ticket=ticket)
        remember_baseline(record, checked.spec, self.store)
        return record


def _is_unused(folder: Path) -> bool:
    """True if `folder` does not exist, or has only the empty log and labels that an interrupted creation leaves."""
    if not folder.is_dir():
        return not os.path.lexists(folder)
    run, files = RunFolder(folder), set(folder.iterdir())
    return not files or (run.log in files <= {run.log, run.labels} and not run.log.stat().st_size)


def _plan_notice(checked: CheckSpecResponse) -> str:
    spec, estimate = checked.spec, checked.estimate
    plan = f"microbatches of {spec.microbatch_size}, gradient checkpointing {spec.gradient_checkpointing}"
    plan += f", compile {spec.compile}"
    if spec.model.quantization != "none":
        plan += f", {spec.model.quantization}"
    if spec.model.offload:
        plan += f", {spec.model.offloaded_blocks} blocks offloaded"
    if spec.processes > 1:
        plan += f", {spec.processes} processes, sharding {spec.sharding}"
    memory = f"about {format_memory(peak_of(estimate))} of {format_memory(estimate.device_memory_bytes)}"
    return f"Accepted: {spec.precision}, {plan}; {memory}."


def _checked_id(text: str, field: str) -> str:
    if text and not ID.fullmatch(text):
        fix = "Use up to 63 letters, digits, dots, dashes and underscores, starting with a letter or digit."
        raise refusal("BAD_ID", f"{text[:80]!r} cannot be an id.", fix, field=field)
    return text
