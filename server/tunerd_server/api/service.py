"""`tunerd.v1.TunerService`. The RPCs are described in service.proto."""

import asyncio
import math
from bisect import bisect_right
from collections.abc import AsyncIterator, Awaitable, Callable
from copy import deepcopy
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from google.protobuf.empty_pb2 import Empty

from tunerd_proto.internal import OperationRecord
from tunerd_proto.v1 import OPERATION_STATE_SUCCEEDED, CacheUsage, Capabilities, DataChanges, Event, Operation, Run
from tunerd_proto.v1 import service_pb2 as api
from tunerd_proto.v1.service_pb2_grpc import TunerServiceServicer
from tunerd_proto.version import VERSION
from tunerd_server.runs.baselines import find_baseline
from tunerd_server.runs.cache_manager import CacheManager
from tunerd_server.runs.daemon import Daemon
from tunerd_server.runs.history import Histories
from tunerd_server.runs.lease import require_lease_length
from tunerd_server.runs.ledger import Ledger
from tunerd_server.runs.states import ENDED
from tunerd_server.runs.supervisor import Supervisor
from tunerd_trainer.core.journal import spec_at, written_spec_at
from tunerd_trainer.hardware.known_devices import ASSUMABLE
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.problems import refusal
from tunerd_trainer.spec.rules import conflicts, support_matrix

CHUNK_BYTES = 2**20
MAX_PAGE_BYTES = 3 * 2**20  # gRPC's clients accept at most 4 MiB by default.
EVENTS_PER_PAGE, NAMES_PER_PAGE, VALIDATIONS_PER_PAGE, RUNS_PER_QUERY = 200, 1000, 1000, 101
DEFAULT_POINTS, MAX_POINTS = 300, 10_000
WATCH_MESSAGES_PER_SECOND, MIN_WATCH_SECONDS = 100, 0.1
LOG_POLL_SECONDS = 0.25
Accept = Callable[[Supervisor, OperationRecord], Awaitable[None]]


