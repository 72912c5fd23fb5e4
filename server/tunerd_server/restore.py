"""`tunerd restore`."""

import shlex
import sys
from pathlib import Path

import click

from tunerd_proto.error_codes import kind_of
from tunerd_proto.names import ADMIN
from tunerd_proto.text import counted, inert
from tunerd_server.store.layout import StateFolder
from tunerd_server.store.restoring import restore
from tunerd_trainer.problems import ProblemError


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("archive", metavar="FILE", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--state-dir", type=click.Path(file_okay=False, path_type=Path), required=True, help="A new or an empty folder."
)
def main(archive: Path, state_dir: Path) -> None:
    """Make a state folder from the file that `tunerd backup` wrote. FILE may be - for standard input.

    A daemon that is started on the folder resumes the runs that were active, from their checkpoints.

    \b
    tunerd restore tunerd.tar --state-dir /data/tunerd
    """
    archive = Path("/dev/stdin") if str(archive) == "-" else archive
    try:
        counts = restore(archive, StateFolder(state_dir.expanduser().absolute()))
    except ProblemError as error:
        click.echo(inert(f"Error: {error}"), err=True)
        sys.exit(kind_of(error.problems).exit_code)
    except OSError as error:
        sys.exit(inert(f"Error: {archive} cannot be restored into {state_dir}: {error.strerror}."))
    total, tenants = sum(counts.values()), [name for name in counts if name != ADMIN]
    serve = f"tunerd serve --state-dir {shlex.quote(str(state_dir))}"
    click.echo(f"Restored {counted(total, 'run')}. To use them: {serve}")
    if tenants:
        click.echo(f"Give it a --tenants file with: {', '.join(tenants)}.")


if __name__ == "__main__":
    main(prog_name="tunerd restore")
