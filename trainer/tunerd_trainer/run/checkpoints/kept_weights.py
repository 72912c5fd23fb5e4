"""Keeps the weights of validated steps, each as a checkpoint without the optimizer's state."""

import logging
import shutil
from pathlib import Path

from tunerd_proto.internal import Recipe
from tunerd_trainer.core.choices import PIPELINE_METHODS
from tunerd_trainer.core.journal import spec_at, total_steps
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.core.tensor_files import tensor_outlines, tensor_reader
from tunerd_trainer.engine.ranks import is_group_broken
from tunerd_trainer.models.pinning import path_in
from tunerd_trainer.problems import problem_from, refusal
from tunerd_trainer.run.checkpoints.format import OPTIMIZER, WEIGHTS, write_checkpoint
from tunerd_trainer.run.checkpoints.snapshot import Snapshot, ema_key
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.spec.weights_budget import thinned, weights_budget

log = logging.getLogger(__name__)


def keep_weights(
    folder: RunFolder, step: int, recipe: Recipe, snapshot: Snapshot, checkpoint_bytes: int, reporter: Reporter
) -> None:
    """Thins out the earlier steps' weights to stay within the budget. A failure is reported, not raised."""
    try:
        steps = sorted({step, *folder.steps_with_weights()})
        staying = thinned(steps, weights_budget(spec_at(recipe, step)) / snapshot.size)
        for each in set(steps) - set(staying):
            folder.retire(folder.weights(each))
        if step not in staying:
            return
        if shutil.disk_usage(folder.root).free < snapshot.size + _reserve(
            folder, step, recipe, snapshot.size, checkpoint_bytes
        ):
            raise refusal("DISK_FULL", "the disk's remaining space is needed for checkpoints and the export.")
        twin = folder.checkpoint(step) if folder.checkpoint(step).exists() else None
        write_checkpoint(folder.weights(step), step, recipe, snapshot, twin)
    except Exception as error:
        if is_group_broken(error):
            raise
        log.exception("The weights of step %d were not kept", step)
        reporter.warn(problem_from(error, "WEIGHTS_NOT_KEPT", f"The weights of step {step} were not kept"))


def _reserve(folder: RunFolder, step: int, recipe: Recipe, weights_bytes: int, checkpoint_bytes: int) -> int:
    """The disk that the run may still need: for its newest checkpoints, its best, one being written, and its export."""
    spec = spec_at(recipe, step)
    periodic = (total_steps(recipe) - step) // spec.checkpoint.every if spec.checkpoint.every else 0
    checkpoints = max(1, min(periodic + 3, spec.checkpoint.keep + 2 - len(folder.checkpoints())))
    copied = (path_in(recipe.model, name) for name in recipe.model.files if spec.method in PIPELINE_METHODS)
    return (
        checkpoints * checkpoint_bytes
        + 2 * weights_bytes
        + sum(each.stat().st_size for each in copied if each.exists())
    )


def saved_weights(checkpoint: Path) -> Snapshot:
    """A checkpoint's weights and EMA, for `keep_weights`. Each tensor of the EMA is read only when it is fetched."""
    weights, others = tensor_outlines(checkpoint / WEIGHTS), tensor_outlines(checkpoint / OPTIMIZER)
    ema, read = (
        {key: others[key] for key in map(ema_key, weights) if key in others},
        tensor_reader(checkpoint / OPTIMIZER),
    )
    return Snapshot(weights, ema, {}, lambda key, _: read(key))
