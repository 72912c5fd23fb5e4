"""Where a run keeps its files."""

import fcntl
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tunerd_proto.dataset_files import sha256_of
from tunerd_proto.v1 import Artifact, Checkpoint, ExportSpec, RunSpec
from tunerd_trainer.core.files import remove_folder, remove_partials, write_file
from tunerd_trainer.spec.exports import export_options

RECORD, LOSS, LOSSES = "checkpoint.json", "validation_loss.txt", "losses.json"


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def log(self) -> Path:
        return self.root / "log.txt"

    @property
    def divergence(self) -> Path:
        return self.root / "divergence.json"

    def manifest(self, revision: int) -> Path:
        return self.root / "revisions" / f"{revision}.arrow"

    def inherited_manifest(self, sha256: str) -> Path:
        return self.root / "revisions" / "inherited" / f"{sha256}.arrow"

    def checkpoint(self, step: int) -> Path:
        return self.root / "checkpoints" / _step_name(step)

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
        found = []
        for folder in self.root.glob("checkpoints/step-*"):
            number = folder.name.removeprefix("step-")
            with suppress(FileNotFoundError):  # The worker may prune one while we look.
                if number.isdigit():
                    size = sum(file.stat().st_size for file in folder.iterdir())
                    found.append(Checkpoint(step=int(number), size_bytes=size))
                    found[-1].create_time.FromNanoseconds(folder.stat().st_mtime_ns)
                    with suppress(FileNotFoundError, ValueError):
                        found[-1].validation_loss = float((folder / LOSS).read_text())
        return sorted(found, key=lambda checkpoint: checkpoint.step)

    @contextmanager
    def reading_checkpoint(self, step: int) -> Iterator[bool]:
        """Yields whether the checkpoint exists. During the block, no process's `retire_checkpoint` removes it."""
        with self._locked(step, fcntl.LOCK_SH) as is_there:
            yield is_there

    def retire_checkpoint(self, step: int) -> None:
        """Removes the checkpoint, unless it is being read."""
        with self._locked(step, fcntl.LOCK_EX) as is_free:
            if is_free:
                remove_folder(self.checkpoint(step))

    def set_aside_checkpoint(self, step: int, why: str) -> None:
        """Renames the checkpoint so that the run ignores it, but the user can still inspect it."""
        remove_folder(aside := self.checkpoint(step).with_suffix(f".{why}"))
        self.checkpoint(step).rename(aside)

    def mark_loss(self, step: int, loss: float) -> None:
        write_file(self.checkpoint(step) / LOSS, repr(loss).encode())

    def losses(self) -> dict[int, float]:
        """Held-out losses by step, for gates and early stopping. 0 is the base model. Omits validations on request."""
        with suppress(FileNotFoundError, ValueError):
            return {int(step): loss for step, loss in json.loads((self.root / LOSSES).read_bytes()).items()}
        return {}

    def add_loss(self, step: int, loss: float) -> None:
        write_file(self.root / LOSSES, json.dumps(self.losses() | {step: loss}).encode())

    def forget_losses_after(self, step: int) -> None:
        kept = {each: loss for each, loss in self.losses().items() if each <= step}
        write_file(self.root / LOSSES, json.dumps(kept).encode())

    def saved_step(self) -> int:
        """The step from which the run would resume."""
        return max((checkpoint.step for checkpoint in self.checkpoints()), default=0)

    def remove_partials(self) -> None:
        """Removes half-written files. Call it only while none of this run's jobs is running."""
        for kind in ("checkpoints", "validations", "references", "exports"):
            remove_partials(self.root / kind)

    def artifact(self, path: Path) -> Artifact:
        name = path.relative_to(self.root).as_posix()
        return Artifact(name=name, size_bytes=path.stat().st_size, sha256=sha256_of(path))

    @contextmanager
    def _locked(self, step: int, kind: int) -> Iterator[bool]:
        with ExitStack() as stack:
            may_use = True
            try:  # NFS locks only a file that is open for writing.
                file = stack.enter_context((self.checkpoint(step) / RECORD).open("r+b"))
                fcntl.flock(file, kind | fcntl.LOCK_NB)
            except OSError as error:  # Not a conflict if the file is missing or the file system has no locks.
                may_use = not isinstance(error, BlockingIOError)
            yield may_use and self.checkpoint(step).exists()


def best_of(checkpoints: Iterable[Checkpoint]) -> Checkpoint | None:
    measured = (checkpoint for checkpoint in checkpoints if checkpoint.HasField("validation_loss"))
    return min(measured, key=lambda checkpoint: checkpoint.validation_loss, default=None)


def _step_name(step: int, label: str = "") -> str:
    return f"step-{step:06d}-{label}" if label else f"step-{step:06d}"


def export_folder(run: RunFolder, step: int, spec: RunSpec, options: ExportSpec) -> Path:
    """The folder's name has the format, dtype and EMA choice only if they differ from the spec's."""
    variants = (options, export_options(spec, spec.export))
    label, default = ("-".join(filter(None, (each.format, each.dtype, "ema" if each.ema else ""))) for each in variants)
    return run.export(step, "" if label == default else label)
