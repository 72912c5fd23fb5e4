"""A revision's samples on disk, as a memory-mapped Arrow file, so that a large dataset costs a run little memory."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from tunerd_proto.dataset_files import CONTROL, sha256_of
from tunerd_trainer.core.buckets import Size
from tunerd_trainer.core.files import require_known_format, writing
from tunerd_trainer.data.samples import TARGET, Asset, Geometry, Sample
from tunerd_trainer.data.sources.entries import Location
from tunerd_trainer.problems import refusal

FORMAT_VERSION, ROWS_IN_A_BATCH = 2, 2**14
PAIRED = pa.struct(
    {
        "path": pa.binary(),
        "row": pa.int64(),
        "column": pa.string(),
        "sha256": pa.string(),
        "role": pa.string(),
        "sizes": pa.list_(pa.int32()),  # A reference's width and height in its file, and then for the model.
    }
)
SCHEMA = pa.schema(
    {
        "path": pa.binary(),  # A file name need not be valid UTF-8.
        "row": pa.int64(),
        "column": pa.string(),
        "sha256": pa.string(),
        "captions": pa.list_(pa.large_string()),
        **dict.fromkeys(("width", "height", "bucket_width", "bucket_height", "dataset", "repeats"), pa.int32()),
        **dict.fromkeys(("random_crop", "flip"), pa.bool_()),
        "background": pa.string(),
        "paired": pa.list_(PAIRED),
    },
    metadata={"tunerd_format": str(FORMAT_VERSION)},
)


def write_manifest(path: Path, samples: Sequence[Sample]) -> str:
    """Returns the file's SHA-256."""
    with writing(path) as file, pa.ipc.new_file(file, SCHEMA) as writer:
        for start in range(0, len(samples), ROWS_IN_A_BATCH):
            rows = map(_row, samples[start : start + ROWS_IN_A_BATCH])
            writer.write_batch(pa.record_batch(list(zip(*rows, strict=True)), schema=SCHEMA))
    return sha256_of(path)


class Manifest:
    def __init__(self, path: Path, sha256: str = "") -> None:
        try:
            if sha256 and sha256_of(path) != sha256:
                raise ValueError("checksum mismatch")
            self._table = pa.ipc.open_file(pa.memory_map(os.fsencode(path))).read_all()
        except (OSError, ValueError, pa.ArrowException) as error:
            reason = f"The run's list of images, {path}, is damaged or missing."
            fix = "Restore the file, or start a new run with `tunerd start --from` on a daemon with this state folder."
            raise refusal("MANIFEST_DAMAGED", reason, fix) from error
        require_known_format(path, version := int(self._table.schema.metadata[b"tunerd_format"]), FORMAT_VERSION)
        self._read_row = _sample_of_format_1 if version == 1 else _sample
        self._batches = self._table.to_batches()

    def __iter__(self) -> Iterator[Sample]:
        return self.take(range(self._table.num_rows))

    def take(self, indices: Iterable[int]) -> Iterator[Sample]:
        for number, group in groupby(indices, lambda index: index // ROWS_IN_A_BATCH):
            rows = self._batches[number].take([index % ROWS_IN_A_BATCH for index in group])
            yield from map(self._read_row, *(column.to_pylist() for column in rows.columns))

    def numbers(self, name: str) -> NDArray[np.int64]:
        """Returns a column as one integer per sample. For `captions`, the integer is the number of captions."""
        column = compute.list_value_length(self._table[name]) if name == "captions" else self._table[name]
        return np.asarray(column.to_numpy(), dtype=np.int64)


def _row(sample: Sample) -> tuple[Any, ...]:
    (target, *others), captions, source, bucket, *options = sample
    paired = [(*_cells(each), each.role, [side for size in each.geometry or () for side in size]) for each in others]
    return (*_cells(target), captions, *source, *bucket, *options, paired)


def _cells(asset: Asset) -> tuple[Any, ...]:
    path, row, column = asset.location
    return os.fsencode(path), row, column, asset.sha256


def _sample(path: bytes, row: int, column: str, sha256: str, captions: list[str], *rest: Any) -> Sample:
    assets = (_asset(path, sha256, TARGET, row, column), *(_asset(**each) for each in rest[-1]))
    return Sample(assets, tuple(captions), Size(*rest[:2]), Size(*rest[2:4]), *rest[4:-1])


def _asset(path: bytes, sha256: str, role: str, row: int = 0, column: str = "", sizes: Sequence[int] = ()) -> Asset:
    geometry = Geometry(Size(*sizes[:2]), Size(*sizes[2:])) if sizes else None
    return Asset(Location(os.fsdecode(path), row, column), sha256, role, geometry)


def _sample_of_format_1(*cells: Any) -> Sample:
    """In place of `paired`, format 1 had two columns for a control image. The checksummed file is never rewritten."""
    *shared, path, sha256 = cells
    return _sample(*shared, [{"role": CONTROL, "path": path, "sha256": sha256}] if path else [])
