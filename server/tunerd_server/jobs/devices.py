"""The queue for devices."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tunerd_proto.v1 import Machine
from tunerd_trainer.hardware.topology import slots

Rank = tuple[int, ...]


@dataclass(eq=False)
class Claim:
    kind: str
    rank: Rank  # The lowest is served first.
    processes: int = 1  # The claim gets one GPU for each process that runs on this machine.
    is_ready: bool = True  # If False, devices are only set aside for the claim, and one ahead of it can take them.
    devices: list[str] = field(default_factory=list)
    users: int = 0
    granted: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def device(self) -> str:
        return self.devices[0] if self.devices else ""


class DevicePool:
    def __init__(self) -> None:
        self._machine = Machine()
        self._claims: list[Claim] = []

    def add(self, machine: Machine) -> None:
        self._machine = machine
        self._grant()

    @contextmanager
    def use(self, claim: Claim) -> Iterator[Claim]:
        """Queues the claim, or shares it if it is queued. It keeps its place or devices until its last user leaves."""
        claim.users += 1
        if claim.users == 1:
            self._claims.append(claim)
            self._grant()
        try:
            yield claim
        finally:
            claim.users -= 1
            if not claim.users:
                self._claims.remove(claim)
                self._grant()

    def make_ready(self, claim: Claim) -> None:
        claim.is_ready = True
        self._grant()

    def _grant(self) -> None:
        """No claim passes an earlier one of its kind, or small runs could keep a large one waiting for ever."""
        taken, blocked = {device for claim in self._claims for device in claim.devices}, set()
        for claim in sorted((claim for claim in self._claims if not claim.devices), key=lambda claim: claim.rank):
            free = [each.id for each in self._machine.devices if each.kind == claim.kind and each.id not in taken]
            count = 1 if claim.kind == "cpu" else min(claim.processes, slots(self._machine, claim.kind))
            if claim.kind in blocked or not 0 < count <= len(free):
                blocked.add(claim.kind)
                continue
            taken.update(free[:count])
            if claim.is_ready:
                claim.devices = free[:count]
                claim.granted.set()
