"""Chooses the runs that an urgent run pauses."""

from collections.abc import Sequence

from tunerd_server.jobs.claims import Claim


def preempts_any_tenant(claim: Claim) -> bool:
    return claim.tenant.is_admin or claim.tenant.may_preempt or claim.run.preempt_by_admin


def may_preempt(claim: Claim, holder: Claim) -> bool:
    is_allowed = preempts_any_tenant(claim) or claim.tenant.name == holder.tenant.name
    return is_allowed and holder.evict is not None and holder.run.priority < claim.run.priority


def victims(claim: Claim, holders: Sequence[Claim], missing: int, excess: float) -> list[Claim]:
    """The holders to pause, so that `missing` devices are freed and the claim's tenant gives up `excess`.

    Spares the higher priorities first, and then the older runs. Returns none if all together would not be enough.
    """

    def is_enough(chosen: Sequence[Claim]) -> bool:
        own = sum(each.size for each in chosen if each.tenant.name == claim.tenant.name)
        return own >= excess and sum(len(each.devices) for each in chosen) >= missing

    chosen = [each for each in holders if may_preempt(claim, each)]
    if not is_enough(chosen):
        return []
    for spared in sorted(chosen, key=lambda each: (each.is_leaving, -each.run.priority, each.ticket)):
        if is_enough(rest := [each for each in chosen if each is not spared]):
            chosen = rest
    return chosen
