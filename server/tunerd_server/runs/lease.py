"""A run's lease: a timer that its client must keep renewing, or the run is cancelled."""

import asyncio
from collections.abc import Callable

from tunerd_server.runs.ledger import Ledger
from tunerd_server.runs.states import ENDED
from tunerd_trainer.problems import refusal

MAX_LEASE_SECONDS = 24 * 3600


def require_lease_length(seconds: float, field: str) -> None:
    if not 0 <= seconds <= MAX_LEASE_SECONDS:
        raise refusal("OUT_OF_RANGE", f"A lease must be from 0 to {MAX_LEASE_SECONDS:,} seconds.", field=field)


class Lease:
    """Only the length is stored. A restart resets the timer, since the client could not renew in the meantime."""

    def __init__(self, ledger: Ledger, on_expiry: Callable[[], None]) -> None:
        self._ledger, self._on_expiry = ledger, on_expiry
        self._timer: asyncio.TimerHandle | None = None

    def renew(self, seconds: float) -> None:
        """With 0 seconds, removes the lease."""
        self.stop()
        if self._ledger.run.state in ENDED:
            return
        if seconds != self._ledger.record.lease_seconds:
            with self._ledger.change():
                self._ledger.record.lease_seconds = seconds
        if seconds:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._expire)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _expire(self) -> None:
        if self._ledger.record.lease_seconds:  # The run's end clears it.
            self._on_expiry()
