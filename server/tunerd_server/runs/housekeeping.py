"""Background upkeep: counts the devices' time, retries the writes that a full disk delayed, and applies retention."""

import asyncio
import logging
import math
import time
from contextlib import suppress

from tunerd_proto.internal import OperationRecord
from tunerd_proto.names import DAEMON, full_id
from tunerd_proto.v1 import Operation, Run
from tunerd_server.runs.daemon import Daemon
from tunerd_server.runs.workspace import Workspace
from tunerd_trainer.problems import ProblemError, refusal

log = logging.getLogger(__name__)

INTERVAL_SECONDS, RETENTION_SECONDS = 1, 600
RUNS_PER_TURN = 100


async def run_housekeeping(daemon: Daemon) -> None:
    async with asyncio.TaskGroup() as tasks:
        for workspace in daemon.workspaces.values():
            if not workspace.tenant.retention.keeps_all:
                tasks.create_task(_apply_retention(workspace))
        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            daemon.host.devices.tick()
            for workspace in daemon.workspaces.values():
                workspace.store.flush()


async def _apply_retention(workspace: Workspace) -> None:
    changed = workspace.resources.retention_changed
    while True:
        await asyncio.sleep(INTERVAL_SECONDS)
        changed.clear()
        next_expiry = math.inf
        for run, expiry in workspace.tenant.retention.expiries(await _ended_runs(workspace)):
            if expiry > time.time():
                next_expiry = min(next_expiry, expiry)
            else:
                await _delete_if_unchanged(workspace, run)
        with suppress(TimeoutError):
            await asyncio.wait_for(changed.wait(), min(next_expiry - time.time(), RETENTION_SECONDS))


async def _ended_runs(workspace: Workspace) -> list[Run]:
    runs = []
    for number, (run_id, _) in enumerate(workspace.store.ended_runs(), 1):
        if record := workspace.store.run(run_id):
            runs.append(record.run)
        if number % RUNS_PER_TURN == 0:
            await asyncio.sleep(0)
    return [run for run in runs if run.HasField("end_time")]


async def _delete_if_unchanged(workspace: Workspace, run: Run) -> None:
    async def delete(record: OperationRecord) -> None:
        now = workspace.supervisor(run.id).run
        if now.end_time != run.end_time or workspace.store.pending_operations(run.id):  # Resumed, or being read.
            raise refusal("WRONG_STATE", f"Run {full_id(now)} is in use again.")
        await workspace.delete(record)

    record = OperationRecord(operation=Operation(principal=DAEMON, reason="The retention settings no longer keep it."))
    try:
        await workspace.once("delete", run.id, "", delete, record)
    except (ProblemError, OSError) as error:
        log.warning("Run %s was not deleted: %s", run.id, error)
