"""The commands that read from the daemon: status, events, logs and results."""

import codecs
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from tunerd.cli import formats, options
from tunerd.cli.progress import checking, display, following, uploaded
from tunerd.client.client import STATES, Client
from tunerd.client.downloads import is_one_file
from tunerd.client.handles import RunHandle
from tunerd.client.output_folders import NamedRun
from tunerd.client.private_daemon import named_or_private
from tunerd.report.files import write_report
from tunerd.report.run_data import RunData
from tunerd_proto.dataset_files import URL
from tunerd_proto.text import describe, inert
from tunerd_proto.v1 import (
    Artifact,
    ListArtifactsResponse,
    ListRunsResponse,
    RunSpec,
)


@click.command()
@options.with_client
def capabilities(client: Client, as_json: bool) -> None:
    """Show the daemon's devices and what runs on them.

    \b
    tunerd capabilities --server trainer:50051
    """
    found = client.capabilities()
    formats.show(found, as_json, formats.capability_report(found))


@click.command()
@options.with_spec
@options.with_client
@click.option(
    "--assume-device", default="", metavar="NAME", help="Check for this device, such as rtx4090, a100-40g or m1."
)
@options.upload_option
def check(client: Client, spec: RunSpec, upload: bool, assume_device: str, as_json: bool) -> None:
    """Check a spec without starting it. Print its memory estimate, and the spec with its defaults.

    With --assume-device and no daemon named or running, a private one is started.

    \b
    tunerd check spec.yaml --assume-device rtx4090
    """
    with named_or_private(client) if assume_device else nullcontext(client) as daemon:
        spec = uploaded(daemon, spec) if upload else spec
        with checking():
            checked = daemon.check(spec, assume_device=assume_device)
    warnings = (f"Warning: {describe(warning, multiline=True)}" for warning in checked.warnings)
    for note in (*warnings, *checked.skipped_checks):
        click.echo(note, err=True)
    formats.show(checked, as_json, formats.check_report(checked))


@click.command("list")
@options.with_client
@options.label_option("List only the runs with this label; repeatable.")
@click.option(
    "--state",
    "states",
    multiple=True,
    type=click.Choice(list(STATES), case_sensitive=False),
    help="List only the runs in this state; repeatable.",
)
@click.option("--tenant", default="", metavar="NAME", help="For the admin: list only this tenant's runs.")
@click.option("--quiet", "-q", is_flag=True, help="Print only the ids.")
def list_runs(
    client: Client, labels: dict[str, str], states: tuple[str, ...], tenant: str, quiet: bool, as_json: bool
) -> None:
    """List the runs, newest first.

    \b
    tunerd list --label sweep=rates --state succeeded
    """
    found = ListRunsResponse(runs=client.list(labels=labels, states=states, tenant=tenant))
    if quiet and not as_json:
        click.echo("".join(f"{run.id}\n" for run in found.runs), nl=False)
    else:
        formats.show(found, as_json, formats.run_table(found.runs))


@click.command()
@options.with_run_or_folder
def status(named: NamedRun, as_json: bool) -> None:
    """Show one run. ID may be the output folder of `train`.

    \b
    tunerd status fox
    """
    found = named.handle.status()
    formats.show(found, as_json, formats.run_details(found))


@click.command()
@options.with_run
@click.option(
    "--after", type=click.IntRange(0, 2**62), default=0, metavar="SEQUENCE", help="Skip the events up to this one."
)
@options.timeout_option
def watch(run: RunHandle, after: int, timeout: float | None, as_json: bool) -> None:
    """Show a run's events until it ends. With --json, every event is one line.

    \b
    tunerd watch fox --json --after 120
    """
    if as_json:
        for event in run.watch(after=after, timeout=timeout):
            click.echo(formats.to_json(event, indent=None))
    else:
        with display(run, sys.stdout) as screen:
            for event in run.watch(after=after, timeout=timeout):
                screen.show(event)
    run.wait()


