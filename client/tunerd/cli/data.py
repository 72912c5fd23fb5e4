"""The commands that look at datasets and at the cache."""

import sys
from collections.abc import Iterator
from pathlib import Path

import click

from tunerd.cli import formats
from tunerd.cli.options import force_option, upload_option, with_client, with_spec
from tunerd.cli.progress import screen_on, uploaded
from tunerd.client.client import Client
from tunerd.client.private_daemon import named_or_private
from tunerd.client.saving import require_unedited, write_with_checksum
from tunerd.errors import RefusedError
from tunerd_proto.text import describe
from tunerd_proto.units import format_bytes
from tunerd_proto.v1 import CachePart, CacheUsage, Inspection, RunSpec


@click.command()
@with_spec
@upload_option
@with_client
@click.option(
    "--sheet", type=click.Path(dir_okay=False, path_type=Path), help="Save a PNG of some crops with their captions."
)
@force_option
def inspect(client: Client, spec: RunSpec, upload: bool, sheet: Path | None, force: bool, as_json: bool) -> None:
    """Show how a run would read, bucket and crop a spec's datasets. No model weights are needed.

    The exit code is 2 if a run would refuse the datasets. With no daemon named or running, a private one is started.

    \b
    tunerd inspect spec.yaml --sheet crops.png
    """
    if sheet:
        require_unedited([] if force else [sheet])
        sheet.parent.mkdir(parents=True, exist_ok=True)
    with named_or_private(client) as daemon:
        spec = uploaded(daemon, spec) if upload else spec
        with screen_on(sys.stderr) as screen:
            found = daemon.inspect(spec, contact_sheet=bool(sheet), on_progress=screen.count)
    if sheet and found.contact_sheet:
        write_with_checksum({sheet: found.contact_sheet}, force=force)
        click.echo(f"Saved {sheet}", err=True)
    found.ClearField("contact_sheet")
    formats.show(found, as_json, "\n\n".join(_sections(found)))
    if found.problems:
        raise RefusedError(problems=found.problems)


@click.command()
@with_client
@click.option("--prune", is_flag=True, help="Remove every cache entry that no run needs.")
def cache(client: Client, prune: bool, as_json: bool) -> None:
    """Show the size of the daemon's cache, and the space that each tenant and the largest runs take.

    \b
    tunerd cache --prune
    """
    usage = client.cache(prune=prune)
    for warning in usage.warnings:
        click.echo(f"Warning: {describe(warning, multiline=True)}", err=True)
    removed = f"Removed {format_bytes(usage.removed_bytes)}.\n" if prune else ""
    formats.show(usage, as_json, removed + "\n\n".join([_usage_table(usage), *_users_tables(usage)]))


def _sections(found: Inspection) -> Iterator[str]:
    """The long lists come first, so that the counts stay on the screen."""
    if found.skipped:
        is_all = len(found.skipped) == sum(each.skipped for each in found.datasets)
        title = "Skipped:" if is_all else f"Skipped, the first {len(found.skipped):,}:"
        yield "\n  ".join([title, *(f"{each.name}: {each.reason}" for each in found.skipped)])
    if found.duplicates:
        yield "\n  ".join(["Duplicates (all are trained on):", *(" = ".join(each.names) for each in found.duplicates)])
    if found.held_out_files:
        yield "\n  ".join(["Held out:", *found.held_out_files])
    if found.notes:
        yield "\n  ".join(["Notes:", *found.notes])
    if found.buckets:
        buckets = [
            (
                f"{each.width}x{each.height}" + (f", {each.frames} frames" if each.frames > 1 else ""),
                f"{each.images:,}",
                f"{each.crop_loss:.1%}",
            )
            for each in found.buckets
        ]
        yield formats.table([("BUCKET", "IMAGES", "CROP LOSS"), *buckets])
    datasets = [
        (each.field, f"{each.images:,}", f"{each.skipped:,}", f"{each.samples:,}", each.path) for each in found.datasets
    ]
    yield formats.table([("DATASET", "USABLE", "SKIPPED", "SAMPLES", "PATH"), *datasets])
    cut = ", ".join(f"{each.captions:,} at {each.tokens} tokens" for each in found.truncations)
    yield formats.table(
        [
            ("images trained on", f"{found.images:,}"),
            ("images held out", f"{found.held_out:,}"),
            ("images enlarged", f"{found.enlarged:,}"),
            ("duplicates", f"{sum(len(each.names) - 1 for each in found.duplicates):,}"),
            ("crop loss", f"{found.mean_crop_loss:.1%} on average, {found.max_crop_loss:.1%} at most"),
            ("captions cut short", cut or "0"),
            ("samples an epoch", f"{found.samples:,}"),
            ("steps an epoch", f"{found.steps_per_epoch:,}"),
        ]
    )


def _usage_table(usage: CacheUsage) -> str:
    sums = {name: sum(getattr(part, name) for part in usage.parts) for name in ("files", "size_bytes", "needed_bytes")}
    parts = (*usage.parts, CachePart(kind="total", **sums))
    cells = [
        (part.kind, f"{part.files:,}", format_bytes(part.size_bytes), format_bytes(part.needed_bytes)) for part in parts
    ]
    limit = f"\nThe limit is {format_bytes(usage.limit_bytes)}." if usage.HasField("limit_bytes") else ""
    return formats.table([("KIND", "FILES", "SIZE", "NEEDED"), *cells]) + limit


def _users_tables(usage: CacheUsage) -> Iterator[str]:
    tenants = [
        (
            each.tenant,
            *map(format_bytes, (each.runs_bytes, each.cache_bytes)),
            format_bytes(each.limit_bytes) if each.HasField("limit_bytes") else "-",
        )
        for each in usage.tenants
    ]
    yield formats.table([("TENANT", "RUNS", "CACHE", "LIMIT"), *tenants])
    if runs := [
        (each.run_id, format_bytes(each.size_bytes), format_bytes(each.needed_cache_bytes)) for each in usage.runs
    ]:
        yield formats.table([("LARGEST RUNS", "OWN FILES", "CACHE NEEDED"), *runs])


COMMANDS = (inspect, cache)
