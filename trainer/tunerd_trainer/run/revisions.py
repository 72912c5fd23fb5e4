"""The samples of a run's dataset revisions, read from the manifests in its folder."""

from collections.abc import Iterator

from tunerd_proto.internal import Recipe
from tunerd_proto.v1 import DatasetRevision, RunSpec
from tunerd_trainer.core.journal import spans, total_steps
from tunerd_trainer.data.manifest import Manifest
from tunerd_trainer.data.mixing import epoch_counts
from tunerd_trainer.data.plan import Plan
from tunerd_trainer.data.samples import View, plain_view
from tunerd_trainer.run.folder import RunFolder


def manifest_of(folder: RunFolder, revision: DatasetRevision) -> Manifest:
    return Manifest(folder.manifest(revision.scan), revision.manifest_sha256)


def plan_of(spec: RunSpec, folder: RunFolder, revision: DatasetRevision) -> Plan:
    return Plan(manifest_of(folder, revision), epoch_counts(revision), spec.batch_size, spec.seed, revision.number)


def held_out_views(recipe: Recipe, folder: RunFolder) -> list[View]:
    return list(map(plain_view, manifest_of(folder, recipe.held_out))) if recipe.HasField("held_out") else []


def remaining_views(recipe: Recipe, folder: RunFolder, from_step: int) -> Iterator[View]:
    """The views that the run will read from the cache after `from_step`, including the held-out ones."""
    for change, steps in spans(recipe.journal, from_step, total_steps(recipe)):
        if steps:
            plan = plan_of(recipe.spec, folder, change.revision)
            yield from plan.reached(range(steps.start - change.step, steps.stop - change.step))
    yield from held_out_views(recipe, folder)
