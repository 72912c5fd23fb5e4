"""Where a run keeps its files."""

import fcntl
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tunerd_proto.dataset_files import sha256_of
from tunerd_proto.scores import cost, measured
from tunerd_proto.v1 import Artifact, Checkpoint, ExportSpec, RunSpec, Scores
from tunerd_trainer.core.files import remove_folder, remove_partials, write_file
from tunerd_trainer.spec.exports import export_options

RECORD, SCORES = "checkpoint.json", "scores.json"
LOSSES = "losses.json"  # What 0.1.0 stored in place of the scores. It is read until they are first written.


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def log(self) -> Path:
        return self.root / "log.txt"

    @property
    def divergence(self) -> Path:
        return self.root / "divergence.json"

    @property
    def labels(self) -> Path:
        return self.root / "labels.json"

    @property
    def pin(self) -> Path:
        """Exists while the run is pinned, for when the database is lost."""
        return self.root / "pinned"

    @property
    def held_out_names(self) -> Path:
        """For the daemon, which cannot read a manifest."""
        return self.root / "revisions" / "held-out.json"

    def manifest(self, revision: int) -> Path:
        return self.root / "revisions" / f"{revision}.arrow"

    @property
    def shard_scans(self) -> Path:
        return self.root / "revisions" / "shards"

    def inherited_manifest(self, sha256: str) -> Path:
        return self.root / "revisions" / "inherited" / f"{sha256}.arrow"

    def checkpoint(self, step: int) -> Path:
        return self.root / "checkpoints" / _step_name(step)

    def weights(self, step: int) -> Path:
        return self.root / "weights" / _step_name(step)

    def embeddings(self, key: str) -> Path:
        return self.root / "embeddings" / f"{key}.safetensors"

    def validation(self, step: int, label: str = "") -> Path:
        return self.root / "validations" / _step_name(step, label)

    def references(self, name: str) -> Path:
        return self.root / "references" / name

    def has_validated(self) -> bool:
        return any(self.root.glob("validations/step-*"))

    def export(self, step: int, label: str = "") -> Path:
        return self.root / "exports" / _step_name(step, label)

    def export_folders(self) -> list[str]:
        """The exports' paths relative to the run's folder, which are the prefixes of their artifacts' names."""
        return sorted(path.relative_to(self.root).as_posix() for path in self.root.glob("exports/step-*"))

    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints on disk, oldest first."""
        found, lowest = [], _lowest_losses_so_far(self.scores())
        for step in self._steps_in("checkpoints"):
            with suppress(FileNotFoundError):  # The worker may prune one while we look.
                folder = self.checkpoint(step)
                size, written = sum(file.stat().st_size for file in folder.iterdir()), folder.stat().st_mtime_ns
                found.append(Checkpoint(step=step, size_bytes=size, validation_loss=lowest.get(step)))
                found[-1].create_time.FromNanoseconds(written)
        return found

    def steps_with_weights(self) -> list[int]:
        """The validated steps whose weights are kept, in ascending order."""
        return self._steps_in("weights")

    def kept_steps(self) -> list[int]:
        return sorted({*self._steps_in("checkpoints"), *self.steps_with_weights()})

    def kept(self, step: int) -> Path:
        """The folder to read a kept step from: its checkpoint if it has one, and otherwise its weights."""
        return self.checkpoint(step) if self.checkpoint(step).exists() else self.weights(step)

    @contextmanager
    def reading(self, step: int) -> Iterator[bool]:
        """Yields whether the step is kept. During the block, no process's `retire` removes it."""
        with _locked(self.checkpoint(step), fcntl.LOCK_SH) as whole, _locked(self.weights(step), fcntl.LOCK_SH) as part:
            yield whole or part

    def retire(self, saved: Path) -> None:
        """Removes a checkpoint or a step's weights, unless they are being read."""
        with _locked(saved, fcntl.LOCK_EX) as is_free:
            if is_free:
                remove_folder(saved)

    def set_aside_checkpoint(self, step: int, why: str) -> None:
        """Renames the checkpoint so that the run ignores it, but the user can still inspect it."""
        remove_folder(aside := self.checkpoint(step).with_suffix(f".{why}"))
        self.checkpoint(step).rename(aside)

    def scores(self) -> dict[int, Scores]:
        """The periodic validations' scores by step, in ascending order. 0 is the base model."""
        with suppress(FileNotFoundError, ValueError, TypeError):
            return {each["step"]: Scores(**each) for each in json.loads((self.root / SCORES).read_bytes())}
        with suppress(FileNotFoundError, ValueError):
            losses = sorted((int(step), loss) for step, loss in json.loads((self.root / LOSSES).read_bytes()).items())
            return {step: Scores(step=step, loss=loss) for step, loss in losses}
        return {}

    def write_scores(self, scores: Iterable[Scores]) -> None:
        ordered = sorted(scores, key=lambda each: each.step)
        rows = [{"step": each.step, **measured(each), "basis": dict(each.basis)} for each in ordered]
        write_file(self.root / SCORES, json.dumps(rows).encode())

    def saved_step(self) -> int:
        """The step from which the run would resume."""
        return max(self._steps_in("checkpoints"), default=0)

    def remove_partials(self) -> None:
        """Removes half-written files. Call it only while none of this run's jobs is running."""
        for kind in ("checkpoints", "weights", "validations", "references", "exports"):
            remove_partials(self.root / kind)

    def artifact(self, path: Path) -> Artifact:
        name = path.relative_to(self.root).as_posix()
        return Artifact(name=name, size_bytes=path.stat().st_size, sha256=sha256_of(path))

    def _steps_in(self, kind: str) -> list[int]:
        numbers = (folder.name.removeprefix("step-") for folder in self.root.glob(f"{kind}/step-*"))
        return sorted(int(number) for number in numbers if number.isdigit())


@contextmanager
def _locked(saved: Path, kind: int) -> Iterator[bool]:
    with ExitStack() as stack:
        may_use = True
        try:  # NFS locks only a file that is open for writing.
            file = stack.enter_context((saved / RECORD).open("r+b"))
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except OSError as error:  # Not a conflict if the file is missing or the file system has no locks.
            may_use = not isinstance(error, BlockingIOError)
        yield may_use and saved.exists()


def _lowest_losses_so_far(scores: Mapping[int, Scores]) -> dict[int, float]:
    records, lowest = {}, math.inf
    for step, each in scores.items():
        if step and cost(each, "loss") < lowest:
            records[step] = lowest = each.loss
    return records


def _step_name(step: int, label: str = "") -> str:
    return f"step-{step:06d}-{label}" if label else f"step-{step:06d}"


def export_folder(run: RunFolder, step: int, spec: RunSpec, options: ExportSpec) -> Path:
    """The folder's name has the format, dtype and EMA choice only if they differ from the spec's."""
    variants = (options, export_options(spec, spec.export))
    label, default = ("-".join(filter(None, (each.format, each.dtype, "ema" if each.ema else ""))) for each in variants)
    return run.export(step, "" if label == default else label)
