"""The commands that show several runs side by side."""

import json
import shlex
from contextlib import suppress
from pathlib import Path

import click

from tunerd.cli import formats, options
from tunerd.client.client import Client
from tunerd.client.output_folders import opened_runs
from tunerd.report.comparison import STEP_TITLES, Comparison
from tunerd.report.comparison import compare as compare_runs
from tunerd.report.files import PAGE_SUFFIXES, write_comparison
from tunerd.report.run_data import RunData
from tunerd_proto.scores import TITLES
from tunerd_proto.text import inert, one_line, state_name


@click.command()
@click.argument("names", metavar="ID...", nargs=-1)
@options.label_option("Also compare every run with this label; repeatable.")
@options.with_client
@click.option(
    "--by", type=click.Choice(list(TITLES)), help="The score to rank by. Default: most runs' validation.best_by."
)
@click.option(
    "--step",
    type=options.step_or_name(*STEP_TITLES),
    default="best",
    metavar="STEP",
    help="The step of each run to compare: best (default), last, result or a number.",
)
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    help="Write a page with curves and images: NAME.html, or a folder for comparison.html and comparison.md.",
)
@options.force_option
def compare(
    client: Client,
    names: tuple[str, ...],
    labels: dict[str, str],
    by: str | None,
    step: int | str,
    output: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    """Rank runs by a score, and show the settings that differ. An ID may be the output folder of `train`.

    Runs that measured the score on different images are not ranked against each other.

    \b
    tunerd compare --label sweep=rates --output rates.html
    tunerd compare fox owl --by likeness
    """
    if not names and not labels:
        raise click.UsageError("Give the ids of runs, or --label KEY=VALUE.")
    if output and output.suffix.lower() not in ("", *PAGE_SUFFIXES) and not output.is_dir():
        raise click.UsageError(f"--output must be NAME.html or a folder, such as {output.with_suffix('.html')}.")
    wanted = list(dict.fromkeys([*names, *(options.labelled(client, labels) if labels else ())]))
    with opened_runs(client, wanted) as found:
        runs = {each.name: RunData(each.name, each.handle) for each in found}
        show_comparison(comparison := compare_runs(list(runs.values()), by or "", step), as_json)
        if output:
            paths = write_comparison(comparison, output, force=force)
            click.echo(f"Saved {' and '.join(map(str, paths))}", err=True)


@click.command()
@options.with_client
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The port on 127.0.0.1. Default: a free one.")
def ui(client: Client, port: int, as_json: bool) -> None:
    """Serve a live page of the daemon's runs, for a browser on this machine, until Ctrl-C.

    The address that is printed contains a secret, and whoever has it can act on the runs as you can.

    \b
    tunerd ui --server trainer:50051
    """
    from tunerd.ui.server import PageServer  # Here, to keep the other commands' start quick.

    next(client.list(states=["running"]), None)  # Fail now if the daemon cannot be reached.
    impatient = Client(client.server, reconnect_seconds=0)  # So that the page says at once that the daemon is away.
    with impatient, PageServer(impatient, port) as server, suppress(KeyboardInterrupt):
        click.echo(json.dumps({"url": server.url}) if as_json else server.url)
        click.echo("Open this address in a browser. Ctrl-C stops the page, and not the runs.", err=True)
        server.serve_forever()


def show_comparison(comparison: Comparison, as_json: bool) -> None:
    click.echo(json.dumps(_as_dict(comparison), indent=2) if as_json else inert(_as_text(comparison)))


def _as_text(comparison: Comparison) -> str:
    (header, *rows), settings = comparison.ranking(), comparison.settings_table()
    header = tuple(title if title in comparison.settings else title.upper() for title in header)
    notes = list(comparison.notes())
    if (winner := comparison.winner) and winner.scores and winner.scores.step in winner.data.run.kept_steps:
        fetch = f"tunerd download {shlex.quote(winner.data.name)} FOLDER --step {winner.scores.step}"
        notes.append(f"Ranked {comparison.caption}. To fetch {winner.data.name}: {fetch}")
    parts = (formats.table(settings), formats.table([header, *rows]), "\n".join(map(one_line, notes)))
    return "\n\n".join(filter(None, parts))


def _as_dict(comparison: Comparison) -> dict[str, object]:
    runs = [
        {
            "name": entry.data.name,
            "rank": entry.rank,
            "state": state_name(entry.data.run.state),
            "scores": formats.to_dict(entry.scores, always_print_fields_with_no_presence=True)
            if entry.scores
            else None,
            "settings": {key: values[index] for key, values in comparison.settings.items()},
        }
        for index, entry in enumerate(comparison.entries)
    ]
    best = comparison.winner.data.name if comparison.winner else None
    return {"by": comparison.by, "best": best, "runs": runs, "notes": list(comparison.notes())}


COMMANDS = (compare, ui)
