"""`tunerd serve`."""

import asyncio
import logging
import os
import sys
from pathlib import Path
from typing import Any

import click

from tunerd_proto.error_codes import kind_of
from tunerd_proto.units import byte_count, seconds
from tunerd_server.serve import serve
from tunerd_server.settings import Settings
from tunerd_server.telemetry.logs import start_logging
from tunerd_server.telemetry.redaction import Redactor
from tunerd_trainer.problems import ProblemError


class Place(click.ParamType[str]):
    """A folder, or a prefix on S3 or the Hub."""

    name, envvar_list_splitter = "place", ","

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not (place := value.strip()) or ("://" in place and not place.startswith(("s3://", "hf://"))):
            self.fail(f"{value!r} is neither a folder nor an s3:// or hf:// prefix.")
        return os.path.expanduser(place)  # noqa: PTH111


FILE = click.Path(path_type=Path, dir_okay=False)


@click.command(
    context_settings={"show_default": True, "help_option_names": ["-h", "--help"], "auto_envvar_prefix": "TUNERD"}
)
@click.option(
    "--state-dir",
    type=click.Path(path_type=Path),
    default="~/.local/state/tunerd",
    help="Holds the runs and the cache.",
)
@click.option("--listen", metavar="HOST:PORT", default="127.0.0.1:50051", help="The API's address, or unix:PATH.")
@click.option(
    "--metrics-listen", metavar="HOST:PORT", default="127.0.0.1:9464", help="For /metrics and the probes, or off."
)
@click.option("--token-file", type=FILE, help="Holds the tokens that may do anything, one a line.")
@click.option("--read-token-file", type=FILE, help="Holds the tokens that may only read.")
@click.option("--tls-cert", type=FILE, help="Serve TLS with this PEM certificate chain.")
@click.option("--tls-key", type=FILE, help="The certificate's private key.")
@click.option("--tls-client-ca", type=FILE, help="Let in only clients with a certificate from this authority.")
@click.option("--no-auth", is_flag=True, help="Let in every caller. Default: only this user, or the tokens.")
@click.option(
    "--allow-path",
    type=Place(),
    multiple=True,
    help="A folder, or an s3:// or hf:// prefix, that specs may name; repeat it for more.",
)
@click.option(
    "--stop-deadline", type=seconds, metavar="TIME", default="25s", help="Once told to stop, exit within this."
)
@click.option(
    "--stall-timeout", type=seconds, metavar="TIME", default="30m", help="A job silent for this long is hung."
)
@click.option("--keep-runs", type=click.IntRange(0), metavar="N", help="Delete ended runs beyond the newest N.")
@click.option("--keep-runs-for", type=seconds, metavar="TIME", help="Delete runs this long after they end, such as 7d.")
@click.option(
    "--cache-size", type=byte_count, metavar="SIZE", help="Beyond this, prune what no run needs, such as 200GB."
)
@click.option(
    "--max-upload", type=byte_count, metavar="SIZE", default="100GB", help="The largest dataset to take by upload."
)
@click.option(
    "--max-queue", type=click.IntRange(1), metavar="N", default=1000, help="The most runs that have not ended."
)
@click.option(
    "--max-streams", type=click.IntRange(1), metavar="N", default=1000, help="The most open streams and waits."
)
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text", help="The form of the daemon's log.")
@click.option("--stop-with-stdin", is_flag=True, hidden=True, help="Stop when standard input closes.")
def main(log_format: str, **flags: Any) -> None:
    """Run the daemon.

    On SIGTERM or Ctrl-C it saves the runs that are training; the next start resumes them. Each flag is also a variable:
    --state-dir is TUNERD_STATE_DIR, and TUNERD_ALLOW_PATH takes commas. With PET_NODE_RANK above 0, it serves nothing
    and trains for node 0.

    \b
    tunerd serve --state-dir /data/tunerd --cache-size 200GB
    """
    start_logging(log_format, Redactor(os.environ))
    try:
        sys.exit(asyncio.run(serve(Settings(**flags))))
    except ProblemError as error:
        if log_format == "json":
            logging.error(error)
        else:
            click.echo(f"Error: {error}", err=True)
        sys.exit(kind_of(error.problems).exit_code)  # A Kubernetes Job tries again after exit code 1.


if __name__ == "__main__":
    main(prog_name="tunerd serve")
