"""Translates between a workspace's own ids and a caller's: to the admin, a tenant's ids have the tenant in front."""

import asyncio
import heapq
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from itertools import islice

from tunerd_proto.names import ADMIN, SEPARATOR, qualified
from tunerd_proto.v1 import RUN_STATE_QUEUED, CreateRunRequest, ListRunsRequest, ListRunsResponse, Operation, Run
from tunerd_server.api.callers import Caller
from tunerd_server.api.pages import MAX_PAGE_BYTES, page_number, page_size
from tunerd_server.runs.daemon import Daemon
from tunerd_server.runs.workspace import Workspace
from tunerd_trainer.problems import ProblemError, refusal

RUNS_PER_QUERY = 101


def run_for(caller: Caller, workspace: Workspace, stored: Run) -> Run:
    run, tenant = deepcopy(stored), workspace.tenant.name
    run.tenant = tenant
    if run.state == RUN_STATE_QUEUED and (
        place := workspace.supervisor(run.id).queue_place(for_admin=caller.tenant == ADMIN)
    ):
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


def placed_request(daemon: Daemon, caller: Caller, given: CreateRunRequest) -> tuple[Workspace, CreateRunRequest]:
    """The workspace that a new run goes into, and the request with that workspace's own ids."""
    request = deepcopy(given)
    workspace, request.run_id = daemon.locate(given.run_id, caller.tenant)
    tenant, separator, own_id = request.run_id.partition(SEPARATOR)
    if separator and own_id and workspace.tenant.is_admin and len(daemon.workspaces) > 1:
        raise no_such_tenant(tenant, daemon.visible_to(ADMIN))
    if not given.HasField("origin"):
        return workspace, request
    parents, request.origin.run_id = daemon.locate(given.origin.run_id, caller.tenant)
    if given.run_id and parents is not workspace:
        reason = f"A run can start only from a run of its own tenant, and {given.origin.run_id} is of another."
        raise refusal("BAD_ID", reason, f"Leave out --id, or give: --id {qualified(parents.tenant.name, 'NAME')}")
    return parents, request


@contextmanager
def admins_uploads(caller: Caller, workspace: Workspace) -> Iterator[None]:
    """Corrects the advice to upload again, which cannot help the admin with a tenant's run."""
    try:
        yield
    except ProblemError as error:
        for problem in error.problems:
            if problem.code == "UPLOAD_GONE" and workspace.tenant.name != caller.tenant:
                problem.fix = (
                    f"The admin's uploads are not {workspace.tenant.name}'s. Use that tenant's token, or a path."
                )
        raise ProblemError(error.problems) from None


async def list_runs(caller: Caller, visible: Sequence[Workspace], request: ListRunsRequest) -> ListRunsResponse:
    before, size = page_number(request.page_token, "ListRuns") or 2**62, page_size(request.page_size)
    workspaces = [each for each in visible if request.tenant in ("", each.tenant.name)]
    if not workspaces and caller.tenant == ADMIN:
        raise no_such_tenant(request.tenant, visible)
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


def no_such_tenant(name: str, workspaces: Sequence[Workspace]) -> ProblemError:
    """For the admin only, since it names them all."""
    names = ", ".join(each.tenant.name for each in workspaces)
    return refusal("BAD_ID", f"There is no tenant named {name[:80]!r}.", f"The tenants are: {names}.")


def _newest(workspaces: Sequence[Workspace], before: int) -> list[tuple[int, Workspace, Run]]:
    def of(workspace: Workspace) -> Iterator[tuple[int, Workspace, Run]]:
        return ((number, workspace, record.run) for number, record in workspace.store.runs(before, RUNS_PER_QUERY))

    return list(islice(heapq.merge(*map(of, workspaces), key=lambda row: -row[0]), RUNS_PER_QUERY))


def _matches(run: Run, request: ListRunsRequest) -> bool:
    has_labels = all(run.labels.get(key) == value for key, value in request.labels.items())
    return has_labels and (not request.states or run.state in request.states)
