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
from tunerd_server.tenants.retention import KeepRule, label_rule
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.storage.allowed import root_error


class Location(click.ParamType[str]):
    """A folder, or a prefix on S3, Google Cloud Storage or the Hub."""

    name, envvar_list_splitter = "place", ","

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not (path := value.strip()):
            self.fail(f"{value!r} is neither a folder nor a prefix.")
        if fault := root_error(path):
            self.fail(fault)
        return os.path.expanduser(path)  # noqa: PTH111


class LabelRule(click.ParamType[KeepRule]):
    name, envvar_list_splitter = "rule", ","

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> KeepRule:
        try:
            return label_rule(value)
        except ValueError as error:
            self.fail(str(error))


FILE = click.Path(path_type=Path, dir_okay=False)
TIME: dict[str, Any] = {"type": seconds, "metavar": "TIME"}
SIZE: dict[str, Any] = {"type": byte_count, "metavar": "SIZE"}
COUNT: dict[str, Any] = {"type": click.IntRange(1), "metavar": "N"}


@click.command(
    context_settings={"show_default": True, "help_option_names": ["-h", "--help"], "auto_envvar_prefix": "TUNERD"}
)
@click.option(
    "--state-dir",
    type=click.Path(path_type=Path),
    default="~/.local/state/tunerd",
    help="Folder for runs and the cache.",
)
@click.option("--listen", metavar="HOST:PORT", default="127.0.0.1:50051", help="The API's address, or unix:PATH.")
@click.option(
    "--metrics-listen", metavar="HOST:PORT", default="127.0.0.1:9464", help="Address for /metrics and probes, or off."
)
@click.option("--token-file", type=FILE, help="File of full-access tokens, one per line.")
@click.option("--read-token-file", type=FILE, help="File of read-only tokens, one per line.")
@click.option("--tenants", type=FILE, help="YAML file of the teams that share the daemon. Needs --token-file.")
@click.option("--node-secret-file", type=FILE, help="The secret that nodes prove. Default: one in the state folder.")
@click.option("--tls-cert", type=FILE, help="Serve TLS with this PEM certificate chain.")
@click.option("--tls-key", type=FILE, help="The certificate's private key.")
@click.option("--tls-client-ca", type=FILE, help="Accept only clients with a certificate signed by this CA.")
@click.option("--no-auth", is_flag=True, help="Accept every caller. Default: only this user, or a valid token.")
@click.option(
    "--allow-path",
    type=Location(),
    multiple=True,
    help="A folder, or an s3://, gs:// or hf:// prefix, that specs may use. Can be repeated.",
)
@click.option("--stop-deadline", **TIME, default="25s", help="Time allowed to save runs and exit after SIGTERM.")
@click.option("--stall-timeout", **TIME, default="30m", help="Kill a job that reports nothing for this long.")
@click.option("--keep-runs", type=click.IntRange(0), metavar="N", help="Delete ended runs beyond the newest N.")
@click.option("--keep-runs-for", **TIME, help="Delete runs this long after they end, such as 7d.")
@click.option(
    "--keep-labelled",
    type=LabelRule(),
    multiple=True,
    help="Retention for the runs with a label, such as ci=true:3d, sweep:20 or stage=prod:forever. Can be repeated.",
)
@click.option("--cache-size", **SIZE, help="Cache limit, such as 200GB. Larger datasets are encoded in windows.")
@click.option("--max-upload", **SIZE, default="100GB", help="Maximum size of an uploaded dataset.")
@click.option("--max-queue", **COUNT, default=1000, help="Maximum number of runs that have not ended.")
@click.option("--max-streams", **COUNT, default=1000, help="Maximum number of open streams and waits, for each tenant.")
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text", help="Format of the daemon's log.")
@click.option("--stop-with-stdin", is_flag=True, hidden=True, help="Stop when standard input closes.")
@click.option("--pause-runs", is_flag=True, hidden=True, help="Pause the interrupted runs, instead of resuming them.")
def main(log_format: str, **flags: Any) -> None:
    """Run the daemon.

    On SIGTERM or Ctrl-C the daemon saves the runs that are training; the next start resumes them. Each flag has an
    environment variable: --state-dir is TUNERD_STATE_DIR, and a repeated flag's is a comma-separated list. With
    PET_NODE_RANK above 0, this command serves no API and runs training processes for node 0.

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
