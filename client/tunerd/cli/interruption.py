"""Lets a CI job that is cancelled take its run with it."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from tunerd.errors import RefusedError, TimedOutError
from tunerd.handles import RunHandle

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def cancelling(run: RunHandle) -> Iterator[None]:
    for number in SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    except (KeyboardInterrupt, TimedOutError):
        for number in SIGNALS:  # A runner follows one signal with another.
            signal.signal(number, signal.SIG_IGN)
        with suppress(RefusedError):  # It has ended, or was never made.
            run.cancel()
            click.echo(f"Cancelled {run.id}.", err=True)
        raise
