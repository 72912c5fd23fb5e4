"""`tunerd.v1.TunerService`. The RPCs are described in service.proto."""

import asyncio
import math
from bisect import bisect_right
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, nullcontext
from functools import partial
from itertools import accumulate
from typing import Any

from google.protobuf.empty_pb2 import Empty

from tunerd_proto.internal import OperationRecord
from tunerd_proto.names import ADMIN, full_id
from tunerd_proto.units import format_bytes
from tunerd_proto.v1 import OPERATION_STATE_SUCCEEDED, CacheUsage, Capabilities, DataChanges, Event, Operation, Run
from tunerd_proto.v1 import service_pb2 as api
from tunerd_proto.version import VERSION
from tunerd_server.api.callers import Caller
from tunerd_server.api.pages import MAX_PAGE_BYTES, file_chunks, page_number, page_size
from tunerd_server.api.views import admins_uploads, list_runs, operation_for, placed_request, run_for
from tunerd_server.runs.backup import stream_backup
from tunerd_server.runs.baselines import find_baseline
from tunerd_server.runs.cache_manager import CacheManager
from tunerd_server.runs.daemon import Daemon
from tunerd_server.runs.extra_exports import export_folder_of
from tunerd_server.runs.lease import require_lease_length
from tunerd_server.runs.ledger import Ledger, run_not_found
from tunerd_server.runs.states import ACTIVE, ENDED
from tunerd_server.runs.supervisor import Supervisor
from tunerd_server.runs.uploading import missing_files, receive_files
from tunerd_server.runs.workspace import Workspace
from tunerd_server.store.database import daemon_disk_full
from tunerd_server.tenants.limits import require_priority_allowed
from tunerd_trainer.core.journal import spec_at, written_spec_at
from tunerd_trainer.hardware.known_devices import ASSUMABLE
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.problems import refusal
from tunerd_trainer.spec.rules import conflicts, support_matrix

EVENTS_PER_PAGE, NAMES_PER_PAGE, VALIDATIONS_PER_PAGE = 200, 1000, 1000
DEFAULT_POINTS, MAX_POINTS = 300, 10_000
WATCH_MESSAGES_PER_SECOND, MIN_WATCH_SECONDS = 100, 0.1
LOG_POLL_SECONDS = 0.25
Accept = Callable[[Supervisor, OperationRecord], Awaitable[None]]


