"""The recipe that `library.train` keeps in a run's folder: made the first time, and brought up to date after that."""

from pathlib import Path

from google.protobuf.json_format import MessageToDict, MessageToJson, Parse, ParseError

from tunerd_proto.internal.stored_pb2 import Change, Recipe
from tunerd_proto.v1.run_pb2 import DatasetRevision, Event
from tunerd_proto.v1.spec_pb2 import RunSpec
from tunerd_trainer.checkpoints.record import saved_recipe
from tunerd_trainer.data.scan import compare, scan
from tunerd_trainer.files import write_file
from tunerd_trainer.handshake.updates import LENGTH
from tunerd_trainer.models.pinning import pin_model
from tunerd_trainer.models.vae_check import require_matching_vae
from tunerd_trainer.problems import refusal
from tunerd_trainer.run.divergence import go_back, last_sound_step, noted_divergence
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.journal import MAX_STEPS, latest_revision, length_of, spec_at, total_steps
from tunerd_trainer.run.migration import migrate_recipe
from tunerd_trainer.run.reporting import Reporter
from tunerd_trainer.validation.gates import has_plateaued

FILE = "recipe.json"
RATES = ("optimizer.learning_rate", "optimizer.min_learning_rate")
GATES = ("gates.max_validation_loss", "gates.min_improvement")


def recipe_in(
    folder: RunFolder, written: RunSpec, spec: RunSpec, cache: Path, reporter: Reporter, *, keep_data: bool
) -> Recipe:
    """`spec` is `written` with its defaults."""
    if recipe := _stored(folder):
        _take_up_settings(recipe, written, spec, folder)
        recipe.model.CopyFrom(pin_model(spec, cache, reporter, recipe.model))
        if not keep_data:
            _take_up_data(recipe, folder, cache, reporter)
    else:
        recipe = Recipe(spec=spec, written=written, model=pin_model(spec, cache, reporter))
        require_matching_vae(spec, may_download=True)
        scanned = scan(
            DatasetRevision(number=1, datasets=spec.datasets, device=spec.device), recipe, folder, cache, reporter
        )
        recipe.journal.changes.append(Change(revision=scanned.revision))
        if scanned.HasField("held_out"):
            recipe.held_out.CopyFrom(scanned.held_out)
    write_file(folder.root / FILE, MessageToJson(recipe, preserving_proto_field_name=True).encode())
    return recipe


def _stored(folder: RunFolder) -> Recipe | None:
    try:
        recipe: Recipe | None = Parse((folder.root / FILE).read_text(), Recipe())
    except (FileNotFoundError, ValueError, ParseError):
        recipe = saved_recipe(folder)
        if not recipe and (taken := [path for name in (FILE, "*/step-[0-9]*") for path in folder.root.glob(name)]):
            reason = f"{taken[0]} is in the way, and is not part of a run that can be read."
            raise refusal("OUTPUT_TAKEN", reason, "Use another folder.") from None
    if recipe:
        migrate_recipe(recipe, folder)
    return recipe


def _take_up_settings(recipe: Recipe, written: RunSpec, spec: RunSpec, folder: RunFolder) -> None:
    """The length, the rate and the gates. Any other change to the spec is refused."""
    old, new = _settings(spec_at(recipe, MAX_STEPS)), _settings(spec)
    unwritten = ["compile"] if written.compile in ("", "auto") else []  # Its default follows the length.
    changed = [key for key in old | new if old.get(key) != new.get(key) and key not in unwritten]
    divergence = noted_divergence(folder) if set(changed) & set(RATES) else None
    step = last_sound_step(divergence, recipe, folder) if divergence else folder.saved_step()
    length = length_of(spec, recipe.journal)
    free = (*GATES, *(LENGTH if length >= step else ()), *(RATES if length > step else ()))
    if frozen := [key for key in changed if key not in free]:
        reason = f"{folder.root} holds a run that differs in: {', '.join(frozen)}."
        raise refusal("SPEC_CHANGED", reason, "Put that back, or use another folder.")
    if divergence:
        go_back(folder, step)
        for later in (each for each in recipe.journal.changes if each.step > step):
            later.step = step
            if later.HasField("revision"):
                later.revision.first_step = step
    if changed:
        keys = (*GATES, *LENGTH, *RATES)
        change = recipe.journal.changes.add(step=step, number=len(recipe.journal.changes), settings=spec, keys=keys)
        change.diverged_step = divergence.step if divergence else 0


def _settings(spec: RunSpec) -> dict[str, object]:
    """By keys such as `steps` and `optimizer.name`."""
    settings: dict[str, object] = {}
    for name, value in MessageToDict(spec, preserving_proto_field_name=True).items():
        settings |= {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    return settings


def _take_up_data(recipe: Recipe, folder: RunFolder, cache: Path, reporter: Reporter) -> None:
    spec, saved = recipe.spec, folder.saved_step()
    now = DatasetRevision(number=latest_revision(recipe.journal).number + 1, datasets=spec.datasets, device=spec.device)
    changes = compare(now, recipe, folder, cache, reporter)
    has_finished = saved >= total_steps(recipe) or has_plateaued(folder.losses(), range(saved + 1), spec.early_stopping)
    if has_finished and (changes.summary or changes.held_out_differs):
        difference = changes.summary or "the files of validation.datasets"
        reason = f"The run in {folder.root} has finished, and its data has changed since: {difference}."
        fix = "Give it more steps, use another folder, or pass keep_data=True for the result as it is."
        raise refusal("DATA_CHANGED", reason, fix)
    if changes.held_out_differs:
        reporter.event(Event(notice="validation.datasets have changed, but the run keeps its held-out images."))
    if not changes.summary:
        return
    revision = scan(now, recipe, folder, cache, reporter).revision
    revision.first_step = saved
    recipe.journal.changes.add(step=saved, number=len(recipe.journal.changes), revision=revision)
    reporter.event(Event(notice=f"Resuming at step {saved}, with the data as it is now: {changes.summary}."))
