"""The queue for devices."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tunerd_proto.v1 import Machine
from tunerd_server.jobs.claims import Claim, Line
from tunerd_server.jobs.forecast import forecast
from tunerd_server.jobs.preemption import victims
from tunerd_server.jobs.shares import Shares
from tunerd_server.tenants.limits import time_limit_problem
from tunerd_trainer.hardware.topology import slots

FORECAST_REUSE = 1000  # While the queue stays as it is, a forecast is reused for this many times as long as it took.


class DevicePool:
    def __init__(self, on_use: Callable[[str, float], None] = lambda tenant, device_seconds: None) -> None:
        self.shares, self._on_use = Shares(), on_use
        self._machine = Machine()
        self._claims: list[Claim] = []
        self._charged_at = time.monotonic()
        self._drained, self._suspended = "", dict[str, str]()
        self._forecast: dict[Claim, tuple[int, float]] = {}
        self._forecast_at = self._forecast_until = 0.0
        self._changed = asyncio.Event()

    @property
    def is_drained(self) -> bool:
        return bool(self._drained)

    def add(self, machine: Machine) -> None:
        self._machine = machine
        self.reschedule()

    @contextmanager
    def use(self, claim: Claim) -> Iterator[Claim]:
        """Queues the claim, or shares it if it is queued. It keeps its place or devices until its last user leaves."""
        claim.users += 1
        if claim.users == 1:
            self._claims.append(claim)
            self.reschedule()
        try:
            yield claim
        finally:
            claim.users -= 1
            if not claim.users:
                self._charge()
                self._claims.remove(claim)
                self.reschedule()

    def make_ready(self, claim: Claim) -> None:
        claim.is_ready = True
        self.reschedule()

    def drain(self, why: str) -> None:
        """Evicts every run, and grants nothing more. An empty `why` ends the drain."""
        self._drained = why
        self.reschedule()

    def suspend(self, tenant: str, why: str) -> None:
        """Evicts the tenant's runs, and starts none of them. An empty `why` ends that."""
        if self._suspended.get(tenant, "") != why:
            self._suspended[tenant] = why
            self.reschedule()

    async def until_drained(self) -> None:
        """Also returns if the drain is ended first."""
        while self._drained and self.holders():
            await self._changed.wait()

    def holders(self, kind: str = "") -> list[Claim]:
        return [claim for claim in self._claims if claim.devices and kind in ("", claim.kind)]

    def why_stopped(self, claim: Claim) -> str:
        """Why the claim may have no device at present, whatever is free; or an empty string."""
        return self._drained or (self._suspended.get(claim.tenant.name, "") if claim.evict else "")

    def free_devices(self, kind: str) -> list[str]:
        taken = {device for claim in self.holders(kind) for device in claim.devices}
        return [each.id for each in self._machine.devices if each.kind == kind and each.id not in taken]

    def devices_for(self, claim: Claim) -> int:
        """How many of this machine's devices the claim takes; 0 if the machine has none of its kind."""
        return min(claim.size, slots(self._machine, claim.kind))

    def place_of(self, claim: Claim) -> tuple[int, float]:
        """A waiting claim's place among the runs that wait for its kind of device, and the seconds until its turn."""
        now = time.monotonic()
        if claim not in self._forecast or now > self._forecast_until:
            self._forecast = {}
            for kind in {each.kind for each in self._claims}:
                self._forecast |= self._places(kind)
            self._forecast_at, self._forecast_until = now, now + FORECAST_REUSE * (time.monotonic() - now)
        place, wait = self._forecast[claim]
        return place, max(0, wait - (now - self._forecast_at))

    def tick(self) -> None:
        """Call it every second or so. It counts the devices' time, and evicts the runs that may not keep theirs."""
        self._charge()
        for claim in self.holders():
            if problem := time_limit_problem(claim.tenant, claim.run):
                self._evict(claim, problem.reason)
            elif why := self.why_stopped(claim):
                self._evict(claim, why)

    def reschedule(self) -> None:
        """No claim passes an earlier one of its kind, or small runs could keep a large one waiting for ever."""
        self.tick()
        for kind in {claim.kind for claim in self._claims}:
            waiting = [claim for claim in self._waiting(kind) if not self.why_stopped(claim)]
            is_any_urgent = any(each.run.preempt or each.has_preempted for each in waiting)
            if not (free := self.free_devices(kind)) and not is_any_urgent:
                continue
            line = self._line(waiting)
            while (claim := line.head()) and 0 < (count := self.devices_for(claim)) <= len(free):
                line.start(claim)
                waiting.remove(claim)
                if claim.is_ready:
                    claim.devices = free[:count]
                    claim.granted.set()
                del free[:count]
            self._preempt(kind, waiting, line, len(free))
        self._forecast = {}
        self._changed.set()
        self._changed = asyncio.Event()

    def _preempt(self, kind: str, waiting: list[Claim], line: Line, free: int) -> None:
        """A run does not pre-empt while one of higher priority waits, since that one would get the device."""
        holders, head = self.holders(kind), line.head()
        for claim in waiting:
            claim.has_preempted = any(each.preempted_by is claim for each in holders)
        urgent = (each for each in waiting if each.run.preempt and each.evict and each.is_ready)
        for claim in sorted((each for each in urgent if not each.has_preempted), key=line.rank):
            if any(each and each.run.priority > claim.run.priority for each in (head, line.first_of(claim.tenant))):
                continue
            # A run that is being saved for a claim which no longer needs its devices will do for this one.
            unpromised = [each for each in holders if each.preempted_by and each.preempted_by not in waiting]
            available = [*unpromised, *(each for each in holders if not each.is_leaving)]
            for victim in victims(claim, available, self.devices_for(claim) - free, line.excess(claim)):
                claim.has_preempted, victim.preempted_by = True, claim
                who = f"run {claim.run.id}" if claim.tenant.name == victim.tenant.name else "another tenant's run"
                self._evict(victim, f"Pre-empted by {who}, of priority {claim.run.priority}.")

    def _places(self, kind: str) -> dict[Claim, tuple[int, float]]:
        """The runs that may have no device at present come last."""
        startable = self._line([each for each in self._waiting(kind) if not self.why_stopped(each)])
        stopped = self._line([each for each in self._waiting(kind) if self.why_stopped(each)])
        turns = [*forecast(startable, self.holders(kind), len(self.free_devices(kind)), self.devices_for)]
        turns += forecast(stopped, (), 0, self.devices_for)
        runs = ((claim, wait) for claim, wait in turns if claim.evict)
        return {claim: (place, wait) for place, (claim, wait) in enumerate(runs, 1)}

    def _evict(self, claim: Claim, why: str) -> None:
        if claim.evict and not claim.is_leaving:
            claim.is_leaving = True
            claim.evict(claim, why)

    def _charge(self) -> None:
        seconds, self._charged_at = (now := time.monotonic()) - self._charged_at, now
        for claim in self.holders():
            self.shares.add(claim.tenant.name, seconds * claim.size)
            self._on_use(claim.tenant.name, seconds * claim.size)
            if claim.evict:
                claim.run.run_seconds += seconds

    def _waiting(self, kind: str) -> list[Claim]:
        return [claim for claim in self._claims if claim.kind == kind and not claim.devices]

    def _line(self, waiting: list[Claim]) -> Line:
        return Line(waiting, self.holders(), self.shares.recent())
