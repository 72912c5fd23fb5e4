"""Checkpoints on disk: two safetensors files and a JSON file with their checksums and the remaining state."""

from pathlib import Path
from typing import Any

from torch import Tensor

from tunerd_proto.internal import Recipe
from tunerd_proto.v1 import Event
from tunerd_trainer.core.files import link_or_copy, remove_partials, write_folder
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


def write_checkpoint(path: Path, step: int, recipe: Recipe, snapshot: Snapshot, twin: Path | None = None) -> None:
    """Refuses weights that are not finite, so that they never displace a valid checkpoint.

    `twin` is a checkpoint with the same weights, whose file is then linked instead of written again.
    """

    def finite(key: str, tensor: Tensor) -> Tensor:
        if not is_finite(fetched := snapshot.fetch(key, tensor)):
            raise not_finite(f"After step {step}, the weights of {key} are not finite.", spec_at(recipe, step))
        return fetched

    with write_folder(path) as partial:
        if twin:
            link_or_copy(twin / WEIGHTS, partial / WEIGHTS)
            files = {WEIGHTS: verified_record(twin)["files"][WEIGHTS]}
        else:
            files = {WEIGHTS: write_tensors(partial / WEIGHTS, snapshot.weights, finite)}
        files[OPTIMIZER] = write_tensors(partial / OPTIMIZER, snapshot.optimizer_tensors, snapshot.fetch)
        write_record(partial, step, recipe, files, snapshot.values)


def latest_valid_step(folder: RunFolder, first_step: int, reporter: Reporter) -> int:
    """The step of the newest valid checkpoint, or 0 if there is none. Damaged checkpoints are set aside."""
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
            problem.fix = "The run resumes from the previous checkpoint, or from its start if there is none."
            reporter.warn(problem)
            folder.set_aside_checkpoint(checkpoint.step, "damaged")
    if first_step:
        reason = "The run was forked from another run's checkpoint, and has no valid checkpoint left."
        raise refusal("CHECKPOINT_DAMAGED", reason, "Fork the parent run again with `tunerd start --from`.")
    return 0


def restore(state: TrainState, folder: RunFolder, step: int, reporter: Reporter) -> None:
    """Loads a verified checkpoint, written by any number of processes. At step 0 there may be no checkpoint."""
    if not (path := folder.checkpoint(step)).exists() and not step:
        return
    record, spec = verified_record(path), state.spec
    saved = record["recipe"]["spec"]
    restore_weights(state.weights, tensor_reader(path / WEIGHTS), state.distribution.own_part)
    saved_with = (saved["optimizer"]["name"], saved["precision"], saved["device"])
    if record["state"] and saved_with == (spec.optimizer.name, spec.precision, spec.device):
        restore_optimizer(state, record["state"], tensor_reader(path / OPTIMIZER))
    elif state.ranks.is_main:  # The checkpoint is from the parent of a fork.
        why = "the optimizer, the precision or the device has changed"
        why = why if record["state"] else f"only the weights of step {step} were kept"
        reporter.event(Event(notice=f"The optimizer state starts afresh, because {why}."))
    if state.ema:  # If a fork's parent had no EMA, the EMA starts from the weights.
        read = result_reader(path, record)
        for name, tensor in state.ema.tensors.items():
            tensor.copy_(state.distribution.own_part(read(name)))
    state.steps_done = step


def result_reader(path: Path, record: dict[str, Any], *, ema: bool = True) -> Read:
    """Reads a checkpoint's weights by name; with `ema`, their EMA values where it has them."""
    weights = tensor_reader(path / WEIGHTS)
    if not ema or not record["recipe"]["spec"].get("ema"):
        return weights
    optimizer, keys = tensor_reader(path / OPTIMIZER), set(tensor_names(path / OPTIMIZER))
    return lambda name: optimizer(ema_key(name)) if ema_key(name) in keys else weights(name)


def verified_result(path: Path, *, ema: bool) -> Read:
    files = (WEIGHTS, OPTIMIZER) if ema else (WEIGHTS,)
    return result_reader(path, verified_record(path, *files), ema=ema)
