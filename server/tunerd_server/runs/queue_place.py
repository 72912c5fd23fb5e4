"""Tells a queued run's owner where it stands, in words that name nothing of another tenant."""

import math

from tunerd_proto.names import full_id
from tunerd_proto.text import counted
from tunerd_proto.v1 import RUN_STATE_PAUSED, QueuePlace
from tunerd_server.jobs.claims import Claim
from tunerd_server.jobs.devices import DevicePool
from tunerd_server.jobs.preemption import may_preempt, preempts_any_tenant

MAX_NAMED = 4


def queue_place(claim: Claim, pool: DevicePool, *, for_admin: bool = False) -> QueuePlace | None:
    """None if the claim has its devices, or is about to get them."""
    if claim.devices:
        return None
    place, wait = pool.place_of(claim)
    if not (reason := pool.why_stopped(claim) or _reason(claim, place, pool, for_admin)):
        return None
    return QueuePlace(place=place, reason=reason, wait_seconds=wait if wait < math.inf else None)


def _reason(claim: Claim, place: int, pool: DevicePool, for_admin: bool) -> str:
    tenant, holders = claim.tenant, pool.holders(claim.kind)
    if claim.has_preempted:
        return "It has pre-empted a run of lower priority, which is being saved or is finishing a job."
    held = sum(each.size for each in pool.holders() if each.tenant.name == tenant.name)
    if held and held + claim.size > tenant.max_devices:
        return f"Tenant {tenant.name} uses {held} of the {tenant.max_devices} devices that it may have at once."
    needed = pool.devices_for(claim)
    if not needed:
        return f"The daemon has found no {claim.kind} device."
    if not holders:
        return ""
    in_use = ", ".join(_holding(each, claim, for_admin) for each in holders[:MAX_NAMED]) + (
        ", and more" if holders[MAX_NAMED:] else ""
    )
    ahead = "" if place == 1 else f", behind {counted(place - 1, 'other run')}"
    devices = f"a {claim.kind} device" if needed == 1 else f"{needed} {claim.kind} devices"
    return f"It waits for {devices}{ahead}: {in_use}.{_hint(claim, holders)}"


def _holding(holder: Claim, claim: Claim, for_admin: bool) -> str:
    if holder.tenant.name != claim.tenant.name and not for_admin:
        who = "another tenant"
    elif not holder.run.id:
        who = "a check"
    else:
        name = full_id(holder.run) if for_admin else holder.run.id
        who = f"{'paused run' if holder.run.state == RUN_STATE_PAUSED else 'run'} {name}"
    return f"{who} has {','.join(holder.devices)}"


def _hint(claim: Claim, holders: list[Claim]) -> str:
    run = claim.run
    if not run.preempt and any(may_preempt(claim, each) for each in holders):
        return f" To pause a run of lower priority: tunerd priority {full_id(run)} {run.priority} --preempt"
    if run.preempt and not any(may_preempt(claim, each) for each in holders):
        whose = "" if preempts_any_tenant(claim) else " of its own tenant"
        return f" It can pre-empt only runs{whose} that have a lower priority."
    return ""
