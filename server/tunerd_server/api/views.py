"""Shows runs and operations as a caller knows them: to the admin, a tenant's ids have the tenant in front."""

import asyncio
import heapq
from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import islice

from tunerd_proto.names import qualified
from tunerd_proto.v1 import RUN_STATE_QUEUED, ListRunsRequest, ListRunsResponse, Operation, Run
from tunerd_server.api.callers import Caller
from tunerd_server.api.pages import MAX_PAGE_BYTES, page_number, page_size
from tunerd_server.runs.workspace import Workspace

RUNS_PER_QUERY = 101


def run_for(caller: Caller, workspace: Workspace, stored: Run) -> Run:
    run, tenant = deepcopy(stored), workspace.tenant.name
    run.tenant = tenant
    if run.state == RUN_STATE_QUEUED and (place := workspace.supervisor(run.id).queue_place()):
        run.queue.CopyFrom(place)
    if tenant != caller.tenant:
        run.id = qualified(tenant, run.id)
        for change in run.changes:
            change.operation_id = qualified(tenant, change.operation_id)
        if run.HasField("origin"):
            run.origin.run_id = qualified(tenant, run.origin.run_id)
    return run


def operation_for(caller: Caller, workspace: Workspace, operation: Operation) -> Operation:
    if (tenant := workspace.tenant.name) != caller.tenant:
        operation.id, operation.run_id = qualified(tenant, operation.id), qualified(tenant, operation.run_id)
    return operation


async def list_runs(caller: Caller, visible: Sequence[Workspace], request: ListRunsRequest) -> ListRunsResponse:
    before, size = page_number(request.page_token, "ListRuns") or 2**62, page_size(request.page_size)
    workspaces = [each for each in visible if request.tenant in ("", each.tenant.name)]
    page, size_bytes = ListRunsResponse(), 0
    while rows := _newest(workspaces, before):
        for before, workspace, run in rows:
            if _matches(run, request):
                size_bytes += run.ByteSize()
                if len(page.runs) == size or (page.runs and size_bytes > MAX_PAGE_BYTES):
                    return page
                page.runs.append(run_for(caller, workspace, run))
                page.next_page_token = str(before)
        await asyncio.sleep(0)  # A filter may pass over many runs.
    page.next_page_token = ""
    return page


def _newest(workspaces: Sequence[Workspace], before: int) -> list[tuple[int, Workspace, Run]]:
    def of(workspace: Workspace) -> Iterator[tuple[int, Workspace, Run]]:
        return ((number, workspace, record.run) for number, record in workspace.store.runs(before, RUNS_PER_QUERY))

    return list(islice(heapq.merge(*map(of, workspaces), key=lambda row: -row[0]), RUNS_PER_QUERY))


def _matches(run: Run, request: ListRunsRequest) -> bool:
    has_labels = all(run.labels.get(key) == value for key, value in request.labels.items())
    return has_labels and (not request.states or run.state in request.states)
