"""The samples of a run's dataset revisions, read from the manifests in its folder."""

from collections.abc import Iterator

from tunerd_proto.internal import Change, Recipe
from tunerd_proto.v1 import DatasetRevision
from tunerd_trainer.core.journal import MAX_STEPS, spans, total_steps
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.core.windows import is_windowed, window_of
from tunerd_trainer.data.group_plan import GroupPlan
from tunerd_trainer.data.manifest import Manifest
from tunerd_trainer.data.mixing import MAX_SHUFFLED_AT_ONCE, epoch_counts
from tunerd_trainer.data.plan import EpochPlan, Plan
from tunerd_trainer.data.samples import View, plain_view
from tunerd_trainer.data.shard_scans import ShardScans
from tunerd_trainer.data.shares import SHUFFLING
from tunerd_trainer.run.folder import RunFolder


def manifest_of(folder: RunFolder, revision: DatasetRevision) -> Manifest:
    return Manifest(folder.manifest(revision.scan), revision.manifest_sha256)


def plan_of(recipe: Recipe, folder: RunFolder, revision: DatasetRevision, scans: ShardScans | None = None) -> Plan:
    """By default, the plan knows only the shards that are scanned already."""
    spec = recipe.spec
    settings = (manifest_of(folder, revision), epoch_counts(revision), spec.batch_size, spec.seed, revision.number)
    if not revision.shuffles_by_group:
        return EpochPlan(*settings)
    scans = scans or ShardScans(folder.shard_scans, recipe.held_out.manifest_sha256)
    return GroupPlan(*settings, revision.pass_samples, scans)


def held_out_views(recipe: Recipe, folder: RunFolder) -> list[View]:
    return list(map(plain_view, manifest_of(folder, recipe.held_out))) if recipe.HasField("held_out") else []


def views_in(recipe: Recipe, folder: RunFolder, start: int, stop: int) -> Iterator[View]:
    for change, steps in spans(recipe.journal, start, stop):
        if steps:
            yield from plan_of(recipe, folder, change.revision).views_in(counted_from(change, steps))


def remaining_views(recipe: Recipe, folder: RunFolder, from_step: int, reporter: Reporter) -> Iterator[View]:
    """The views that are encoded ahead of all the steps after `from_step`: all but those of windows."""
    for change, steps in spans(recipe.journal, from_step, total_steps(recipe)):
        if steps and not is_windowed(recipe.journal, change.revision):
            is_slow = change.revision.samples > MAX_SHUFFLED_AT_ONCE
            for _ in reporter.track(SHUFFLING, [change]) if is_slow else [change]:
                yield from plan_of(recipe, folder, change.revision).reached(counted_from(change, steps))
    yield from held_out_views(recipe, folder)


def window_views(recipe: Recipe, folder: RunFolder, from_step: int) -> Iterator[View]:
    """The views of the steps after `from_step` in the windows that are encoded, or being encoded.

    They may reach past the end of a run that was shortened, and count as encoded if it is lengthened again.
    """
    for change, steps in spans(recipe.journal, from_step, MAX_STEPS):
        stop = min(steps.stop, change.step + window_of(recipe.journal, change.revision).stop)
        yield from views_in(recipe, folder, steps.start, stop)


def counted_from(change: Change, steps: range) -> range:
    return range(steps.start - change.step, steps.stop - change.step)
