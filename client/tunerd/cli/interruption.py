"""`--cancel-on-exit`: cancels the run when the CI job that started it is cancelled, killed or disconnected."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import click

from tunerd.client.handles import RunHandle
from tunerd.errors import RefusedError, TimedOutError, TunerdError

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
LEASE_SECONDS, RENEWAL_SECONDS = 60, 10


@contextmanager
def cancelling(*runs: RunHandle) -> Iterator[None]:
    """Cancels the runs on a signal or timeout. If this process is killed, the daemon does so when the leases end."""
    for number in SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        with _leased(runs):
            yield
    except (KeyboardInterrupt, TimedOutError):
        for number in SIGNALS:  # A CI runner sends a second signal soon after the first.
            signal.signal(number, signal.SIG_IGN)
        for run in reversed(runs):  # The queued ones first, so that none gets the freed device.
            with suppress(RefusedError):  # The run has ended, or was never created.
                run.cancel(reason="A command with --cancel-on-exit was stopped, or timed out.")
                click.echo(f"Cancelled {run.id}.", err=True)
        raise


@contextmanager
def _leased(runs: Sequence[RunHandle]) -> Iterator[None]:
    """Renews the runs' leases during the block, and releases them only if the block succeeds."""
    done = threading.Event()

    def renew() -> None:
        while not done.wait(RENEWAL_SECONDS):
            for run in runs:
                # The caller's own calls report the same error. A closed channel raises ValueError.
                with suppress(TunerdError, ValueError):
                    run.renew_lease(LEASE_SECONDS)

    for run in runs:
        run.renew_lease(LEASE_SECONDS)
    (renewing := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
    renewing.join()
    for run in runs:
        run.renew_lease(0)
