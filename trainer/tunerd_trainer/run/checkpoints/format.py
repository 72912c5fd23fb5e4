"""Checkpoints on disk: two safetensors files and a JSON file that holds the rest, with their checksums."""

from pathlib import Path
from typing import Any

from torch import Tensor

from tunerd_proto.internal import Recipe
from tunerd_proto.v1 import Event
from tunerd_trainer.core.files import remove_partials, write_folder
from tunerd_trainer.core.journal import spec_at
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.core.tensor_files import is_finite, tensor_names, tensor_reader, write_tensors
from tunerd_trainer.engine.state import TrainState
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.run.checkpoints.record import verified_record, write_record
from tunerd_trainer.run.checkpoints.snapshot import Read, Snapshot, ema_key, restore_optimizer, restore_weights
from tunerd_trainer.run.divergence import not_finite
from tunerd_trainer.run.folder import RunFolder

WEIGHTS, OPTIMIZER = "weights.safetensors", "optimizer.safetensors"


def write_checkpoint(path: Path, step: int, recipe: Recipe, snapshot: Snapshot) -> None:
    """Weights that are not finite are never saved, so they cannot push a sound checkpoint out."""

    def finite(key: str, tensor: Tensor) -> Tensor:
        if not is_finite(fetched := snapshot.fetch(key, tensor)):
            raise not_finite(f"After step {step}, the weights of {key} are not finite.", spec_at(recipe, step))
        return fetched

    with write_folder(path) as partial:
        files = {
            WEIGHTS: write_tensors(partial / WEIGHTS, snapshot.weights, finite),
            OPTIMIZER: write_tensors(partial / OPTIMIZER, snapshot.optimizer_tensors, snapshot.fetch),
        }
        write_record(partial, step, recipe, files, snapshot.values)


def latest_valid_step(folder: RunFolder, first_step: int, reporter: Reporter) -> int:
    """0 if there is no checkpoint. Damaged ones are set aside."""
    remove_partials(folder.checkpoint(0).parent)
    for checkpoint in reversed(folder.checkpoints()):
        path = folder.checkpoint(checkpoint.step)
        try:
            for name in reporter.track("verify checkpoint", (WEIGHTS, OPTIMIZER)):
                verified_record(path, name)
            return checkpoint.step
        except ProblemError as error:
            (problem,) = error.problems
            if problem.code != "CHECKPOINT_DAMAGED":
                raise
            problem.fix = "The run goes back to the checkpoint before it, or to its start."
            reporter.warn(problem)
            folder.set_aside_checkpoint(checkpoint.step, "damaged")
    if first_step:
        reason = "The run began from another's checkpoint, and has no sound one left."
        raise refusal("CHECKPOINT_DAMAGED", reason, "Start it again.")
    return 0


def restore(state: TrainState, folder: RunFolder, step: int, reporter: Reporter) -> None:
    """From a sound checkpoint, whatever number of processes wrote it. At step 0 there may be none."""
    if not (path := folder.checkpoint(step)).exists() and not step:
        return
    record, ours = verified_record(path), state.spec
    theirs = record["recipe"]["spec"]
    restore_weights(state.weights, tensor_reader(path / WEIGHTS), state.distribution.own_part)
    saved_with = (theirs["optimizer"]["name"], theirs["precision"], theirs["device"])
    if saved_with == (ours.optimizer.name, ours.precision, ours.device):
        restore_optimizer(state, record["state"], tensor_reader(path / OPTIMIZER))
    elif state.ranks.is_main:  # It is another run's, from which this one began.
        notice = "The optimizer starts afresh, since it, the precision or the device has changed."
        reporter.event(Event(notice=notice))
    if state.ema:  # Another run may have had none. Then it begins at the weights.
        read = result_reader(path, record)
        for name, tensor in state.ema.tensors.items():
            tensor.copy_(state.distribution.own_part(read(name)))
    state.steps_done = step


def result_reader(path: Path, record: dict[str, Any], *, ema: bool = True) -> Read:
    """Reads a checkpoint's weights by name; with `ema`, their averages where it has them."""
    weights = tensor_reader(path / WEIGHTS)
    if not ema or not record["recipe"]["spec"].get("ema"):
        return weights
    others, averaged = tensor_reader(path / OPTIMIZER), set(tensor_names(path / OPTIMIZER))
    return lambda name: others(ema_key(name)) if ema_key(name) in averaged else weights(name)


def verified_result(path: Path, *, ema: bool) -> Read:
    return result_reader(path, verified_record(path, WEIGHTS, *[OPTIMIZER] * ema), ema=ema)
