"""Creates a run that starts from a checkpoint of another run, its parent."""

import shutil
from contextlib import suppress
from copy import deepcopy

from tunerd_proto.internal import Change, Journal, Recipe, RunRecord
from tunerd_proto.v1 import DatasetRevision, RunSpec
from tunerd_trainer.core.files import link_or_copy, write_folder
from tunerd_trainer.core.journal import data_at, length_of, length_problems, timeline, total_steps
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.spec.rewarm import position_after
from tunerd_trainer.spec.updates import inheritance_problems


def with_parents_commit(written: RunSpec, parent: Recipe) -> RunSpec:
    """Pins the parent's commit, since a Hub branch may have moved on from the weights that the checkpoint needs."""
    spec = deepcopy(written)
    if spec.model.path == parent.spec.model.path and spec.model.revision in ("", parent.written.model.revision):
        spec.model.revision = parent.spec.model.revision
    return spec


def inherit(record: RunRecord, parent: Recipe, step: int, *, keep_data: bool) -> None:
    """Copies the parent's history into `record`. Without `keep_data`, the new run scans its datasets as usual."""
    recipe = record.recipe
    if problems := list(inheritance_problems(parent.spec, recipe.spec)):
        raise ProblemError(problems)
    record.run.step = record.furthest_step = recipe.first_step = step
    recipe.model.CopyFrom(parent.model)
    recipe.parent_position.CopyFrom(position_after(parent, step))
    # A parent that has yet to scan its own data still has the history of the run that it began from.
    history = parent.parent_journal if parent.HasField("parent_journal") else parent.journal
    _inherit_length(recipe, history)
    own = (revision.manifest_sha256 for revision in _revisions_up_to(parent, step))
    recipe.inherited_manifests.extend(dict.fromkeys(filter(None, [*parent.inherited_manifests, *own])))
    if keep_data and parent.HasField("held_out"):
        recipe.held_out.CopyFrom(parent.held_out)
    elif recipe.spec.validation.split and holds_out_alike(recipe, parent):  # Keeps the two runs' losses comparable.
        recipe.parent_held_out = parent.held_out.manifest_sha256 or parent.parent_held_out
    data = data_at(history, step)
    recoveries = [each for each in timeline(history) if each.HasField("relief") and each.step < step]
    journal = Journal(changes=[Change(step=data.step, revision=data.revision)])
    journal.changes.extend(recoveries if recipe.spec.device == parent.spec.device else ())
    if not keep_data:
        recipe.parent_journal.CopyFrom(journal)
    elif parent.HasField("parent_journal"):
        fix = "Leave out --keep-data, or start from the parent's own parent run."
        raise refusal("WRONG_STATE", "The parent run has not scanned its data yet, so it has none to keep.", fix)
    elif data.revision.datasets == recipe.spec.datasets and holds_out_alike(recipe, parent):
        recipe.journal.CopyFrom(journal)
        record.run.revisions.append(data.revision)
    else:
        reason = "The spec has other datasets or held-out images than the run whose data is to be kept."
        raise refusal("CANNOT_CHANGE", reason, "Restore them, or leave out --keep-data.", field="datasets")


def holds_out_alike(recipe: Recipe, parent: Recipe) -> bool:
    def held_out(spec: RunSpec) -> tuple[object, ...]:
        return list(spec.validation.datasets), spec.validation.split

    return held_out(recipe.written) == held_out(parent.written) or held_out(recipe.spec) == held_out(parent.spec)


def copy_files(recipe: Recipe, parent: Recipe, source: RunFolder, target: RunFolder) -> None:
    """Copies the checkpoint and the manifests, so that the parent run can be deleted."""
    with write_folder(target.checkpoint(recipe.first_step)) as partial:
        for file in source.kept(recipe.first_step).iterdir():
            link_or_copy(file, partial / file.name)
    scanned = (*_revisions_up_to(parent, recipe.first_step), parent.held_out)
    own = {each.manifest_sha256: source.manifest(each.scan) for each in scanned}
    inherited = filter(None, (*recipe.inherited_manifests, recipe.parent_held_out))
    copies = {target.inherited_manifest(each): own.get(each, source.inherited_manifest(each)) for each in inherited}
    kept = [change.revision for change in recipe.journal.changes if change.HasField("revision")]
    kept += [recipe.held_out] if recipe.HasField("held_out") else []
    copies |= {target.manifest(revision.scan): source.manifest(revision.scan) for revision in kept}
    target.inherited_manifest("").parent.mkdir(parents=True)
    for scan in source.shard_scans.glob("[!.]*"):  # Without them, the run would read every earlier shard again.
        target.shard_scans.mkdir(exist_ok=True)
        link_or_copy(scan, target.shard_scans / scan.name)
    for copy, original in copies.items():
        with suppress(FileNotFoundError):  # The job that needs the file reports it as missing.
            shutil.copyfile(original, copy)


def _inherit_length(recipe: Recipe, history: Journal) -> None:
    spec, step = recipe.spec, recipe.first_step
    if spec.HasField("epochs"):  # Epochs are counted over the parent's first datasets, which this run may never see.
        if problems := list(length_problems(spec, history.changes[0].revision.samples)):
            raise ProblemError(problems)
        spec.steps = length_of(spec, history)
        spec.ClearField("epochs")
    if total_steps(recipe) <= step:
        reason = f"The checkpoint is at step {step}, so the total length must be above that, but it is {spec.steps}."
        raise refusal("LENGTH", reason, f"--set steps={2 * step or 1000} --set epochs=null", field="steps")


def _revisions_up_to(recipe: Recipe, step: int) -> list[DatasetRevision]:
    return [each.revision for each in timeline(recipe.journal) if each.HasField("revision") and each.step <= step]
