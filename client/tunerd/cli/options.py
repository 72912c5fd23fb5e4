"""The arguments and options that commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tunerd.client.client import DEFAULT_SERVER, Client
from tunerd.spec.loading import load_spec
from tunerd_proto.units import seconds

Callback = Callable[..., None]

STEP = click.IntRange(0, 2**31 - 1)
FOLDER = click.Path(file_okay=False, path_type=Path)

SERVER_HELP = f"The daemon's address. Default: TUNERD_SERVER, or {DEFAULT_SERVER}. The token comes from TUNERD_TOKEN."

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
timeout_option = click.option(
    "--timeout", type=seconds, metavar="TIME", help="Stop waiting after this long, such as 90s or 2h, with exit code 5."
)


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


def with_spec(callback: Callback) -> Callback:
    """Adds the SPEC argument and --set, and passes `spec`."""

    @click.argument("spec_file", metavar="SPEC", type=click.Path(path_type=Path))
    @set_option
    @functools.wraps(callback)
    def loaded(spec_file: Path, overrides: tuple[str, ...], **arguments: Any) -> None:
        callback(spec=load_spec(spec_file, overrides), **arguments)

    return loaded
