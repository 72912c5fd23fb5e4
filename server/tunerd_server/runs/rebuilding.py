"""Rebuilds a run from its folder, when the database has lost it."""

import logging
import time

from tunerd_proto.internal import Recipe, RunRecord
from tunerd_proto.scores import measured
from tunerd_proto.v1 import RUN_STATE_PAUSED, Event, Problem, Run, Validation
from tunerd_server.runs.labels import read_labels
from tunerd_server.runs.ledger import Ledger
from tunerd_server.runs.resources import Resources
from tunerd_trainer.core.journal import data_at, timeline
from tunerd_trainer.run.checkpoints.record import saved_recipe
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.migration import migrate_recipe

log = logging.getLogger(__name__)


def rebuild_run(run_id: str, resources: Resources) -> None:
    """Restores the run as paused at its newest checkpoint. A folder with no checkpoint of its own is left alone."""
    folder = RunFolder(resources.runs_dir / run_id)
    if not (recipe := saved_recipe(folder)) or not _is_own(recipe, folder):
        log.warning("%s is not a run that can be rebuilt. It is left alone, and no run can use its name.", folder.root)
        return
    migrate_recipe(recipe, folder)
    changes, step = timeline(recipe.journal), folder.saved_step()  # Changes not yet prepared are lost.
    for change in [change for change in recipe.journal.changes if change.reserved]:
        recipe.journal.changes.remove(change)
    for number, change in enumerate(changes, -len(changes)):  # New changes are numbered from 1 again, and must win.
        change.number = number
    revision = data_at(recipe.journal, step).revision.number
    run = Run(id=run_id, family=recipe.model.family, step=step, dataset_revision=revision)
    run.revisions.extend(change.revision for change in changes if change.HasField("revision"))
    run.labels.update(read_labels(folder))
    run.pinned = folder.pin.exists()
    for scores in list(folder.scores().values())[-1:]:
        run.last_validation.CopyFrom(Validation(step=scores.step, loss=measured(scores).get("loss")))
    run.create_time.GetCurrentTime()
    record = RunRecord(run=run, recipe=recipe, furthest_step=step, ticket=time.time_ns())
    record.outdated_exports.extend(folder.export_folders())  # Their checksums were lost, so they may be damaged.
    files = (path for kind in ("validations", "exports") for path in folder.root.glob(f"{kind}/step-*/**/*"))
    artifacts = [folder.artifact(path) for path in files if path.is_file()]
    reason = f"The database had lost this run. It was rebuilt from its checkpoint of step {step}, without its events."
    ledger = Ledger(record, resources)
    with ledger.change():
        resources.store.put_artifacts(run_id, artifacts)
        ledger.show_recipe()
        ledger.emit(Event(warning=Problem(code="RUN_REBUILT", reason=reason)))
        ledger.enter(RUN_STATE_PAUSED)


def _is_own(recipe: Recipe, folder: RunFolder) -> bool:
    """False if `recipe` belongs to the parent run, whose checkpoint this run started from."""
    inherited = {path.stem for path in folder.inherited_manifest("").parent.glob("*.arrow")}
    return inherited <= {*recipe.inherited_manifests, recipe.parent_held_out}
