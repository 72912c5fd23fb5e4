"""The commands for the daemon's admin."""

import os
import sys
from pathlib import Path

import click

from tunerd.cli import formats, options
from tunerd.client.client import Client
from tunerd.client.private_daemon import server_command
from tunerd_proto.text import counted
from tunerd_proto.units import format_bytes
from tunerd_proto.v1 import Artifact


@click.command()
@options.with_client
@click.option("--undo", is_flag=True, help="End the drain, so that the runs go on.")
@options.reason_option
@options.timeout_option
def drain(client: Client, undo: bool, reason: str, timeout: float | None, as_json: bool) -> None:
    """Save and stop every run for maintenance. Returns once no device is in use.

    The runs wait in the queue, also over a restart, until the drain is undone. New runs are accepted, and wait too.

    \b
    tunerd drain --reason "driver upgrade"
    tunerd drain --undo
    """
    result = client.drain(undo=undo, reason=reason, timeout=timeout)
    runs = counted(result.active_runs, "run")
    drained = f"Drained: no device is in use, with {runs} waiting. To go on: tunerd drain --undo"
    formats.show(result, as_json, f"No longer drained, with {runs} to train." if undo else drained)


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@options.with_client
@click.option("--force", is_flag=True, help="Replace FILE if it exists, once the new backup is complete.")
def backup(client: Client, file: Path, force: bool, as_json: bool) -> None:
    """Save every tenant's runs, checkpoints, results and uploads in FILE, a tar archive. The runs keep training.

    The cache, the models and the datasets on disk or S3 are left out. `tunerd restore` reads FILE.

    \b
    tunerd backup tunerd.tar
    """
    if str(file) == "-":
        raise click.UsageError("A backup needs a file, since it starts again if the daemon restarts. Give its name.")
    size = client.backup(file, force=force).stat().st_size
    formats.show(Artifact(name=str(file), size_bytes=size), as_json, f"Saved {file} ({format_bytes(size)})")


@click.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def restore(flags: tuple[str, ...]) -> None:
    """Make a state folder from a backup."""
    os.execv(sys.executable, [*server_command("tunerd_server.restore"), *flags])


COMMANDS = (drain, backup, restore)
