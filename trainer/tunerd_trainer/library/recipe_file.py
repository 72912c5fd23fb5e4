"""The recipe that `library.train` keeps in a run's folder: created on the first call, updated on later ones."""

from pathlib import Path

from google.protobuf.json_format import MessageToDict, MessageToJson, Parse, ParseError

from tunerd_proto.internal import Job, Recipe
from tunerd_proto.v1 import DatasetRevision, Event, RunSpec
from tunerd_trainer.core.files import write_file
from tunerd_trainer.core.journal import MAX_STEPS, latest_revision, length_of, record_first_scan, spec_at, total_steps
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.problems import refusal
from tunerd_trainer.run import stages
from tunerd_trainer.run.checkpoints.record import saved_recipe
from tunerd_trainer.run.divergence import go_back, latest_step_before, noted_divergence
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.migration import migrate_recipe
from tunerd_trainer.run.validation.gates import has_plateaued
from tunerd_trainer.spec.optimizer import REWARM
from tunerd_trainer.spec.updates import GATES, LENGTH, RATES

FILE = "recipe.json"
# The run keeps what the handshake chose at its start, which depends on its length, the device and tunerd's version.
PLANNED = (
    "compile",
    "microbatch_size",
    "gradient_checkpointing",
    "sharding",
    "model.offloaded_blocks",
    "model.vae_tiling",
)


def pin_and_scan(job: Job, reporter: Reporter, *, keep_data: bool) -> None:
    """Completes `job.recipe`, which has only the specs. If the folder has a run, its stored recipe replaces it."""
    recipe, folder = job.recipe, RunFolder(Path(job.run_folder))
    if stored := stored_recipe(folder):
        _apply_changed_settings(stored, recipe.written, recipe.spec, folder)
        recipe.CopyFrom(stored)
    recipe.model.CopyFrom(stages.pin(job, reporter))
    if not stored:
        first = DatasetRevision(number=1, datasets=recipe.spec.datasets, device=recipe.spec.device)
        record_first_scan(recipe, stages.scan(job, first, reporter))
    elif not keep_data:
        _apply_changed_data(job, folder, reporter)
    write_file(folder.root / FILE, MessageToJson(recipe, preserving_proto_field_name=True).encode())


def stored_recipe(folder: RunFolder) -> Recipe | None:
    try:
        recipe: Recipe | None = Parse((folder.root / FILE).read_text(), Recipe())
    except (FileNotFoundError, ValueError, ParseError):
        recipe = saved_recipe(folder)
        if not recipe and (taken := [path for name in (FILE, "*/step-[0-9]*") for path in folder.root.glob(name)]):
            reason = f"{taken[0]} already exists, and does not belong to a run that tunerd can read."
            raise refusal("OUTPUT_TAKEN", reason, "Use another folder.") from None
    if recipe:
        migrate_recipe(recipe, folder)
    return recipe


def _apply_changed_settings(recipe: Recipe, written: RunSpec, spec: RunSpec, folder: RunFolder) -> None:
    """Applies a changed length, learning rate or gate to a stored run. Refuses any other change to the spec."""
    old, new = _settings(spec_at(recipe, MAX_STEPS)), _settings(spec)
    ignored = [key for key in PLANNED if _settings(written).get(key, "auto") == "auto"]
    changed = [key for key in old | new if old.get(key) != new.get(key) and key not in ignored]
    divergence = noted_divergence(folder) if set(changed) & set(RATES) else None
    step = latest_step_before(divergence, recipe, folder) if divergence else folder.saved_step()
    length = length_of(spec, recipe.journal)
    changeable = (*GATES, REWARM, *(LENGTH if length >= step else ()), *(RATES if length > step else ()))
    if frozen := [key for key in changed if key not in changeable]:
        reason = f"{folder.root} contains a run whose spec differs in: {', '.join(frozen)}."
        raise refusal("SPEC_CHANGED", reason, "Restore those settings, or use another folder.")
    if divergence:
        go_back(folder, step)
        for later in (each for each in recipe.journal.changes if each.step > step):
            later.step = step
            if later.HasField("revision"):
                later.revision.first_step = step
    if changed:
        keys = (*GATES, *LENGTH, REWARM, *(key for key in RATES if key in old | new))
        change = recipe.journal.changes.add(step=step, number=len(recipe.journal.changes), settings=spec, keys=keys)
        change.diverged_step, change.may_rewarm = divergence.step if divergence else 0, True


def _settings(spec: RunSpec) -> dict[str, object]:
    """Flattens the spec to keys such as `steps` and `optimizer.name`."""
    settings: dict[str, object] = {"lora.text_encoders": False}  # The same as unset.
    for name, value in MessageToDict(spec, preserving_proto_field_name=True).items():
        settings |= {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    return settings


def _apply_changed_data(job: Job, folder: RunFolder, reporter: Reporter) -> None:
    recipe, spec, saved = job.recipe, job.recipe.spec, folder.saved_step()
    now = DatasetRevision(number=latest_revision(recipe.journal).number + 1, datasets=spec.datasets, device=spec.device)
    changes = stages.compare(job, now, reporter)
    has_finished = saved >= total_steps(recipe) or has_plateaued(folder.scores(), range(saved + 1), spec)
    if has_finished and (changes.summary or changes.held_out_differs):
        difference = changes.summary or "the files of validation.datasets"
        reason = f"The run in {folder.root} has finished, and its data has changed since: {difference}."
        fix = "Raise steps, use another folder, or pass keep_data=True to get the existing result."
        raise refusal("DATA_CHANGED", reason, fix)
    if changes.held_out_differs:
        reporter.event(Event(notice="validation.datasets have changed, but the run keeps its held-out images."))
    if not changes.summary:
        return
    revision = stages.scan(job, now, reporter).revision
    revision.first_step = saved
    recipe.journal.changes.add(step=saved, number=len(recipe.journal.changes), revision=revision)
    reporter.event(Event(notice=f"Resuming at step {saved} with the changed data: {changes.summary}."))
