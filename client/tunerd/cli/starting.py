"""The command that starts a run on a daemon."""

import time
from contextlib import nullcontext
from pathlib import Path

import click

from tunerd.cli import formats
from tunerd.cli.interruption import LEASE_SECONDS, cancelling
from tunerd.cli.options import (
    cancel_option,
    keep_data_option,
    label_option,
    priority_option,
    reason_option,
    set_option,
    timeout_option,
    upload_option,
    with_client,
)
from tunerd.cli.progress import checking, following, uploaded
from tunerd.client.client import Client
from tunerd.client.handles import RunHandle
from tunerd.errors import RefusedError, TimedOutError
from tunerd.spec.loading import load_spec
from tunerd_proto.text import inert
from tunerd_proto.v1 import RUN_STATE_CANCELLED, RUN_STATE_FAILED, RUN_STATE_PAUSED, Problem, RunSpec

BUSY_SECONDS = 1

Origin = tuple[str, int | str]


def _origin(text: str) -> Origin:
    run_id, _, step = text.partition("@")
    if not run_id or not (step in ("best", "last") or (step.isdecimal() and len(step) <= 9)):
        raise ValueError(f"{text!r} is not RUN@STEP, such as fox@500, fox@best or fox@last.")
    return run_id, int(step) if step.isdecimal() else step


@click.command()
@click.argument("spec_file", metavar="[SPEC]", required=False, type=click.Path(path_type=Path))
@set_option
@upload_option
@with_client
@click.option("--id", "run_id", default="", metavar="ID", help="A name for the run. Default: a random one.")
@click.option(
    "--from",
    "origin",
    type=_origin,
    metavar="RUN@STEP",
    help="Begin at this kept step, by default with its spec. STEP may be best or last.",
)
@keep_data_option
@priority_option
@click.option("--preempt", is_flag=True, help="If no device is free, pause runs of lower priority. They resume later.")
@reason_option
@label_option("A label for `list`, `wait`, `compare` and others to select the run by; repeatable.")
@click.option("--paused", is_flag=True, help="Create the run paused, to schedule changes before its first step.")
@click.option("--wait", is_flag=True, help="Show progress until the run ends.")
@timeout_option
@cancel_option
def start(
    client: Client,
    spec_file: Path | None,
    overrides: tuple[str, ...],
    run_id: str,
    origin: Origin | None,
    keep_data: bool,
    upload: bool,
    priority: int,
    preempt: bool,
    reason: str,
    labels: dict[str, str],
    paused: bool,
    wait: bool,
    timeout: float | None,
    cancel_on_exit: bool,
    as_json: bool,
) -> None:
    """Check a spec, queue its run, and print the run's id.

    With --wait and an existing --id, the command follows that run if the spec and data match, so it is safe to retry.

    \b
    tunerd start spec.yaml --id fox --set steps=500
    tunerd start --from fox@500 --set optimizer.name=lion
    """
    if not spec_file and not origin:
        raise click.UsageError("Give a SPEC file, or --from RUN@STEP.")
    if (cancel_on_exit or timeout is not None) and not wait:
        raise click.UsageError("--cancel-on-exit and --timeout need --wait.")
    if keep_data and not origin:
        raise click.UsageError("--keep-data needs --from.")
    if upload and not spec_file:
        raise click.UsageError("--upload needs a SPEC file, which names the folders on this machine.")
    parent = client.run(origin[0] if origin else "")
    spec = load_spec(spec_file or parent.written_spec(parent.checkpoint_step(origin[1] if origin else 0)), overrides)
    spec = uploaded(client, spec) if upload else spec
    seen = 0
    with checking():
        try:
            run = client.start(
                spec,
                id=run_id,
                # The daemon creates the run even if this command dies during the check. A paused run takes no device.
                paused=paused or cancel_on_exit,
                priority=priority,
                preempt=preempt,
                reason=reason,
                labels=labels,
                origin=origin,
                keep_data=keep_data,
                lease_seconds=LEASE_SECONDS if cancel_on_exit else 0,
            )
        except RefusedError as error:
            if not wait:
                raise
            run = _attach(client.run(run_id), spec, origin, error)
            if not keep_data:
                _require_same_data(run)
            click.echo(
                f"Run {run.id} already exists with this spec. Following it instead of starting it again.", err=True
            )
            if (status := run.status()).state == RUN_STATE_FAILED:
                seen = status.last_sequence
                run.resume()
    with cancelling(run) if cancel_on_exit else nullcontext():
        if cancel_on_exit and not paused and run.status().state == RUN_STATE_PAUSED:
            run.resume()
        if not as_json:
            click.echo(run.id)
        if (status := run.status()).HasField("queue"):
            click.echo(inert(formats.run_line(status)), err=True)
        if wait:
            with following(run, after=seen):
                _wait(run, timeout)
    if as_json:
        click.echo(formats.to_json(run.status()))


def _attach(run: RunHandle, spec: RunSpec, origin: Origin | None, refusal: RefusedError) -> RunHandle:
    """Returns the existing run if an identical command created it. Raises otherwise."""
    if [problem.code for problem in refusal.problems] != ["RUN_EXISTS"]:
        raise refusal
    theirs, ours = (formats.to_dict(each) for each in (run.written_spec(), spec))
    if changed := [key for key in theirs | ours if theirs.get(key) != ours.get(key)]:
        raise _exists(run, f"its spec or its uploaded files differ in: {', '.join(changed)}")
    parent, step = origin or ("", 0)
    status = run.status()
    if status.origin.run_id != parent or (isinstance(step, int) and status.origin.step != step):
        raise refusal
    if status.state == RUN_STATE_CANCELLED:
        raise _exists(run, "it was cancelled", f"continue it with --from {run.id}@last" if status.checkpoints else "")
    return run


def _require_same_data(run: RunHandle) -> None:
    changes = run.compare_data()
    if summary := changes.summary or ("the files of validation.datasets" if changes.held_out_differs else ""):
        raise _exists(run, f"its data has changed since: {summary}")


def _exists(run: RunHandle, why: str, other_way: str = "") -> RefusedError:
    reason = f"There is already a run named {run.id!r}, and {why}."
    fix = f"Choose another id; you can then {other_way}" if other_way else "Choose another id."
    return RefusedError(problems=[Problem(code="RUN_EXISTS", reason=reason, fix=fix)])


def _wait(run: RunHandle, timeout: float | None) -> None:
    """Retries on TOO_MANY_STREAMS: the run has started, so that error must not look like a refusal of the run."""
    deadline = None if timeout is None else time.monotonic() + timeout
    while True:
        try:
            run.wait(timeout=timeout)
            return
        except RefusedError as error:
            if [problem.code for problem in error.problems] != ["TOO_MANY_STREAMS"]:
                raise
        time.sleep(BUSY_SECONDS)
        if deadline and (timeout := deadline - time.monotonic()) <= 0:
            raise TimedOutError(f"Gave up waiting for run {run.id}.")


COMMANDS = (start,)
