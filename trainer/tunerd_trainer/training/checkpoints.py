"""Checkpoints on disk: two safetensors files and a JSON file that holds the rest, with their checksums."""

import json
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from google.protobuf.json_format import MessageToDict
from safetensors.torch import load_file, save_file

from tunerd_proto.internal.job_pb2 import Journal, Recipe
from tunerd_proto.v1.run_pb2 import Event
from tunerd_trainer.context import RunContext
from tunerd_trainer.files import key_of, remove_folder, remove_partials, sha256_of, write_folder
from tunerd_trainer.problems import ProblemError, problem_from, refusal
from tunerd_trainer.training.state import Snapshot, restore_snapshot, take_snapshot
from tunerd_trainer.training.step import Learner

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
WEIGHTS, OPTIMIZER, RECORD = "weights.safetensors", "optimizer.safetensors", "checkpoint.json"


def write_checkpoint(path: Path, step: int, recipe: Recipe, snapshot: Snapshot) -> None:
    with write_folder(path) as partial:
        save_file(snapshot.weights, partial / WEIGHTS, {"format": "pt"})
        save_file(snapshot.optimizer_tensors, partial / OPTIMIZER)
        record = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "recipe": MessageToDict(recipe, preserving_proto_field_name=True),
            "files": {name: sha256_of(partial / name) for name in (WEIGHTS, OPTIMIZER)},
            "state": snapshot.values,
        }
        (partial / RECORD).write_text(json.dumps({**record, "sha256": _digest(record)}))


def verified_record(path: Path, *files: str) -> dict[str, Any]:
    """The checkpoint's JSON, once it and `files` have matched their checksums."""
    try:
        record: dict[str, Any] = json.loads((path / RECORD).read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            reason = f"{path} has format {record['format_version']}, and this tunerd reads up to {FORMAT_VERSION}."
            raise refusal("FORMAT_TOO_NEW", reason, "Upgrade tunerd.")
        damaged = [RECORD] if record.pop("sha256") != _digest(record) else []
        damaged += [name for name in files if sha256_of(path / name) != record["files"][name]]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise refusal("CHECKPOINT_DAMAGED", f"The checkpoint {path} cannot be read: {error}.") from error
    if damaged:
        raise refusal("CHECKPOINT_DAMAGED", f"{path / damaged[0]} does not match its checksum.")
    return record


def restore_newest(context: RunContext, learner: Learner) -> int:
    """Restores the newest sound checkpoint, if there is one, and returns its step."""
    remove_partials(context.folder.checkpoint(0).parent)
    for checkpoint in reversed(context.folder.checkpoints()):
        path = context.folder.checkpoint(checkpoint.step)
        try:
            record = verified_record(path, WEIGHTS, OPTIMIZER)
        except ProblemError as error:
            (problem,) = error.problems
            if problem.code != "CHECKPOINT_DAMAGED":
                raise
            problem.fix = "The run goes back to the checkpoint before it, or to its start."
            context.reporter.warn(problem)
            remove_folder(aside := path.with_suffix(".damaged"))
            path.rename(aside)
        else:
            restore_snapshot(learner, Snapshot(load_file(path / WEIGHTS), load_file(path / OPTIMIZER), record["state"]))
            return checkpoint.step
    return 0


class CheckpointWriter:
    """Writes one checkpoint at a time, in the background. A failure is reported, not raised."""

    def __init__(self, context: RunContext, learner: Learner) -> None:
        self._context, self._learner = context, learner
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._writing: Future[bool] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown()

    def save(self, step: int, journal: Journal, tag: int = 0) -> Future[bool]:
        if self._writing:
            self._writing.result()  # Two copies of a large state might not fit in the host's memory.
        snapshot = None if self._context.folder.checkpoint(step).exists() else take_snapshot(self._learner)
        recipe = Recipe(spec=self._context.spec, model=self._context.recipe.model, journal=journal)
        self._writing = self._thread.submit(self._write, step, recipe, snapshot, tag)
        return self._writing

    def _write(self, step: int, recipe: Recipe, snapshot: Snapshot | None, tag: int) -> bool:
        folder, reporter = self._context.folder, self._context.reporter
        try:
            if snapshot:
                write_checkpoint(folder.checkpoint(step), step, recipe, snapshot)
            *older, newest = folder.checkpoints()
            for old in older[: max(0, len(older) + 1 - recipe.spec.checkpoint.keep)]:
                remove_folder(folder.checkpoint(old.step))
        except Exception as error:
            log.exception("The checkpoint of step %d failed", step)
            reporter.warn(
                problem_from(error, "CHECKPOINT_FAILED", f"The checkpoint of step {step} was not written"), tag
            )
            return False
        if snapshot or tag:
            reporter.event(Event(step=step, checkpoint=newest), tag)
        return True


def _digest(record: dict[str, Any]) -> str:
    return key_of(json.dumps(record, sort_keys=True))
