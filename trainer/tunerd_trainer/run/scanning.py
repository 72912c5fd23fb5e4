"""Freezes datasets into a revision, or compares them with one."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

from tunerd_proto.internal import Recipe, Scanned
from tunerd_proto.v1 import DataChanges, DatasetRevision, Event, Problem
from tunerd_trainer.core.journal import latest_revision, length_problems, spec_at
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.comparison import data_changes, held_out_differs, trains_alike
from tunerd_trainer.data.manifest import Manifest, write_manifest
from tunerd_trainer.data.samples import Sample
from tunerd_trainer.data.scanner import ScannedDataset, Scanner
from tunerd_trainer.data.selection import Ancestry, Selection, select
from tunerd_trainer.data.truncation import truncated
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.revisions import manifest_of

log = logging.getLogger(__name__)

MAX_WARNINGS = 10


def write_revision(scanner: Scanner, revision: DatasetRevision, recipe: Recipe, folder: RunFolder) -> Scanned:
    """Writes the manifest of `revision.datasets` and, in a run's first scan, that of its held-out images."""
    reporter, is_first = scanner.reporter, not any(each.HasField("revision") for each in recipe.journal.changes)
    selection = _select(scanner, revision, recipe, folder)
    _report(selection.scanned, reporter)
    lengths = (spec_at(recipe, step) for step in {0, *(each.step for each in recipe.journal.changes)} if is_first)
    too_long = [each for spec in lengths for each in length_problems(spec, selection.revision.samples)]
    if problems := selection.problems or too_long[:1]:
        raise ProblemError(problems)
    scanned = Scanned(revision=selection.revision)
    scanned.revision.number = scanned.revision.scan = revision.number
    scanned.revision.device = revision.device
    if is_first and recipe.parent_journal.changes:
        _compare_with_parent(scanned, selection.trained, recipe.parent_journal.changes[0].revision, folder, reporter)
    long_captions = truncated(BaseModel(recipe), selection.trained, scanner.cache, reporter)
    scanned.revision.truncated_captions = len(set().union(*long_captions.values()))
    scanned.revision.manifest_sha256 = write_manifest(folder.manifest(scanned.revision.scan), selection.trained)
    if selection.held_out and not recipe.HasField("held_out"):
        held_out = DatasetRevision(datasets=recipe.spec.validation.datasets, images=len(selection.held_out))
        held_out.manifest_sha256 = write_manifest(folder.manifest(0), selection.held_out)
        scanned.held_out.CopyFrom(held_out)
    return scanned


def compare_revision(scanner: Scanner, revision: DatasetRevision, recipe: Recipe, folder: RunFolder) -> DataChanges:
    """Compares `revision.datasets`, as they are now, with the latest revision. Writes nothing in the run's folder."""
    selection = _select(scanner, revision, recipe, folder)
    if selection.problems:
        raise ProblemError(selection.problems)
    latest = latest_revision(recipe.journal)
    changes = data_changes((latest, list(manifest_of(folder, latest))), (selection.revision, selection.trained))
    if (validation := recipe.spec.validation).datasets:
        scanned = (scanner.scan(each, "validation.datasets", index) for index, each in enumerate(validation.datasets))
        given = [sample for each in scanned for sample in each.samples]
        changes.held_out_differs = held_out_differs(selection.held_out, given, has_split=bool(validation.split))
    return changes


def _select(scanner: Scanner, revision: DatasetRevision, recipe: Recipe, folder: RunFolder) -> Selection:
    if recipe.HasField("held_out"):
        return select(scanner, revision.datasets, list(manifest_of(folder, recipe.held_out)))
    inherited = (Manifest(folder.inherited_manifest(sha256), sha256) for sha256 in recipe.inherited_manifests)
    parent_held_out: list[Sample] = []
    if recipe.parent_held_out:
        with suppress(ProblemError):  # If it is unreadable, other images that were never trained on are held out.
            parent_held_out += Manifest(folder.inherited_manifest(recipe.parent_held_out), recipe.parent_held_out)
    return select(scanner, revision.datasets, recipe.spec, Ancestry(chain.from_iterable(inherited), parent_held_out))


def _compare_with_parent(
    scanned: Scanned, samples: Sequence[Sample], parent: DatasetRevision, folder: RunFolder, reporter: Reporter
) -> None:
    """A fork with its parent's samples takes the parent's revision number, because that seeds their order."""
    with suppress(ProblemError):  # A fork is the way to continue a run whose manifest is damaged.
        old = (parent, list(Manifest(folder.inherited_manifest(parent.manifest_sha256), parent.manifest_sha256)))
        if trains_alike(old, (scanned.revision, samples)):
            scanned.is_as_parents, scanned.revision.number, scanned.revision.scan = True, parent.number, parent.scan
        elif summary := data_changes(old, (scanned.revision, samples)).summary:
            reporter.event(Event(notice=f"This run's training data differs from its parent run's: {summary}."))


def _report(scanned: Sequence[ScannedDataset], reporter: Reporter) -> None:
    for each in scanned:
        for note in each.notes[:MAX_WARNINGS]:
            reporter.event(Event(notice=f"{each.field}: {note}"))
    reasons = [f"{skip.name} is skipped: {skip.reason}." for each in scanned for skip in each.skips]
    for reason in reasons[:MAX_WARNINGS]:
        reporter.warn(Problem(code="IMAGE_SKIPPED", reason=reason))
    if rest := reasons[MAX_WARNINGS:]:
        reason = f"{len(rest)} more images are skipped."
        reporter.warn(Problem(code="IMAGE_SKIPPED", reason=reason, fix="The run's log lists them."))
        log.warning("\n".join(rest))
