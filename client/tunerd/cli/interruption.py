"""Lets a CI job that is cancelled, killed or cut off take its run with it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from tunerd.client.handles import RunHandle
from tunerd.errors import RefusedError, TimedOutError, TunerdError

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
LEASE_SECONDS, RENEWAL_SECONDS = 60, 10


@contextmanager
def cancelling(run: RunHandle) -> Iterator[None]:
    """What this process cannot do itself, the daemon does when the run's lease runs out."""
    for number in SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        with _leased(run):
            yield
    except (KeyboardInterrupt, TimedOutError):
        for number in SIGNALS:  # A runner follows one signal with another.
            signal.signal(number, signal.SIG_IGN)
        with suppress(RefusedError):  # It has ended, or was never made.
            run.cancel()
            click.echo(f"Cancelled {run.id}.", err=True)
        raise


@contextmanager
def _leased(run: RunHandle) -> Iterator[None]:
    """The lease is ended only if the block succeeds."""
    done = threading.Event()

    def renew() -> None:
        while not done.wait(RENEWAL_SECONDS):
            # The block meets the same fault. A closed channel raises ValueError.
            with suppress(TunerdError, ValueError):
                run.renew_lease(LEASE_SECONDS)

    run.renew_lease(LEASE_SECONDS)
    (renewing := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
    renewing.join()
    run.renew_lease(0)
