"""Shared by both demos: a folder, a real daemon, and commands that are printed as they are run."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import click

from tunerd.client.private_daemon import private_daemon, server_command
from tunerd.errors import FailedError, RefusedError

MARKER, SHEET = ".tunerd-demo", Path("contact-sheet.png")
Tunerd = Callable[[str], None]  # Prints a command line and runs it.


@dataclass(frozen=True)
class Tour:
    builder: str  # The module that writes the data into the folder that it is given.
    building: str  # The message shown while `builder` runs.
    specs: Mapping[str, str]
    folders: tuple[str, ...]  # The folders that the demo creates, and that a second demo replaces.
    script: Callable[[Tunerd], None]  # Runs in the demo's folder, and leaves `SHEET` there.


def run_tour(tour: Tour, output: Path, run_command: Callable[[list[str]], object]) -> None:
    def tunerd(line: str) -> None:
        click.secho(f"$ tunerd {line}", bold=True)
        run_command(shlex.split(line))

    started = time.monotonic()
    names = ("state", "images", SHEET.name, *tour.specs, *tour.folders)
    with _demo_folder(output, names), private_daemon(output.absolute() / "state") as address:
        os.environ["TUNERD_SERVER"] = address
        say(f"{tour.building} in {output}")
        _build(tour, output)
        with contextlib.chdir(output):
            tour.script(tunerd)
    say(f"Done in {time.monotonic() - started:.0f} s. Look at {output / SHEET}")
    click.echo(f"To try the commands yourself, go to {output} and start the daemon: tunerd serve --state-dir state")


def say(text: str) -> None:
    click.secho(f"\n# {text}", fg="cyan")


@contextlib.contextmanager
def _demo_folder(output: Path, names: tuple[str, ...]) -> Iterator[None]:
    """Removes an earlier demo's files under `names`. Refuses if any file there was added or edited since."""
    output.mkdir(parents=True, exist_ok=True)
    marker = output / MARKER
    if any(output.iterdir()) and not marker.exists():
        raise RefusedError(f"{output} has files that are not from a demo. Give --output a new or empty folder.")
    left = json.loads(marker.read_text() or "{}") if marker.exists() else {}
    if changed := [name for name, stamp in _stamps(output, names).items() if left.get(name) != stamp]:
        raise RefusedError(f"{output / changed[0]} has been changed. Remove {output}, or give another --output.")
    for name in names:
        shutil.rmtree(output / name, ignore_errors=True)
    marker.touch()
    try:
        yield
    finally:
        marker.write_text(json.dumps(left | _stamps(output, names)))


def _stamps(output: Path, names: tuple[str, ...]) -> dict[str, str]:
    files = (path for name in names for path in (output / name, *(output / name).rglob("*")) if path.is_file())
    return {path.relative_to(output).as_posix(): f"{path.stat().st_size} {path.stat().st_mtime_ns}" for path in files}


def _build(tour: Tour, output: Path) -> None:
    for name, text in tour.specs.items():
        (output / name).write_text(text)
    built = subprocess.run([*server_command(tour.builder), output], capture_output=True, text=True)
    if built.returncode:
        raise FailedError(f"The demo's data could not be built:\n{built.stderr}")
