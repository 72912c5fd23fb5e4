"""Reads a run's journal: which data and settings apply at each step, and when the run ends."""

from collections.abc import Iterator
from copy import deepcopy
from fractions import Fraction
from math import ceil

from google.protobuf.field_mask_pb2 import FieldMask

from tunerd_proto.internal import Change, Journal, Recipe, Scanned
from tunerd_proto.v1 import DatasetRevision, Problem, RunSpec, ValidationSpec
from tunerd_trainer.problems import fixable

MAX_STEPS = 2**31 - 2  # Steps are 32-bit numbers in the API, and a fence names the one after the last.


def timeline(journal: Journal) -> list[Change]:
    """The prepared changes, in the order that they take effect."""
    return sorted((each for each in journal.changes if not each.reserved), key=lambda each: (each.step, each.number))


def must_wait(journal: Journal, step: int) -> bool:
    return any(change.reserved and change.step <= step for change in journal.changes)


def data_at(journal: Journal, step: int) -> Change:
    """The change whose revision is trained on once `step` steps are done."""
    return [change for change in timeline(journal) if change.step <= step and change.HasField("revision")][-1]


def spec_at(recipe: Recipe, step: int) -> RunSpec:
    spec = deepcopy(recipe.spec)
    for change in timeline(recipe.journal):
        if change.step <= step:
            apply_change(spec, change)
    return spec


def written_spec_at(recipe: Recipe, step: int) -> RunSpec:
    """Like `spec_at`, but without defaults filled in, except those of swapped datasets."""
    spec = deepcopy(recipe.written)
    for change in timeline(recipe.journal):
        if change.step <= step and change.operation_id:
            apply_change(spec, change)
            apply_change(spec, Change(keys=change.cleared_keys))
    return spec


def latest_revision(journal: Journal) -> DatasetRevision:
    """The last scheduled revision, whether or not the run has reached it."""
    return data_at(journal, MAX_STEPS).revision


def specs_of(recipe: Recipe) -> list[RunSpec]:
    """The initial spec, then the settings of each update."""
    return [recipe.spec, *(change.settings for change in recipe.journal.changes)]


def prompts_of(recipe: Recipe) -> list[str]:
    """The validation prompts of every step, negative ones included."""
    return [prompt for spec in specs_of(recipe) for prompt in texts_in(spec.validation)]


def apply_change(spec: RunSpec, change: Change) -> None:
    for key in change.keys:
        owner, _, name = key.rpartition(".")
        (getattr(spec, owner) if owner else spec).ClearField(name)  # type: ignore[arg-type]
    FieldMask(paths=change.keys).MergeMessage(change.settings, spec)
    if change.HasField("revision"):
        del spec.datasets[:]
        spec.datasets.extend(change.revision.datasets)


def length_of(spec: RunSpec, journal: Journal) -> int:
    """The run's length in steps. A length in epochs gives 0 until the first datasets are scanned."""
    if spec.HasField("steps") or not journal.changes:
        return spec.steps
    return min(_steps_in_epochs(spec, journal.changes[0].revision.samples), MAX_STEPS)


def length_problems(spec: RunSpec, samples_per_epoch: int) -> Iterator[Problem]:
    if (steps := _steps_in_epochs(spec, samples_per_epoch)) > MAX_STEPS:
        reason = f"Epochs of {samples_per_epoch:,} samples add up to {steps:,} steps. The limit is {MAX_STEPS:,}."
        yield fixable("OUT_OF_RANGE", "epochs", reason, ["epochs=1"])


def _steps_in_epochs(spec: RunSpec, samples_per_epoch: int) -> int:
    """Uses fractions, since in floats 1.1 epochs of 50 samples would round up to 56 steps."""
    return ceil(Fraction(str(spec.epochs)) * samples_per_epoch / spec.batch_size)


def total_steps(recipe: Recipe) -> int:
    """The step at which the run will end, given the updates of `steps` that it will reach."""
    total = length_of(recipe.spec, recipe.journal)
    for change in timeline(recipe.journal):
        if "steps" in change.keys and (change.step <= total or not total):
            total = length_of(spec_at(recipe, change.step), recipe.journal)
    return total


def spans(journal: Journal, start: int, stop: int) -> list[tuple[Change, range]]:
    """Each revision, with the steps between `start` and `stop` that it governs.

    A revision that is still being prepared may fail, so it does not shorten the previous revision's span.
    """
    swaps = [change for change in timeline(journal) if change.HasField("revision")]
    ends = [*(change.step for change in swaps[1:]), stop]
    return [(change, range(max(change.step, start), min(end, stop))) for change, end in zip(swaps, ends, strict=False)]


def record_first_scan(recipe: Recipe, scanned: Scanned) -> DatasetRevision:
    """Starts the journal with the scanned data. A fork with the same samples as its parent continues their order."""
    first, *oom_changes = recipe.parent_journal.changes if scanned.is_as_parents else [Change(step=recipe.first_step)]
    scanned.revision.first_step = first.step
    if scanned.HasField("held_out"):
        recipe.held_out.CopyFrom(scanned.held_out)
    recipe.journal.changes.insert(0, Change(step=first.step, revision=scanned.revision))
    recipe.journal.changes.extend(oom_changes)
    recipe.ClearField("parent_journal")
    return scanned.revision


def prompts_in(validation: ValidationSpec) -> list[str]:
    library, edits = validation.prompt_library, (edit.prompt for edit in validation.edits)
    return [*validation.prompts, *(library[name] for name in sorted(library)), *edits]


def texts_in(validation: ValidationSpec) -> list[str]:
    """Every text that must be encoded to generate the validation images."""
    return [*prompts_in(validation), *validation.drift_prompts, validation.negative_prompt]