class Service:
    """The interceptor passes each method the `Caller` in place of gRPC's context, and all lookups start from that."""

    def __init__(self, daemon: Daemon, cache: CacheManager, max_upload: float = math.inf) -> None:
        self._daemon, self._cache, self._audit, self._max_upload = daemon, cache, daemon.host.audit, max_upload
        self._watchers = 0

    async def GetCapabilities(self, request: api.GetCapabilitiesRequest, caller: Caller) -> Capabilities:
        machine = await self._daemon.host.machine()
        return Capabilities(
            version=VERSION,
            machine=machine,
            families=FAMILIES,
            support=support_matrix(machine),
            conflicts=conflicts(),
            assumable_devices=ASSUMABLE,
        )

    async def CheckSpec(self, request: api.CheckSpecRequest, caller: Caller) -> api.CheckSpecResponse:
        checked = await self._own(caller).check(request.spec, request.assume_device)
        if not request.assume_device:
            find_baseline(checked.spec, self._own(caller).store)
        return checked

    async def CreateRun(self, request: api.CreateRunRequest, caller: Caller) -> Run:
        require_priority_allowed(self._own(caller).tenant, request.priority)
        workspace, request = placed_request(self._daemon, caller, request)
        create, record = partial(workspace.create, request), _record(request, caller)
        with admins_uploads(caller, workspace):
            operation = await workspace.once("create", request.run_id, request.request_id, create, record)
        return run_for(caller, workspace, workspace.supervisor(operation.run_id).run)

    async def GetRun(self, request: api.GetRunRequest, caller: Caller) -> Run:
        run, step = self._run(request, caller), request.spec_at_step
        if not request.HasField("spec_at_step") and not request.as_written:
            return run
        ledger = self._ledger(request, caller)
        at = written_spec_at if request.as_written else spec_at
        run.spec.CopyFrom(at(ledger.record.recipe, step if request.HasField("spec_at_step") else -1))
        return run

    async def GetHistory(self, request: api.GetHistoryRequest, caller: Caller) -> api.History:
        if not 0 <= request.max_points <= MAX_POINTS:
            raise refusal("OUT_OF_RANGE", f"max_points must be from 0 to {MAX_POINTS:,}.", field="max_points")
        histories = self._locate(request, caller)[0].histories
        return await histories.history(self._ledger(request, caller), request.max_points or DEFAULT_POINTS)

    async def ListValidations(self, request: api.ListValidationsRequest, caller: Caller) -> api.ListValidationsResponse:
        after = page_number(request.page_token, "ListValidations") or 0
        page, size_bytes = api.ListValidationsResponse(), 0
        histories = self._locate(request, caller)[0].histories
        for event in await histories.validations(self._ledger(request, caller), after):
            size_bytes += event.ByteSize()
            if len(page.validations) == VALIDATIONS_PER_PAGE or (page.validations and size_bytes > MAX_PAGE_BYTES):
                return page
            page.validations.append(event.validation)
            page.next_page_token = str(event.sequence)
        page.next_page_token = ""
        return page

    async def ListRuns(self, request: api.ListRunsRequest, caller: Caller) -> api.ListRunsResponse:
        return await list_runs(caller, self._daemon.visible_to(caller.tenant), request)

    async def WaitRun(self, request: api.WaitRunRequest, caller: Caller) -> Run:
        ledger = self._ledger(request, caller)
        step = request.step if request.HasField("step") else math.inf
        await ledger.until(lambda: ledger.run.state in ENDED or ledger.run.step >= step)
        return run_for(caller, self._locate(request, caller)[0], ledger.run)

    async def WatchRun(self, request: api.WatchRunRequest, caller: Caller) -> AsyncIterator[api.WatchRunResponse]:
        """Each watcher reads from the database at its own pace, so a stalled watcher blocks nothing else."""
        ledger, sent = self._ledger(request, caller), max(0, request.after_sequence)
        store = self._locate(request, caller)[0].store

        def has_news() -> bool:
            return ledger.run.last_sequence > sent or ledger.run.state in ENDED

        self._watchers += 1
        try:
            while True:
                await ledger.until(has_news)
                if not (events := store.events(ledger.run.id, sent, EVENTS_PER_PAGE)):
                    return
                fitting = bisect_right(list(accumulate(event.ByteSize() for event in events)), MAX_PAGE_BYTES) or 1
                yield api.WatchRunResponse(events=events[:fitting])
                sent = events[fitting - 1].sequence
                # The more watchers, the fewer and larger their messages: the daemon's work hardly grows.
                delay = max(self._watchers / WATCH_MESSAGES_PER_SECOND, MIN_WATCH_SECONDS)
                await asyncio.sleep(delay if len(events) < EVENTS_PER_PAGE else 0)
        finally:
            self._watchers -= 1

    async def ReadLog(self, request: api.ReadLogRequest, caller: Caller) -> AsyncIterator[api.Chunk]:
        ledger, offset = self._ledger(request, caller), request.offset
        while True:
            last_pass = not request.follow or ledger.run.state in ENDED
            async for chunk in file_chunks(ledger.folder.log, offset):
                offset += len(chunk.data)
                yield chunk
            if last_pass:
                return
            await asyncio.sleep(LOG_POLL_SECONDS)  # Workers write to the file directly, unseen by the daemon.

    async def PauseRun(self, request: api.PauseRunRequest, caller: Caller) -> Operation:
        return await self._change(Supervisor.pause, request, caller, OperationRecord(pause=request))

    async def ResumeRun(self, request: api.ResumeRunRequest, caller: Caller) -> Run:
        await self._change(Supervisor.resume, request, caller)
        return self._run(request, caller)

    async def CancelRun(self, request: api.CancelRunRequest, caller: Caller) -> Run:
        await self._change(Supervisor.cancel, request, caller, OperationRecord(cancel=request))
        return self._run(request, caller)

    async def RenewLease(self, request: api.RenewLeaseRequest, caller: Caller) -> Empty:
        supervisor = self._supervisor(request, caller)
        require_lease_length(request.seconds, "seconds")
        if request.seconds != supervisor.ledger.record.lease_seconds and supervisor.run.state not in ENDED:
            self._audit.change(caller.principal, "lease", run=full_id(supervisor.run), detail=f"{request.seconds:g} s")
        supervisor.renew_lease(request.seconds)
        return Empty()

    async def DeleteRun(self, request: api.DeleteRunRequest, caller: Caller) -> Empty:
        workspace, run_id = self._locate(request, caller)
        await workspace.once("delete", run_id, request.request_id, workspace.delete, _record(request, caller))
        return Empty()

    async def SetPriority(self, request: api.SetPriorityRequest, caller: Caller) -> Run:
        await self._change(Supervisor.prioritize, request, caller, OperationRecord(priority=request))
        return self._run(request, caller)

    async def PinRun(self, request: api.PinRunRequest, caller: Caller) -> Run:
        await self._change(Supervisor.unpin if request.unpin else Supervisor.pin, request, caller)
        return self._run(request, caller)

    async def SwapDatasets(self, request: api.SwapDatasetsRequest, caller: Caller) -> Operation:
        with admins_uploads(caller, self._locate(request, caller)[0]):
            return await self._change(Supervisor.swap, request, caller, OperationRecord(swap=request))

    async def CompareDatasets(self, request: api.CompareDatasetsRequest, caller: Caller) -> DataChanges:
        return await self._supervisor(request, caller).compare_datasets(request.datasets)

    async def UpdateRun(self, request: api.UpdateRunRequest, caller: Caller) -> Operation:
        return await self._change(Supervisor.update, request, caller, OperationRecord(update=request))

    async def ValidateRun(self, request: api.ValidateRunRequest, caller: Caller) -> Operation:
        return await self._change(Supervisor.validate, request, caller, OperationRecord(validate=request))

    async def CheckpointRun(self, request: api.CheckpointRunRequest, caller: Caller) -> Operation:
        return await self._change(Supervisor.checkpoint, request, caller)

    async def ExportRun(self, request: api.ExportRunRequest, caller: Caller) -> Operation:
        return await self._change(Supervisor.export, request, caller, OperationRecord(export=request))

    async def GetOperation(self, request: api.GetOperationRequest, caller: Caller) -> Operation:
        workspace, operation_id = self._daemon.locate(request.operation_id, caller.tenant)
        return operation_for(caller, workspace, workspace.operation(operation_id))

    async def WaitOperation(self, request: api.WaitOperationRequest, caller: Caller) -> Operation:
        workspace, operation_id = self._daemon.locate(request.operation_id, caller.tenant)
        current = partial(workspace.operation, operation_id)
        wanted = min(request.state or OPERATION_STATE_SUCCEEDED, OPERATION_STATE_SUCCEEDED)
        if current().state < wanted:
            await workspace.supervisor(current().run_id).ledger.until(lambda: current().state >= wanted)
        return operation_for(caller, workspace, current())

    async def ListArtifacts(self, request: api.ListArtifactsRequest, caller: Caller) -> api.ListArtifactsResponse:
        run, size = self._ledger(request, caller).run, page_size(request.page_size)
        store = self._locate(request, caller)[0].store
        found = store.artifacts(run.id, request.prefix, request.page_token, size + 1, with_pruned=request.with_pruned)
        token = found[size - 1].name if found[size:] else ""
        return api.ListArtifactsResponse(artifacts=found[:size], next_page_token=token)

    async def DownloadArtifact(self, request: api.DownloadArtifactRequest, caller: Caller) -> AsyncIterator[api.Chunk]:
        workspace, run_id = self._locate(request, caller)
        supervisor, export = workspace.supervisor(run_id), export_folder_of(request.name)
        # Only recorded names are served, so no request reaches another file.
        if not any(each.name == request.name for each in workspace.store.artifacts(run_id, request.name, limit=1)):
            fix = "If its export was pruned, export that step again." if export else ""
            raise refusal("ARTIFACT_NOT_FOUND", f"Run {run_id} has no artifact {request.name!r}.", fix)
        with supervisor.exports.reading(export) if export else nullcontext():
            async for chunk in file_chunks(supervisor.ledger.folder.root / request.name, request.offset):
                yield chunk

    async def InspectDatasets(
        self, request: api.InspectDatasetsRequest, caller: Caller
    ) -> AsyncIterator[api.InspectDatasetsResponse]:
        events = asyncio.Queue[Event | None]()
        inspecting = asyncio.create_task(self._own(caller).handshake.inspect(request, events.put_nowait))
        inspecting.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                yield api.InspectDatasetsResponse(progress=event.progress)
            yield api.InspectDatasetsResponse(inspection=await inspecting)
        finally:
            inspecting.cancel()

    async def FindMissingFiles(
        self, request: api.FindMissingFilesRequest, caller: Caller
    ) -> api.FindMissingFilesResponse:
        missing = await missing_files(
            self._own(caller).resources, request.sha256, request.total_bytes, self._max_upload
        )
        return api.FindMissingFilesResponse(sha256=missing)

    async def UploadFiles(self, request_iterator: AsyncIterator[api.UploadFilesRequest], caller: Caller) -> Empty:
        size = await receive_files(self._own(caller).resources, request_iterator, self._max_upload)
        self._audit.change(caller.principal, "upload", detail=format_bytes(size))
        return Empty()

    async def ListTableImages(
        self, request: api.ListTableImagesRequest, caller: Caller
    ) -> AsyncIterator[api.ListTableImagesResponse]:
        names = await self._own(caller).handshake.name_images(request.dataset)
        for start in range(0, len(names), NAMES_PER_PAGE):
            yield api.ListTableImagesResponse(names=names[start : start + NAMES_PER_PAGE])

    async def DescribeModel(self, request: api.DescribeModelRequest, caller: Caller) -> api.ModelDescription:
        return await self._own(caller).handshake.describe_model(request.model)

    async def GetCacheUsage(self, request: api.GetCacheUsageRequest, caller: Caller) -> CacheUsage:
        return await self._cache.usage(self._daemon.visible_to(caller.tenant))

    async def PruneCache(self, request: api.PruneCacheRequest, caller: Caller) -> CacheUsage:
        self._audit.change(caller.principal, "prune")
        usage = await self._cache.prune_all(self._daemon.visible_to(caller.tenant))
        self._daemon.host.disk_use_changed.set()
        return usage

    async def Drain(self, request: api.DrainRequest, caller: Caller) -> api.DrainResponse:
        _require_admin(caller, "drain the daemon")
        self._audit.change(caller.principal, "undrain" if request.undo else "drain", reason=request.reason)
        if request.undo:
            self._daemon.undo_drain()
        else:
            await self._daemon.drain(request.reason)
        runs = (
            each.supervisor(run_id).run
            for each in self._daemon.visible_to(ADMIN)
            for run_id in each.store.runs_with_work()
        )
        return api.DrainResponse(active_runs=sum(run.state in ACTIVE for run in runs))

    async def Backup(self, request: api.BackupRequest, caller: Caller) -> AsyncIterator[api.Chunk]:
        _require_admin(caller, "take a backup")
        if not all(each.store.flush() for each in self._daemon.visible_to(ADMIN)):
            raise daemon_disk_full()
        self._audit.change(caller.principal, "backup")
        async with aclosing(stream_backup(self._daemon.host.state, list(self._daemon.workspaces))) as chunks:
            async for chunk in chunks:
                yield api.Chunk(data=chunk)

    def _own(self, caller: Caller) -> Workspace:
        return self._daemon.workspaces[caller.tenant]

    def _locate(self, request: Any, caller: Caller) -> tuple[Workspace, str]:
        """`request` has a `run_id`."""
        workspace, run_id = self._daemon.locate(request.run_id, caller.tenant)
        if not run_id:  # To a repeated request id, no id would mean any run.
            raise run_not_found(request.run_id)
        return workspace, run_id

    def _supervisor(self, request: Any, caller: Caller) -> Supervisor:
        workspace, run_id = self._locate(request, caller)
        return workspace.supervisor(run_id)

    def _ledger(self, request: Any, caller: Caller) -> Ledger:
        return self._supervisor(request, caller).ledger

    def _run(self, request: Any, caller: Caller) -> Run:
        workspace, run_id = self._locate(request, caller)
        return run_for(caller, workspace, workspace.supervisor(run_id).run)

    async def _change(
        self, accept: Accept, request: Any, caller: Caller, stored: OperationRecord | None = None
    ) -> Operation:
        """`request` has a `run_id` and a `request_id`."""
        workspace, run_id = self._locate(request, caller)

        async def action(record: OperationRecord) -> None:
            await accept(workspace.supervisor(run_id), record)

        record = _record(request, caller, stored)
        return operation_for(
            caller, workspace, await workspace.once(accept.__name__, run_id, request.request_id, action, record)
        )


def _record(request: Any, caller: Caller, stored: OperationRecord | None = None) -> OperationRecord:
    record = stored or OperationRecord()
    record.operation.principal, record.operation.reason = caller.principal, getattr(request, "reason", "")
    return record


def _require_admin(caller: Caller, what: str) -> None:
    if caller.tenant != ADMIN:
        raise refusal("PERMISSION_DENIED", f"Only the admin may {what}.", "Use a token from the daemon's --token-file.")
