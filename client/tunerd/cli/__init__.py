"""The `tunerd` command."""

import os
import sys

import click

from tunerd.cli import (
    comparing,
    control,
    data,
    importing,
    local,
    operating,
    reading,
    standing,
    starting,
    sweeping,
    waiting,
)
from tunerd.errors import TunerdError
from tunerd_proto.text import inert
from tunerd_proto.version import VERSION


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(VERSION, prog_name="tunerd")
def tunerd() -> None:
    """Fine-tune diffusion models on a daemon that you can pause, change and watch.

    \b
    tunerd demo                               see it all work on built-in data
    tunerd train spec.yaml --output out       one fine-tune, start to end
    tunerd serve                              start the daemon that the other commands use
    """


for module in (comparing, control, data, importing, reading, local, operating, standing, starting, sweeping, waiting):
    for command in module.COMMANDS:
        tunerd.add_command(command)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        sys.exit(tunerd.main(standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
    except TunerdError as error:
        click.echo(inert(f"Error: {error}"), err=True)
        sys.exit(error.exit_code)
    except OSError as error:
        click.echo(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}", err=True)
        sys.exit(1)
