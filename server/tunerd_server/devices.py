"""The queue for devices."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tunerd_proto.v1.capabilities_pb2 import Device

Rank = tuple[int, ...]


@dataclass(eq=False)
class Claim:
    kind: str
    rank: Rank  # The lowest is served first.
    device: str = ""
    users: int = 0
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class DevicePool:
    def __init__(self) -> None:
        self._devices: list[Device] = []
        self._claims: list[Claim] = []

    def add(self, devices: Iterable[Device]) -> None:
        self._devices += devices
        self._grant()

    @contextmanager
    def use(self, claim: Claim) -> Iterator[Claim]:
        """Queues the claim, or joins it. It keeps its place, or its device, until its last user leaves."""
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

    def _grant(self) -> None:
        taken = {claim.device for claim in self._claims}
        for device in self._devices:
            waiting = [claim for claim in self._claims if claim.kind == device.kind and not claim.device]
            if waiting and device.id not in taken:
                first = min(waiting, key=lambda claim: claim.rank)
                first.device = device.id
                first.granted.set()
