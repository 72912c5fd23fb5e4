"""Takes a run off its devices when the queue asks: for an urgent run, a drain, or a tenant's limit."""

import asyncio

from tunerd_proto.names import DAEMON, full_id
from tunerd_proto.v1 import Event, Problem
from tunerd_server.jobs.claims import Claim
from tunerd_server.runs.host import Host
from tunerd_server.runs.ledger import Ledger
from tunerd_server.runs.training import Training
from tunerd_trainer.problems import ProblemError

RETRY_SECONDS = 30


async def evict(claim: Claim, why: str, ledger: Ledger, training: Training, host: Host) -> None:
    """A run that cannot be saved keeps its devices, so that no step is lost. The queue may ask again later."""
    try:
        has_left = await training.give_up(claim, why)
    except ProblemError as error:
        cause = error.problems[0]
        reason = f"The run must free its device, but keeps it, since it cannot be saved: {cause.reason}"
        ledger.emit(Event(warning=Problem(code=cause.code, reason=reason, fix=cause.fix)))
        claim.preempted_by = None  # Another run may do in its place.
        host.devices.reschedule()
        await asyncio.sleep(RETRY_SECONDS)
        claim.is_leaving = False
        host.devices.reschedule()
        return
    if has_left and claim.preempted_by:
        host.metrics.fleet.observe_preemption(ledger.run.tenant)
        host.audit.change(DAEMON, "preempt", run=full_id(ledger.run), detail=f"for {full_id(claim.preempted_by.run)}")
    elif has_left:
        host.audit.change(DAEMON, "stop", run=full_id(ledger.run), reason=why)
