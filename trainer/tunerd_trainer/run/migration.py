"""Upgrades a recipe that an earlier release stored. Does not import torch."""

from collections.abc import Iterable

from tunerd_proto.dataset_files import sha256_of
from tunerd_proto.internal import Recipe
from tunerd_proto.v1 import DatasetRevision, DatasetSpec
from tunerd_trainer.core.choices import OPTIMIZERS, default_rate
from tunerd_trainer.run.folder import RunFolder


def migrate_recipe(recipe: Recipe, folder: RunFolder) -> None:
    """Format 1 had no written spec and no checksums of manifests. A newer recipe is left as it is."""
    if recipe.HasField("written"):
        return
    _clear_default_encoding([*recipe.spec.datasets, *recipe.spec.validation.datasets])
    for change in recipe.journal.changes:
        if change.HasField("revision"):
            migrate_revision(change.revision, folder)
    if recipe.HasField("held_out"):
        migrate_revision(recipe.held_out, folder)
    recipe.written.CopyFrom(recipe.spec)
    optimizer = recipe.written.optimizer  # Assume that the user left out any value that equals its default.
    if optimizer.learning_rate == default_rate(optimizer.name, recipe.spec.method):
        optimizer.ClearField("learning_rate")
    if tuple(optimizer.betas) == OPTIMIZERS[optimizer.name].betas:
        optimizer.ClearField("betas")


def migrate_revision(revision: DatasetRevision, folder: RunFolder) -> None:
    _clear_default_encoding(revision.datasets)
    if (manifest := folder.manifest(revision.scan)).is_file():
        revision.manifest_sha256 = sha256_of(manifest)


def _clear_default_encoding(datasets: Iterable[DatasetSpec]) -> None:
    for dataset in datasets:
        if dataset.encoding == "cp1252":
            dataset.ClearField("encoding")
