"""Finds the exports that count as cache: those that are not a run's result, and can be written again."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

from tunerd_proto.v1 import Artifact, Run
from tunerd_server.store.database import Store
from tunerd_trainer.run.folder import RunFolder

EXPORT_FOLDER = re.compile(r"exports/step-(\d+)[^/]*")
GRACE_SECONDS = 60  # A client downloads an export's files one by one, after it has asked for the export.


@dataclass(frozen=True)
class ExtraExport:
    run_id: str
    folder: str  # Relative to the run's.
    artifacts: tuple[Artifact, ...]
    used: float

    @property
    def size_bytes(self) -> int:
        return sum(artifact.size_bytes for artifact in self.artifacts)

    @property
    def is_in_use(self) -> bool:
        return time.time() - self.used < GRACE_SECONDS


def export_folder_of(artifact_name: str) -> str:
    """Empty if the artifact is not part of an export."""
    return match[0] if (match := EXPORT_FOLDER.match(artifact_name)) else ""


def is_extra(export_folder: str, run: Run, folder: RunFolder) -> bool:
    """An export whose step is no longer kept is the only copy of those weights."""
    is_result = run.HasField("outcome") and folder.root / export_folder == folder.export(run.outcome.step)
    match = EXPORT_FOLDER.fullmatch(export_folder)
    return bool(match and not is_result and not run.pinned and folder.kept(int(match[1])).exists())


def extra_exports(run: Run, folder: RunFolder, store: Store) -> Iterator[ExtraExport]:
    for name, artifacts in groupby(store.artifacts(run.id, "exports/"), lambda each: export_folder_of(each.name)):
        with suppress(FileNotFoundError):
            if is_extra(name, run, folder):
                yield ExtraExport(run.id, name, tuple(artifacts), (folder.root / name).stat().st_mtime)