class Service(TunerServiceServicer):
    def __init__(self, daemon: Daemon, cache: CacheManager) -> None:
        self._daemon, self._store, self._cache = daemon, daemon.store, cache
        self._histories, self._watchers = Histories(daemon.store), 0

    async def GetCapabilities(self, request: api.GetCapabilitiesRequest, context: object) -> Capabilities:
        machine = await self._daemon.handshake.machine()
        return Capabilities(
            version=VERSION,
            machine=machine,
            families=FAMILIES,
            support=support_matrix(machine),
            conflicts=conflicts(),
            assumable_devices=ASSUMABLE,
        )

    async def CheckSpec(self, request: api.CheckSpecRequest, context: object) -> api.CheckSpecResponse:
        checked = await self._daemon.handshake.check(request.spec, request.assume_device)
        if not request.assume_device:
            find_baseline(checked.spec, self._store)
        return checked

    async def CreateRun(self, request: api.CreateRunRequest, context: object) -> Run:
        create = partial(self._daemon.create, request)
        operation = await self._daemon.once("create", request.run_id, request.request_id, create)
        return self._ledger(operation.run_id).run

    async def GetRun(self, request: api.GetRunRequest, context: object) -> Run:
        ledger = self._ledger(request.run_id)
        if not request.HasField("spec_at_step") and not request.as_written:
            return ledger.run
        run, step = deepcopy(ledger.run), request.spec_at_step
        at = written_spec_at if request.as_written else spec_at
        run.spec.CopyFrom(at(ledger.record.recipe, step if request.HasField("spec_at_step") else -1))
        return run

    async def GetHistory(self, request: api.GetHistoryRequest, context: object) -> api.History:
        if not 0 <= request.max_points <= MAX_POINTS:
            raise refusal("OUT_OF_RANGE", f"max_points must be from 0 to {MAX_POINTS:,}.", field="max_points")
        return await self._histories.history(self._ledger(request.run_id), request.max_points or DEFAULT_POINTS)

    async def ListValidations(
        self, request: api.ListValidationsRequest, context: object
    ) -> api.ListValidationsResponse:
        after = _page_number(request.page_token, "ListValidations") or 0
        page, size_bytes = api.ListValidationsResponse(), 0
        for event in await self._histories.validations(self._ledger(request.run_id), after):
            size_bytes += event.ByteSize()
            if len(page.validations) == VALIDATIONS_PER_PAGE or (page.validations and size_bytes > MAX_PAGE_BYTES):
                return page
            page.validations.append(event.validation)
            page.next_page_token = str(event.sequence)
        page.next_page_token = ""
        return page

    async def ListRuns(self, request: api.ListRunsRequest, context: object) -> api.ListRunsResponse:
        before, size = _page_number(request.page_token, "ListRuns") or 2**62, _page_size(request.page_size)
        page, size_bytes = api.ListRunsResponse(), 0
        while rows := list(self._store.runs(before, RUNS_PER_QUERY)):
            for before, record in rows:
                if _matches(record.run, request):
                    size_bytes += record.run.ByteSize()
                    if len(page.runs) == size or (page.runs and size_bytes > MAX_PAGE_BYTES):
                        return page
                    page.runs.append(record.run)
                    page.next_page_token = str(before)
            await asyncio.sleep(0)  # A filter may pass over many runs.
        page.next_page_token = ""
        return page

    async def WaitRun(self, request: api.WaitRunRequest, context: object) -> Run:
        ledger = self._ledger(request.run_id)
        step = request.step if request.HasField("step") else math.inf
        await ledger.until(lambda: ledger.run.state in ENDED or ledger.run.step >= step)
        return ledger.run

    async def WatchRun(self, request: api.WatchRunRequest, context: object) -> AsyncIterator[api.WatchRunResponse]:
        """Each watcher reads from the database at its own pace, so a stalled watcher blocks nothing else."""
        ledger, sent = self._ledger(request.run_id), max(0, request.after_sequence)

        def has_news() -> bool:
            return ledger.run.last_sequence > sent or ledger.run.state in ENDED

        self._watchers += 1
        try:
            while True:
                await ledger.until(has_news)
                if not (events := self._store.events(request.run_id, sent, EVENTS_PER_PAGE)):
                    return
                fitting = bisect_right(list(accumulate(event.ByteSize() for event in events)), MAX_PAGE_BYTES) or 1
                yield api.WatchRunResponse(events=events[:fitting])
                sent = events[fitting - 1].sequence
                # The more watchers, the fewer and larger their messages: the daemon's work hardly grows.
                delay = max(self._watchers / WATCH_MESSAGES_PER_SECOND, MIN_WATCH_SECONDS)
                await asyncio.sleep(delay if len(events) < EVENTS_PER_PAGE else 0)
        finally:
            self._watchers -= 1

    async def ReadLog(self, request: api.ReadLogRequest, context: object) -> AsyncIterator[api.Chunk]:
        ledger, offset = self._ledger(request.run_id), request.offset
        while True:
            last_pass = not request.follow or ledger.run.state in ENDED
            async for chunk in _chunks(ledger.folder.log, offset):
                offset += len(chunk.data)
                yield chunk
            if last_pass:
                return
            await asyncio.sleep(LOG_POLL_SECONDS)  # Workers write to the file directly, unseen by the daemon.

    async def PauseRun(self, request: api.PauseRunRequest, context: object) -> Operation:
        return await self._change(Supervisor.pause, request, OperationRecord(pause=request))

    async def ResumeRun(self, request: api.ResumeRunRequest, context: object) -> Run:
        await self._change(Supervisor.resume, request)
        return self._ledger(request.run_id).run

    async def CancelRun(self, request: api.CancelRunRequest, context: object) -> Run:
        await self._change(Supervisor.cancel, request, OperationRecord(cancel=request))
        return self._ledger(request.run_id).run

    async def RenewLease(self, request: api.RenewLeaseRequest, context: object) -> Empty:
        supervisor = self._daemon.supervisor(request.run_id)
        require_lease_length(request.seconds, "seconds")
        supervisor.renew_lease(request.seconds)
        return Empty()

    async def DeleteRun(self, request: api.DeleteRunRequest, context: object) -> Empty:
        await self._daemon.once("delete", request.run_id, request.request_id, self._daemon.delete)
        return Empty()

    async def SwapDatasets(self, request: api.SwapDatasetsRequest, context: object) -> Operation:
        return await self._change(Supervisor.swap, request, OperationRecord(swap=request))

    async def CompareDatasets(self, request: api.CompareDatasetsRequest, context: object) -> DataChanges:
        return await self._daemon.supervisor(request.run_id).compare_datasets(request.datasets)

    async def UpdateRun(self, request: api.UpdateRunRequest, context: object) -> Operation:
        return await self._change(Supervisor.update, request, OperationRecord(update=request))

    async def ValidateRun(self, request: api.ValidateRunRequest, context: object) -> Operation:
        return await self._change(Supervisor.validate, request, OperationRecord(validate=request))

    async def CheckpointRun(self, request: api.CheckpointRunRequest, context: object) -> Operation:
        return await self._change(Supervisor.checkpoint, request)

    async def ExportRun(self, request: api.ExportRunRequest, context: object) -> Operation:
        return await self._change(Supervisor.export, request, OperationRecord(export=request))

    async def GetOperation(self, request: api.GetOperationRequest, context: object) -> Operation:
        return self._daemon.operation(request.operation_id)

    async def WaitOperation(self, request: api.WaitOperationRequest, context: object) -> Operation:
        current = partial(self._daemon.operation, request.operation_id)
        wanted = min(request.state or OPERATION_STATE_SUCCEEDED, OPERATION_STATE_SUCCEEDED)
        if current().state < wanted:
            await self._ledger(current().run_id).until(lambda: current().state >= wanted)
        return current()

    async def ListArtifacts(self, request: api.ListArtifactsRequest, context: object) -> api.ListArtifactsResponse:
        run, size = self._ledger(request.run_id).run, _page_size(request.page_size)
        found = self._store.artifacts(run.id, request.prefix, request.page_token, size + 1)
        token = found[size - 1].name if found[size:] else ""
        return api.ListArtifactsResponse(artifacts=found[:size], next_page_token=token)

    async def DownloadArtifact(self, request: api.DownloadArtifactRequest, context: object) -> AsyncIterator[api.Chunk]:
        ledger = self._ledger(request.run_id)
        # Only recorded names are served, so no request reaches another file.
        if not any(each.name == request.name for each in self._store.artifacts(request.run_id, request.name, limit=1)):
            raise refusal("ARTIFACT_NOT_FOUND", f"Run {request.run_id} has no artifact {request.name!r}.")
        async for chunk in _chunks(ledger.folder.root / request.name, request.offset):
            yield chunk

    async def InspectDatasets(
        self, request: api.InspectDatasetsRequest, context: object
    ) -> AsyncIterator[api.InspectDatasetsResponse]:
        events = asyncio.Queue[Event | None]()
        inspecting = asyncio.create_task(self._daemon.handshake.inspect(request, events.put_nowait))
        inspecting.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                yield api.InspectDatasetsResponse(progress=event.progress)
            yield api.InspectDatasetsResponse(inspection=await inspecting)
        finally:
            inspecting.cancel()

    async def FindMissingFiles(
        self, request: api.FindMissingFilesRequest, context: object
    ) -> api.FindMissingFilesResponse:
        return api.FindMissingFilesResponse(sha256=await self._cache.missing(request.sha256, request.total_bytes))

    async def UploadFiles(self, request_iterator: AsyncIterator[api.UploadFilesRequest], context: object) -> Empty:
        await self._cache.receive(request_iterator)
        return Empty()

    async def ListTableImages(
        self, request: api.ListTableImagesRequest, context: object
    ) -> AsyncIterator[api.ListTableImagesResponse]:
        names = await self._daemon.handshake.name_images(request.dataset)
        for start in range(0, len(names), NAMES_PER_PAGE):
            yield api.ListTableImagesResponse(names=names[start : start + NAMES_PER_PAGE])

    async def GetCacheUsage(self, request: api.GetCacheUsageRequest, context: object) -> CacheUsage:
        return await self._cache.prune(None)

    async def PruneCache(self, request: api.PruneCacheRequest, context: object) -> CacheUsage:
        return await self._cache.prune(0)

    def _ledger(self, run_id: str) -> Ledger:
        return self._daemon.supervisor(run_id).ledger

    async def _change(self, accept: Accept, request: Any, record: OperationRecord | None = None) -> Operation:
        """`request` has a `run_id` and a `request_id`."""

        async def action(record: OperationRecord) -> None:
            await accept(self._daemon.supervisor(request.run_id), record)

        return await self._daemon.once(accept.__name__, request.run_id, request.request_id, action, record)


def _matches(run: Run, request: api.ListRunsRequest) -> bool:
    has_labels = all(run.labels.get(key) == value for key, value in request.labels.items())
    return has_labels and (not request.states or run.state in request.states)


def _page_number(token: str, rpc: str) -> int | None:
    if token and not (token.isascii() and token.isdigit() and len(token) < 18):
        raise refusal("BAD_PAGE_TOKEN", f"The page token did not come from {rpc}.", field="page_token")
    return int(token) if token else None


def _page_size(asked: int) -> int:
    if asked < 0:
        raise refusal("OUT_OF_RANGE", "The page size cannot be negative.", field="page_size")
    return min(asked or 100, 1000)


async def _chunks(path: Path, offset: int) -> AsyncIterator[api.Chunk]:
    if offset < 0:
        raise refusal("OUT_OF_RANGE", "The offset cannot be negative.", field="offset")
    try:
        file = await asyncio.to_thread(path.open, "rb")
    except FileNotFoundError as error:
        raise refusal("ARTIFACT_NOT_FOUND", f"{path} has been removed from the daemon's disk.") from error
    with file:
        file.seek(offset)
        while data := await asyncio.to_thread(file.read, CHUNK_BYTES):
            yield api.Chunk(data=data)
