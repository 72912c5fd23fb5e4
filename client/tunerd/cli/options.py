"""The arguments and options that commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tunerd.client.client import DEFAULT_SERVER, Client
from tunerd.client.output_folders import opened_runs
from tunerd.errors import NotFoundError
from tunerd.spec.loading import load_spec
from tunerd_proto.text import labels_text
from tunerd_proto.units import seconds
from tunerd_proto.v1 import Problem

Callback = Callable[..., None]

STEP = click.IntRange(0, 2**31 - 1)
PRIORITY = click.IntRange(-(10**6), 10**6)
FOLDER = click.Path(file_okay=False, path_type=Path)

SERVER_HELP = f"The daemon's address. Default: TUNERD_SERVER, or {DEFAULT_SERVER}. The token comes from TUNERD_TOKEN."


def _valid_text(text: str) -> str:
    return text.encode(errors="replace").decode()  # A terminal in another encoding gives bytes that are not UTF-8.


json_option = click.option("--json", "as_json", is_flag=True, help="Print the API's message as JSON.")
set_option = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Set a key, such as steps=500."
)
upload_option = click.option("--upload", is_flag=True, help="Upload the local dataset files that the daemon lacks.")
cancel_option = click.option(
    "--cancel-on-exit", is_flag=True, help="Cancel the run if this command is stopped, disconnected or timed out."
)
force_option = click.option("--force", is_flag=True, help="Overwrite files that were edited, or are another run's.")
keep_data_option = click.option(
    "--keep-data", is_flag=True, help="Train on the images and captions as last scanned, ignoring later changes."
)
at_step_option = click.option(
    "--at-step", type=STEP, metavar="N", help="Apply the change after N steps; return once it is accepted."
)
reason_option = click.option(
    "--reason", type=_valid_text, default="", metavar="TEXT", help="Why, for the run's status and the audit trail."
)
priority_option = click.option(
    "--priority", type=PRIORITY, default=0, metavar="N", help="Higher values get a device first."
)
timeout_option = click.option(
    "--timeout", type=seconds, metavar="TIME", help="Stop waiting after this long, such as 90s or 2h, with exit code 5."
)


def step_or_name(*names: str) -> Callable[[str], int | str]:
    """An option's type: a step's number, or one of `names`."""

    def step(text: str) -> int | str:
        if text not in names and not (text.isdecimal() and len(text) <= 9):
            raise ValueError(f"{text!r} is not a step's number, or one of: {', '.join(names)}.")
        return text if text in names else int(text)

    return step


def kept_step_option(help: str) -> Callable[[Callback], Callback]:
    return click.option("--step", type=step_or_name("best", "last"), metavar="STEP", help=help)


def label_option(help: str) -> Callable[[Callback], Callback]:
    """Passes `labels`, a dict."""

    def parsed(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
        labels: dict[str, str] = {}
        for key, equals, value in (text.partition("=") for text in texts):
            if not key or not equals or (key + value).encode(errors="replace").decode() != key + value:
                raise click.BadParameter(f"{key + equals + value!r} is not KEY=VALUE, such as team=vision.")
            if labels.setdefault(key, value) != value:
                raise click.BadParameter(f"{key} has two values, and a run has one for each key.")
        return labels

    return click.option("--label", "labels", multiple=True, metavar="KEY=VALUE", callback=parsed, help=help)


def with_client(callback: Callback) -> Callback:
    """Adds --server and --json, and passes `client`."""

    @click.option("--server", metavar="HOST:PORT", help=SERVER_HELP)
    @json_option
    @functools.wraps(callback)
    def connected(server: str | None, **arguments: Any) -> None:
        with Client(server) as client:
            callback(client=client, **arguments)

    return connected


def with_run(callback: Callback) -> Callback:
    """Adds the ID argument, and passes `run`."""

    @click.argument("run_id", metavar="ID")
    @with_client
    @functools.wraps(callback)
    def found(client: Client, run_id: str, **arguments: Any) -> None:
        callback(run=client.run(run_id), **arguments)

    return found


def with_run_or_folder(callback: Callback) -> Callback:
    """Adds the ID argument, which may also be the output folder of `train`, and passes `named`."""

    @click.argument("name", metavar="ID")
    @with_client
    @functools.wraps(callback)
    def found(client: Client, name: str, **arguments: Any) -> None:
        with opened_runs(client, [name]) as (named,):
            callback(named=named, **arguments)

    return found


def with_runs(callback: Callback) -> Callback:
    """Adds any number of IDs and --label. Passes `runs`, and `labels`, which is empty if the runs were named."""

    @click.argument("run_ids", metavar="ID...", nargs=-1)
    @label_option("In place of IDs: every run with this label; repeatable.")
    @with_client
    @functools.wraps(callback)
    def found(client: Client, run_ids: tuple[str, ...], labels: dict[str, str], **arguments: Any) -> None:
        if bool(run_ids) == bool(labels):
            raise click.UsageError("Give either the ids of runs, or --label KEY=VALUE.")
        runs = [client.run(run_id) for run_id in dict.fromkeys(run_ids or labelled(client, labels))]
        callback(runs=runs, labels=labels, **arguments)

    return found


def labelled(client: Client, labels: dict[str, str]) -> list[str]:
    """The ids of the runs with these labels, oldest first. Raises if there is none."""
    if not (run_ids := [run.id for run in client.list(labels=labels)]):
        reason, fix = f"No run has the labels {labels_text(labels)}.", "`tunerd list` shows the runs."
        raise NotFoundError(problems=[Problem(code="RUN_NOT_FOUND", reason=reason, fix=fix)])
    return run_ids[::-1]


def with_spec(callback: Callback) -> Callback:
    """Adds the SPEC argument and --set, and passes `spec`."""

    @click.argument("spec_file", metavar="SPEC", type=click.Path(path_type=Path))
    @set_option
    @functools.wraps(callback)
    def loaded(spec_file: Path, overrides: tuple[str, ...], **arguments: Any) -> None:
        callback(spec=load_spec(spec_file, overrides), **arguments)

    return loaded
