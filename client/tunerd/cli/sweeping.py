"""The command that starts a sweep."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import product

import click

from tunerd.cli import formats, options
from tunerd.cli.comparing import show_comparison
from tunerd.cli.interruption import cancelling
from tunerd.cli.progress import following, uploaded
from tunerd.cli.waiting import joined, wait_for_each
from tunerd.client import sweeps
from tunerd.client.client import Client
from tunerd.client.handles import RunHandle
from tunerd.errors import FailedError, RefusedError
from tunerd.report.comparison import compare
from tunerd.report.run_data import RunData
from tunerd_proto.text import inert, labels_text
from tunerd_proto.v1 import ListRunsResponse, RunSpec


@click.command()
@options.with_spec
@click.option(
    "--vary", "variations", multiple=True, required=True, metavar="KEY=A,B", help="The values of a key; repeatable."
)
@click.option("--id", "name", default="", metavar="NAME", help="The trials are NAME-1 and on. Default: a random name.")
@click.option(
    "--halve-at",
    "cuts",
    multiple=True,
    type=click.IntRange(1, 2**31 - 2),
    metavar="N",
    help="Rank the trials at step N, and cancel the worse half; repeatable. It implies --wait.",
)
@options.label_option("Another label for every trial; repeatable.")
@options.priority_option
@options.upload_option
@click.option("--wait", is_flag=True, help="Show progress until every trial has ended, and then compare them.")
@options.cancel_option
@options.with_client
def sweep(
    client: Client,
    spec: RunSpec,
    variations: tuple[str, ...],
    name: str,
    cuts: Sequence[int],
    labels: dict[str, str],
    priority: int,
    upload: bool,
    wait: bool,
    cancel_on_exit: bool,
    as_json: bool,
) -> None:
    """Start a run, labelled sweep=NAME, for each combination of values. All are checked before any starts.

    The same command again goes on with the sweep. With --wait, the exit code is 0 if any trial succeeds.

    \b
    tunerd sweep spec.yaml --vary optimizer.learning_rate=1e-4,3e-4,1e-3 --id rates --wait
    tunerd sweep spec.yaml --vary lora.rank=8,32 --vary batch_size=1,4 --halve-at 250
    """
    name, cuts, wait = name or f"sweep-{os.urandom(4).hex()}", sorted(set(cuts)), wait or bool(cuts)
    if cancel_on_exit and not wait:
        raise click.UsageError("--cancel-on-exit needs --wait.")
    if labels.get(sweeps.LABEL, name) != name:
        raise click.UsageError(f"The label {sweeps.LABEL} is the sweep's name. Give that as --id.")
    trials = sweeps.plan_trials(name, spec, variations)
    trials = [replace(trial, spec=uploaded(client, trial.spec)) for trial in trials] if upload else trials
    click.echo(f"Checking the {len(trials)} trials of sweep {name}.", err=True)
    sweeps.create_trials(client, name, new := sweeps.check_trials(client, name, trials, cuts), labels, priority)
    if len(new) < len(trials):
        click.echo(f"{len(trials) - len(new)} of them exist already, and go on from where they are.", err=True)
    runs = [client.run(trial.id) for trial in trials]
    for trial in trials:
        click.echo(inert(f"{trial.id}  {labels_text(trial.values)}"), err=wait or as_json)
    with cancelling(*runs) if cancel_on_exit else _saying_how_to_go_on(name, cuts):
        _run_rounds(runs, cuts)
        failures = wait_for_each(runs) if wait else []
    if wait:
        show_comparison(compare([RunData(run.id, run) for run in runs]), as_json)
    elif as_json:
        click.echo(formats.to_json(ListRunsResponse(runs=(run.status() for run in runs))))
    if len(failures) == len(runs):
        raise joined(failures)


def _run_rounds(runs: Sequence[RunHandle], cuts: Sequence[int]) -> None:
    """Resumes the trials, and halves them at each of the steps."""
    for step, run in product(cuts, runs):
        with suppress(RefusedError):  # The trial has ended, or ends before this step.
            sweeps.schedule_cut(run, step)
    sweeps.resume_trials(runs, waiting_at=cuts)
    for step in cuts:
        for run in (run for run in runs if not run.status().HasField("end_time")):
            click.echo(f"Training {run.id} to step {step}.", err=True)
            with following(run), suppress(FailedError, RefusedError):  # The trial ended before that step.
                sweeps.schedule_cut(run, step).wait()
        runs = sweeps.halve_at(runs, step, partial(click.echo, err=True))
        sweeps.resume_trials(runs, waiting_at=[each for each in cuts if each > step])


@contextmanager
def _saying_how_to_go_on(name: str, cuts: Sequence[int]) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        until = " until they are due to be halved" if cuts else ""
        click.echo(f"\nThe trials train on{until}. To go on, repeat this command with --id {name}.", err=True)
        raise


COMMANDS = (sweep,)
