"""How much each tenant has used the devices of late, which decides who is next among equal priorities."""

import time

HALF_LIFE_SECONDS = 24 * 3600


class Shares:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._as_of = time.monotonic()

    def add(self, tenant: str, device_seconds: float, age_seconds: float = 0) -> None:
        self.recent()
        self._seconds[tenant] = self._seconds.get(tenant, 0) + device_seconds * _weight(age_seconds)

    def recent(self) -> dict[str, float]:
        """Each tenant's device seconds, of which older ones count for less."""
        weight, self._as_of = _weight((now := time.monotonic()) - self._as_of), now
        self._seconds = {tenant: seconds * weight for tenant, seconds in self._seconds.items()}
        return self._seconds


def _weight(age_seconds: float) -> float:
    return float(0.5 ** (max(0, age_seconds) / HALF_LIFE_SECONDS))
