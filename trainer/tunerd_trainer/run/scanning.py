"""Freezes datasets into a revision, or compares them with one."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from tunerd_proto.internal import Recipe, Scanned
from tunerd_proto.v1 import DataChanges, DatasetRevision, Event
from tunerd_trainer.core.journal import MAX_STEPS, latest_revision, length_problems, spec_at
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.comparison import Scan, data_changes, held_out_differs, trains_alike
from tunerd_trainer.data.freezing import Streaming
from tunerd_trainer.data.manifest import Manifest, write_manifest
from tunerd_trainer.data.samples import Sample
from tunerd_trainer.data.scan_notes import MAX_WARNINGS, report_skips
from tunerd_trainer.data.scanner import ScannedDataset, Scanner
from tunerd_trainer.data.selection import Ancestry, Selection, select
from tunerd_trainer.data.shard_sets import Shard, ShardSet
from tunerd_trainer.data.truncation import truncated
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.revisions import manifest_of
from tunerd_trainer.storage.interface import without_upload


def write_revision(scanner: Scanner, revision: DatasetRevision, recipe: Recipe, folder: RunFolder) -> Scanned:
    """Writes the manifest of `revision.datasets` and, in a run's first scan, that of its held-out images."""
    reporter, is_first = scanner.reporter, not any(each.HasField("revision") for each in recipe.journal.changes)
    parent = _parents_scan(recipe, folder) if is_first else None
    streaming = Streaming.of(spec_at(recipe, MAX_STEPS), is_first=is_first, earlier=_streamed_paths(parent))
    selection = _select(scanner, revision, recipe, folder, streaming)
    _report(selection.scanned, reporter)
    lengths = (spec_at(recipe, step) for step in {0, *(each.step for each in recipe.journal.changes)} if is_first)
    too_long = [each for spec in lengths for each in length_problems(spec, selection.revision.samples)]
    if problems := selection.problems or too_long[:1]:
        raise ProblemError(problems)
    scanned = Scanned(revision=selection.revision)
    scanned.revision.number = scanned.revision.scan = revision.number
    scanned.revision.device = revision.device
    own, streamed = Scan(scanned.revision, selection.trained, selection.streamed), selection.streamed
    if parent and trains_alike(parent, own):
        streamed = _continue_order(scanned, streamed, parent)
    elif parent and (summary := data_changes(parent, own).summary):
        reporter.event(Event(notice=f"This run's training data differs from its parent run's: {summary}."))
    long_captions = truncated(BaseModel(recipe), selection.trained, scanner.cache, reporter)
    scanned.revision.truncated_captions = len(set().union(*long_captions.values()))
    scanned.revision.manifest_sha256 = write_manifest(
        folder.manifest(scanned.revision.scan), selection.trained, streamed
    )
    if selection.held_out and not recipe.HasField("held_out"):
        held_out = DatasetRevision(datasets=recipe.spec.validation.datasets, images=len(selection.held_out))
        held_out.manifest_sha256 = write_manifest(folder.manifest(0), selection.held_out)
        scanned.held_out.CopyFrom(held_out)
    return scanned


def compare_revision(scanner: Scanner, revision: DatasetRevision, recipe: Recipe, folder: RunFolder) -> DataChanges:
    """Compares `revision.datasets`, as they are now, with the latest revision. Writes nothing in the run's folder."""
    old = _scan_of(manifest_of(folder, latest := latest_revision(recipe.journal)), latest)
    streaming = Streaming.of(recipe.spec, earlier=_streamed_paths(old))
    selection = _select(scanner, revision, recipe, folder, streaming)
    if selection.problems:
        raise ProblemError(selection.problems)
    changes = data_changes(old, Scan(selection.revision, selection.trained, selection.streamed))
    if (validation := recipe.spec.validation).datasets:
        scanned = (scanner.scan(each, "validation.datasets", index) for index, each in enumerate(validation.datasets))
        given = [sample for each in scanned for sample in each.samples]
        changes.held_out_differs = held_out_differs(selection.held_out, given, has_split=bool(validation.split))
    return changes


def _select(
    scanner: Scanner, revision: DatasetRevision, recipe: Recipe, folder: RunFolder, streaming: Streaming
) -> Selection:
    if recipe.HasField("held_out"):
        return select(scanner, revision.datasets, list(manifest_of(folder, recipe.held_out)), streaming=streaming)
    parent_held_out: list[Sample] = []
    if recipe.parent_held_out:
        with suppress(ProblemError):  # If it is unreadable, other images that were never trained on are held out.
            parent_held_out += Manifest(folder.inherited_manifest(recipe.parent_held_out), recipe.parent_held_out)
    ancestry = Ancestry(_inherited_samples(recipe, folder, scanner.reporter), parent_held_out)
    return select(scanner, revision.datasets, recipe.spec, ancestry, streaming=streaming)


def _inherited_samples(recipe: Recipe, folder: RunFolder, reporter: Reporter) -> Iterator[Sample]:
    """Of streamed shards, all that the run's ancestors have scanned."""
    for sha256 in recipe.inherited_manifests:
        yield from Manifest(folder.inherited_manifest(sha256), sha256)
    for path in sorted(folder.shard_scans.glob("*.arrow")) if recipe.inherited_manifests else ():
        reporter.idle()
        with suppress(ProblemError):  # A fork is the way to continue a run whose files are damaged.
            yield from Manifest(path)


def _scan_of(manifest: Manifest, revision: DatasetRevision) -> Scan:
    return Scan(revision, list(manifest), manifest.streamed())


def _parents_scan(recipe: Recipe, folder: RunFolder) -> Scan | None:
    for change in recipe.parent_journal.changes[:1]:
        with suppress(ProblemError):  # A fork is the way to continue a run whose manifest is damaged.
            sha256 = change.revision.manifest_sha256
            return _scan_of(Manifest(folder.inherited_manifest(sha256), sha256), change.revision)
    return None


def _streamed_paths(earlier: Scan | None) -> dict[str, bool]:
    streamed = {each.dataset for each in earlier.streamed} if earlier else ()
    datasets = enumerate(earlier.revision.datasets if earlier else ())
    return {without_upload(each.path): index in streamed for index, each in datasets}


def _continue_order(scanned: Scanned, streamed: Sequence[ShardSet], parent: Scan) -> list[ShardSet]:
    """A fork with its parent's samples takes all that decides their order: the revision's number, and its counts."""
    scanned.is_as_parents = True
    for name in ("number", "scan", "images", "samples", "is_estimate", "shuffles_by_group"):
        setattr(scanned.revision, name, getattr(parent.revision, name))
    scanned.revision.pass_samples[:] = parent.revision.pass_samples
    pairs = zip(streamed, parent.streamed, strict=True)
    return [own._replace(shards=tuple(map(_as_parents, own.shards, old.shards))) for own, old in pairs]


def _as_parents(own: Shard, parents: Shard) -> Shard:
    """A scan has its shard's path in it, so the parent's serves only while the shard has not moved."""
    return parents if own.path == parents.path else own._replace(samples=parents.samples)


def _report(scanned: Sequence[ScannedDataset], reporter: Reporter) -> None:
    for each in scanned:
        for note in each.notes[:MAX_WARNINGS]:
            reporter.event(Event(notice=f"{each.field}: {note}"))
    report_skips([skip for each in scanned for skip in each.skips], reporter)
