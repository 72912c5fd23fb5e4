"""The command that waits for runs."""

import time
from collections.abc import Sequence
from contextlib import nullcontext

import click

from tunerd.cli import formats, options
from tunerd.cli.interruption import cancelling
from tunerd.cli.progress import following
from tunerd.client.handles import RunHandle
from tunerd.errors import FailedError, GateError, TimedOutError
from tunerd_proto.text import inert
from tunerd_proto.v1 import RUN_STATE_PAUSED, RUN_STATE_QUEUED, ListRunsResponse


@click.command()
@options.with_runs
@click.option("--step", type=options.STEP, metavar="N", help="Wait only until N steps are done.")
@options.timeout_option
@options.cancel_option
def wait(
    runs: list[RunHandle],
    labels: dict[str, str],
    step: int | None,
    timeout: float | None,
    cancel_on_exit: bool,
    as_json: bool,
) -> None:
    """Wait until runs have ended. The exit code is 1 if one fails or is cancelled, or else 3 if one misses a gate.

    \b
    tunerd wait fox --step 100 --timeout 600
    tunerd wait --label sweep=rates
    """
    for run in runs[1:]:
        run.status()  # Fail on a wrong id now, and not once the runs before it have ended.
    with cancelling(*runs) if cancel_on_exit else nullcontext():
        failures = wait_for_each(runs, step=step, timeout=timeout)
    is_one = len(runs) == 1 and not labels
    if is_one and failures:
        raise failures[0]
    found = [run.status() for run in runs]
    formats.show(found[0] if is_one else ListRunsResponse(runs=found), as_json, "\n".join(map(formats.run_line, found)))
    if failures:
        raise joined(failures)


def wait_for_each(
    runs: Sequence[RunHandle], *, step: int | None = None, timeout: float | None = None
) -> list[FailedError]:
    """Shows each run's progress in turn. Returns the errors of those that did not succeed, or reach `step`."""
    failures, deadline = [], time.monotonic() + (timeout or 0)
    for run in runs:
        try:
            with following(run):
                found = run.status()
                why = f"The run is waiting for `tunerd resume {run.id}`." if found.state == RUN_STATE_PAUSED else ""
                if why or found.state == RUN_STATE_QUEUED or (runs[1:] and not found.HasField("end_time")):
                    click.echo(inert(f"{formats.run_line(found)} {why}".strip()), err=True)
                run.wait(step=step, timeout=None if timeout is None else max(deadline - time.monotonic(), 0.5))
        except FailedError as error:
            failures.append(error)
        except TimedOutError:
            raise TimedOutError(f"Gave up waiting for run {run.id} after {timeout:g} s.") from None
    return failures


def joined(failures: Sequence[FailedError]) -> FailedError:
    kind = GateError if all(isinstance(each, GateError) for each in failures) else FailedError
    return kind("\n".join(map(str, failures)))


COMMANDS = (wait,)