@click.command()
@options.with_run_or_folder
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the run ends.")
def logs(named: NamedRun, follow: bool, as_json: bool) -> None:
    """Print a run's log: its events, and everything that its processes printed. ID may be the output folder of `train`.

    \b
    tunerd logs fox --follow
    """
    if as_json:
        raise click.UsageError("A log is plain text. For events as JSON, use: tunerd watch --json")
    for text in codecs.iterdecode(named.handle.logs(follow=follow and named.can_advance), "utf-8", "replace"):
        click.echo(inert(text), nl=False)


@click.command()
@options.with_run_or_folder
@click.argument("target", metavar="FOLDER", type=click.Path())
@options.kept_step_option("The kept step to export: a number, best or last. Default: the run's result.")
@click.option(
    "--format",
    type=click.Choice(["auto", "diffusers", "kohya"]),
    help="The key format of an adapter file. auto covers both diffusers and ComfyUI.",
)
@click.option("--dtype", type=click.Choice(["fp32", "fp16", "bf16"]), help="The dtype of the exported weights.")
@click.option("--ema/--no-ema", default=None, help="Export the EMA weights, or the trained weights.")
@click.option("--images", is_flag=True, help="Fetch all the validation images instead.")
@options.force_option
def download(
    named: NamedRun, target: str, step: int | str | None, images: bool, force: bool, as_json: bool, **settings: Any
) -> None:
    """Save a run's result in FOLDER: a LoRA file, a ControlNet or a whole diffusers pipeline, and a model card.

    If FOLDER is s3://BUCKET/PREFIX or hf://OWNER/REPO, the daemon writes it there. If it is NAME.safetensors, a LoRA
    is saved as that file. The spec's `export` gives the defaults. ID may be the output folder of `train`.

    \b
    tunerd download fox out --dtype fp16
    """
    run, settings = named.handle, {name: value for name, value in settings.items() if value is not None}
    if images and (step is not None or settings):
        raise click.UsageError("--images fetches the images of every step, so it takes no --step and no format.")
    which = step if isinstance(step, str) else ""
    step = run.checkpoint_step(which) if which else step
    if URL.match(target):
        if images:
            raise click.UsageError("--images needs a folder on this machine, not a URL.")
        with following(run):
            export = run.export_to(target, step=step, force=force, **settings)
        formats.show(export, as_json, f"Saved step {export.step} in {target}")
        return
    folder = Path(target)
    if folder.is_file() and (images or not is_one_file(folder)):
        raise click.UsageError(f"{folder} is a file, and not a folder. Give a folder to save in.")
    with following(run) as screen:
        if images:
            paths = run.save_images(folder, force=force)
        else:
            paths = run.download(folder, step=step, on_bytes=screen.transfer, force=force, **settings)
    codes = set() if images else {problem.code for problem in run.status().problems}
    if settings.get("ema") and not run.status().spec.ema.decay:
        click.echo(f"Warning: run {run.id} has no EMA, so these are its trained weights.", err=True)
    if "GATE_MISSED" in codes:
        click.echo(f"Warning: run {run.id} missed a quality gate.", err=True)
    if "NOT_FINITE" in codes:
        click.echo(f"Warning: run {run.id} diverged, so these weights may be ruined.", err=True)
    if which:
        click.echo(f"The {which} step is {step}.", err=True)
    formats.show(_saved(paths), as_json, formats.saved_line(paths, folder))


@click.command()
@options.with_run_or_folder
@click.option("--output", type=options.FOLDER, help="The folder for both files. Default: ./ID-report.")
@click.option("--force", is_flag=True, help="Overwrite files that were edited, or that tunerd did not write.")
def report(named: NamedRun, output: Path | None, force: bool, as_json: bool) -> None:
    """Write report.html, a self-contained page, and summary.md, for a CI job's summary.

    ID may be the output folder of `train`.

    \b
    tunerd report fox --output report
    """
    paths = write_report(RunData(named.name, named.handle), output or Path(f"{named.stem}-report"), force=force)
    formats.show(_saved(paths), as_json, f"Saved {' and '.join(map(str, paths))}")


def _saved(paths: list[Path]) -> ListArtifactsResponse:
    return ListArtifactsResponse(artifacts=[Artifact(name=str(path), size_bytes=path.stat().st_size) for path in paths])


COMMANDS = (capabilities, check, list_runs, status, watch, logs, download, report)
