"""The commands that start and steer runs."""

from contextlib import suppress
from pathlib import Path

import click
from google.protobuf.empty_pb2 import Empty

from tunerd.cli import formats
from tunerd.cli.options import FOLDER, STEP, timeout_option, with_client, with_run, with_spec
from tunerd.cli.progress import checking, following
from tunerd.client import Client
from tunerd.errors import TimedOutError
from tunerd.handles import OperationHandle, RunHandle
from tunerd_proto.v1.operation_pb2 import OPERATION_STATE_SUCCEEDED, Operation
from tunerd_proto.v1.run_pb2 import RUN_STATE_FAILED, RUN_STATE_RUNNING
from tunerd_proto.v1.spec_pb2 import RunSpec


@click.command()
@with_spec
@with_client
@click.option("--id", "run_id", default="", metavar="ID", help="A name for the run. Default: a random one.")
@click.option("--paused", is_flag=True, help="Create it paused, to schedule changes before its first step.")
@click.option("--wait", is_flag=True, help="Show progress until it ends.")
def start(client: Client, spec: RunSpec, run_id: str, paused: bool, wait: bool, as_json: bool) -> None:
    """Check a spec, queue its run, and print the run's id."""
    with checking():
        run = client.start(spec, id=run_id, paused=paused)
    if not as_json:
        click.echo(run.id)
    if wait:
        with following(run, after=0):
            run.wait()
    if as_json:
        click.echo(formats.to_json(run.status()))


@click.command()
@with_run
@timeout_option
def pause(run: RunHandle, timeout: float | None, as_json: bool) -> None:
    """Save a run and free its device."""
    paused = run.pause(timeout=timeout)
    formats.show(paused, as_json, formats.run_line(paused))


@click.command()
@with_run
def resume(run: RunHandle, as_json: bool) -> None:
    """Queue a paused or failed run again, from its newest checkpoint."""
    resumed = run.resume()
    formats.show(resumed, as_json, formats.run_line(resumed))


@click.command()
@with_run
def cancel(run: RunHandle, as_json: bool) -> None:
    """Stop a run for good. Its checkpoints stay."""
    cancelled = run.cancel()
    formats.show(cancelled, as_json, formats.run_line(cancelled))


@click.command()
@with_run
def delete(run: RunHandle, as_json: bool) -> None:
    """Remove a run that is paused or has ended, with its checkpoints, images and exports."""
    run.delete()
    formats.show(Empty(), as_json, f"Deleted {run.id}.")


@click.command()
@with_run
@timeout_option
def checkpoint(run: RunHandle, timeout: float | None, as_json: bool) -> None:
    """Save a run now. It keeps training."""
    saved = run.checkpoint(timeout=timeout)
    formats.show(saved, as_json, f"Saved step {saved.step}.")


@click.command()
@with_run
@with_spec
@click.option(
    "--at-step", type=STEP, metavar="N", help="Switch once N steps are done, and return when that is accepted."
)
@click.option("--wait", is_flag=True, help="Return only once the run trains on the new data.")
def swap(run: RunHandle, spec: RunSpec, at_step: int | None, wait: bool, as_json: bool) -> None:
    """Switch a run to the datasets in SPEC, which may hold only `datasets:`.

    The run trains on while they are prepared. If that fails, it keeps its data.
    """
    with following(run):
        operation = run.swap(spec, at_step=at_step)
        found = operation.status() if at_step is not None and not wait else _settled(run, operation, wait)
    if found.HasField("revision"):
        tense = "trains" if found.state == OPERATION_STATE_SUCCEEDED else "will train"
        text = f"{run.id} {tense} on dataset revision {found.revision.number} from step {found.revision.first_step}."
    else:
        text = f"Accepted: {run.id} will switch at step {at_step}."
    formats.show(found, as_json, text)


@click.command()
@with_run
@click.option("--prompt", "prompts", multiple=True, help="A prompt to draw; repeat it for more. Default: the spec's.")
@click.option("--output", type=FOLDER, help="Where to save the images. Default: ./ID-step-N.")
@timeout_option
def validate(
    run: RunHandle, prompts: tuple[str, ...], output: Path | None, timeout: float | None, as_json: bool
) -> None:
    """Draw images from a run's current weights, and save them."""
    with following(run):
        validation = run.validate(prompts, timeout=timeout)
    output = output or Path(f"{run.id}-step-{validation.step}")
    formats.show(validation, as_json, formats.saved_line(run.save_images(output, validation), output))


def _settled(run: RunHandle, operation: OperationHandle, until_applied: bool) -> Operation:
    """A run that is not training would keep us waiting, so then it is enough that the change is ready."""
    found = operation.wait(applied=False)
    while found.state != OPERATION_STATE_SUCCEEDED:
        state = run.status().state
        if state == RUN_STATE_FAILED and until_applied:
            run.wait()  # Raises, with the causes.
        if state != RUN_STATE_RUNNING and not until_applied:
            return operation.wait(applied=False)
        with suppress(TimedOutError):
            found = operation.wait(timeout=1)
    return found


COMMANDS = (start, pause, resume, cancel, delete, checkpoint, swap, validate)
