"""The commands that set a run's standing: its priority in the queue, and the pin that keeps it on disk."""

from collections.abc import Callable

import click

from tunerd.cli import formats, options
from tunerd.client.handles import RunHandle
from tunerd_proto.v1 import ListRunsResponse, Run


@click.command(context_settings={"ignore_unknown_options": True})  # So that -5 is a number, and not a flag.
@options.with_run
@click.argument("number", metavar="N", type=options.PRIORITY)
@click.option("--preempt/--no-preempt", default=None, help="Pause runs of lower priority, or not. Default: unchanged.")
@options.reason_option
def priority(run: RunHandle, number: int, preempt: bool | None, reason: str, as_json: bool) -> None:
    """Change a run's priority. Higher values get a device first.

    \b
    tunerd priority fox 100 --preempt
    """
    changed = run.set_priority(number, preempt=preempt, reason=reason)
    formats.show(changed, as_json, f"{run.id} has priority {formats.priority_of(changed)}. {formats.run_line(changed)}")


@click.command()
@options.with_runs
@options.reason_option
def pin(runs: list[RunHandle], labels: dict[str, str], reason: str, as_json: bool) -> None:
    """Keep runs from being deleted, by the daemon's retention or by `delete`.

    \b
    tunerd pin fox --reason "in production"
    """
    _for_each(runs, lambda run: run.pin(reason=reason), "Pinned", as_json, is_one=len(runs) == 1 and not labels)


@click.command()
@options.with_runs
@options.reason_option
def unpin(runs: list[RunHandle], labels: dict[str, str], reason: str, as_json: bool) -> None:
    """Undo `pin`. The daemon's retention may then delete the runs at once.

    \b
    tunerd unpin fox
    """
    _for_each(runs, lambda run: run.unpin(reason=reason), "Unpinned", as_json, is_one=len(runs) == 1 and not labels)


def _for_each(
    runs: list[RunHandle], change: Callable[[RunHandle], Run], done: str, as_json: bool, *, is_one: bool
) -> None:
    for run in runs[1:]:
        run.status()  # Fail on a wrong id before anything is changed.
    changed = list(map(change, runs))
    message = changed[0] if is_one else ListRunsResponse(runs=changed)
    formats.show(message, as_json, f"{done} {', '.join(run.id for run in runs)}.")


COMMANDS = (priority, pin, unpin)
