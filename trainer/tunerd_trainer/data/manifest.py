"""A dataset revision on disk: one line of JSON for each sample."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tunerd_trainer.data.buckets import Size
from tunerd_trainer.files import write_file


@dataclass(frozen=True)
class Sample:
    path: str
    sha256: str
    caption: str
    source: Size
    bucket: Size
    dataset: int


def write_manifest(path: Path, samples: Iterable[Sample]) -> None:
    write_file(path, "".join(json.dumps(vars(sample)) + "\n" for sample in samples).encode())


def read_manifest(path: Path) -> list[Sample]:
    with path.open() as lines:
        rows = map(json.loads, lines)
        return [Sample(**row | {"source": Size(*row["source"]), "bucket": Size(*row["bucket"])}) for row in rows]
