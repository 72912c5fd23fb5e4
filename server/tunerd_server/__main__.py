"""`tunerd serve`."""

import asyncio
import logging
import re
import sys
from pathlib import Path
from typing import Any

import click

from tunerd_server.serve import Settings, serve
from tunerd_trainer.problems import ProblemError

UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd]?)", text)):
        raise ValueError(f"{text!r} is not a time such as 90s, 30m, 12h or 7d.")
    return float(match[1]) * UNITS[match[2]]


def size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.upper())):
        raise ValueError(f"{text!r} is not a size such as 500MB, 200GB or 1.5TiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


@click.command(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.option(
    "--state-dir",
    type=click.Path(path_type=Path),
    default="~/.local/state/tunerd",
    help="Holds the runs and the cache.",
)
@click.option("--listen", metavar="HOST:PORT", default="127.0.0.1:50051", help="The API's address, or unix:PATH.")
@click.option(
    "--metrics-listen", metavar="HOST:PORT", default="127.0.0.1:9464", help="The address of /metrics, or off."
)
@click.option(
    "--stop-deadline", type=seconds, metavar="TIME", default="25s", help="Once told to stop, exit within this."
)
@click.option(
    "--stall-timeout", type=seconds, metavar="TIME", default="30m", help="A job silent for this long is hung."
)
@click.option("--keep-runs", type=click.IntRange(0), metavar="N", help="Delete ended runs beyond the newest N.")
@click.option("--keep-runs-for", type=seconds, metavar="TIME", help="Delete runs this long after they end, such as 7d.")
@click.option("--cache-size", type=size, metavar="SIZE", help="Beyond this, prune what no run needs, such as 200GB.")
@click.option("--max-upload", type=size, metavar="SIZE", default="100GB", help="The largest dataset to take by upload.")
@click.option("--stop-with-stdin", is_flag=True, hidden=True, help="Stop when standard input closes.")
def main(**flags: Any) -> None:
    """Run the daemon.

    On SIGTERM or Ctrl-C it saves the runs that are training; the next start resumes them.
    """
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("tunerd_server").setLevel(logging.INFO)
    try:
        asyncio.run(serve(Settings(**flags)))
    except ProblemError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2)


if __name__ == "__main__":
    main(prog_name="tunerd serve")
