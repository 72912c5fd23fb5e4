"""A request for devices, and the order in which such requests are served."""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from tunerd_proto.v1 import RUN_STATE_PAUSED, Run
from tunerd_server.tenants.tenant import Tenant

Evict = Callable[["Claim", str], None]  # Tells a run to save and give up its devices, and why.


@dataclass(eq=False)
class Claim:
    kind: str
    tenant: Tenant
    run: Run = field(default_factory=Run)  # The live message, so that a new priority counts at once.
    ticket: int = 0  # When the run was started or resumed.
    processes: int = 1  # The claim gets one GPU for each process that runs on this machine.
    evict: Evict | None = None  # Set for training. Any other job is short, and is left to finish.
    goes_first: bool = False  # For a run that lends its devices to its own job, and then takes them back.
    has_preempted: bool = False  # Runs are being paused for this claim, so it is next among those of its priority.
    is_ready: bool = True  # If False, devices are only set aside for the claim, and one ahead of it can take them.
    is_leaving: bool = False  # It has been evicted and is saving, or has just failed to.
    preempted_by: "Claim | None" = None
    devices: list[str] = field(default_factory=list)
    users: int = 0
    granted: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def device(self) -> str:
        return self.devices[0] if self.devices else ""

    @property
    def size(self) -> int:
        """The devices that count against the tenant, those on other machines included."""
        return 1 if self.kind == "cpu" else self.processes

    @property
    def urgency(self) -> tuple[bool, int, bool]:
        return not self.goes_first, -self.run.priority, not self.has_preempted

    @property
    def turn(self) -> tuple[int, bool]:
        """A run's other jobs come before its training, which may be about to wait for one of them."""
        return self.ticket, self.evict is not None

    @property
    def seconds_left(self) -> float:
        """For how long the claim will use its devices; infinite if that is not known."""
        run = self.run
        if not self.evict or self.is_leaving:
            return 0
        step_seconds = run.last_step.seconds or run.estimate.step_seconds
        steps = run.total_steps or run.spec.steps
        training = step_seconds * (steps - run.step) if steps else run.estimate.run_seconds
        is_known = step_seconds and run.state != RUN_STATE_PAUSED
        return max(0, min(training if is_known else math.inf, self.tenant.max_run_time - run.run_seconds))


class Line:
    """The waiting claims of one kind, by priority. Among equals, the tenant that has had the least goes first."""

    def __init__(self, waiting: Iterable[Claim], holders: Iterable[Claim], usage: Mapping[str, float]) -> None:
        """`usage` has each tenant's recent device seconds."""
        self.held, self._usage = Counter[str](), dict(usage)
        for claim in holders:
            self.held[claim.tenant.name] += claim.size
        self._queues: dict[str, deque[Claim]] = {}
        for claim in sorted(waiting, key=lambda claim: (claim.urgency, claim.turn)):
            self._queues.setdefault(claim.tenant.name, deque()).append(claim)

    def head(self, *, within_limits: bool = True) -> Claim | None:
        """A tenant that is at its limit of devices is passed over, and keeps no other tenant waiting."""
        heads = (queue[0] for queue in self._queues.values() if queue)
        return min((each for each in heads if not within_limits or self.excess(each) <= 0), key=self.rank, default=None)

    def first_of(self, tenant: Tenant) -> Claim:
        return self._queues[tenant.name][0]

    def rank(self, claim: Claim) -> tuple[object, ...]:
        name = claim.tenant.name
        return claim.urgency, self.held[name], self._usage.get(name, 0), claim.turn

    def excess(self, claim: Claim) -> float:
        """How far the claim would take its tenant over its limit. One that can never fit fails when it starts."""
        held = self.held[claim.tenant.name]
        return held + claim.size - claim.tenant.max_devices if held else 0

    def start(self, claim: Claim) -> None:
        """`claim` must be the head."""
        self._queues[claim.tenant.name].popleft()
        self.held[claim.tenant.name] += claim.size

    def finish(self, claim: Claim) -> None:
        self.held[claim.tenant.name] -= claim.size

    def pass_time(self, seconds: float) -> None:
        for name, devices in (+self.held).items():
            self._usage[name] = self._usage.get(name, 0) + seconds * devices
