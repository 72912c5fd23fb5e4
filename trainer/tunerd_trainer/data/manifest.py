"""A revision's samples on disk, as a memory-mapped Arrow file, so that a large dataset costs a run little memory."""

import json
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from tunerd_proto.dataset_files import CONTROL, sha256_of
from tunerd_trainer.core.buckets import Size
from tunerd_trainer.core.clips import Clip
from tunerd_trainer.core.files import require_known_format, writing
from tunerd_trainer.data.samples import TARGET, Asset, Geometry, Sample
from tunerd_trainer.data.shard_sets import Shard, ShardSet
from tunerd_trainer.data.sources.entries import Location
from tunerd_trainer.problems import refusal

FORMAT_VERSION, ROWS_IN_A_BATCH = 3, 2**14
SHARDS_KEY = b"tunerd_shards"  # In the schema's metadata, if the revision streams.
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
CLIP_COLUMNS = {"starts": pa.list_(pa.float64()), "frames": pa.int32(), "fps": pa.float64()}
NO_CLIP = Clip((), 1, 0)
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
        **CLIP_COLUMNS,
    },
    metadata={"tunerd_format": str(FORMAT_VERSION)},
)


def write_manifest(path: Path, samples: Sequence[Sample], streamed: Sequence[ShardSet] = ()) -> str:
    """Returns the file's SHA-256. Of the `streamed` datasets, `samples` has only those of the first shards."""
    schema = SCHEMA.with_metadata({**SCHEMA.metadata, SHARDS_KEY: json.dumps(streamed)}) if streamed else SCHEMA
    with writing(path) as file, pa.ipc.new_file(file, schema) as writer:
        for start in range(0, len(samples), ROWS_IN_A_BATCH):
            rows = map(_row, samples[start : start + ROWS_IN_A_BATCH])
            writer.write_batch(pa.record_batch(list(zip(*rows, strict=True)), schema=schema))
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
        if version < 3:  # The checksummed file is never rewritten.
            for (name, kind), value in zip(CLIP_COLUMNS.items(), NO_CLIP, strict=True):
                self._table = self._table.append_column(name, pa.repeat(pa.scalar(value, kind), len(self)))
        self._read_row = _sample_of_format_1 if version == 1 else _sample
        self._index_batches()

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def __iter__(self) -> Iterator[Sample]:
        return self.take(range(len(self)))

    def take(self, indices: Iterable[int]) -> Iterator[Sample]:
        for number, group in groupby(indices, lambda index: bisect_right(self._starts, index) - 1):
            rows = self._batches[number].take([index - self._starts[number] for index in group])
            yield from map(self._read_row, *(column.to_pylist() for column in rows.columns))

    def numbers(self, name: str) -> NDArray[np.int64]:
        """Returns a column as one integer per sample. For a column of lists, that is the list's length."""
        column = self._table[name]
        column = compute.list_value_length(column) if pa.types.is_list(column.type) else column
        return np.asarray(column.to_numpy(), dtype=np.int64)

    def streamed(self) -> list[ShardSet]:
        sets = (ShardSet(*each) for each in json.loads(self._table.schema.metadata.get(SHARDS_KEY, "[]")))
        return [each._replace(shards=tuple(Shard(*shard) for shard in each.shards)) for each in sets]

    def subset(self, indices: NDArray[np.int64]) -> "Manifest":
        """`indices` must be distinct and ascending."""
        if len(indices) == len(self):
            return self
        cuts = np.searchsorted(indices, self._starts)
        rows = (batch.take(indices[cuts[n] : cuts[n + 1]] - self._starts[n]) for n, batch in enumerate(self._batches))
        return self._with(pa.Table.from_batches(rows, self._table.schema))

    def followed_by(self, others: Iterable["Manifest"]) -> "Manifest":
        """Copies no row."""
        return self._with(pa.concat_tables([self._table, *(each._table for each in others)]))

    def _with(self, table: pa.Table) -> "Manifest":
        other = copy(self)
        other._table = table
        other._index_batches()
        return other

    def _index_batches(self) -> None:
        self._batches = self._table.to_batches()
        self._starts = [0, *accumulate(batch.num_rows for batch in self._batches)]


def _row(sample: Sample) -> tuple[Any, ...]:
    (target, *others), captions, source, bucket, *options, clip = sample
    paired = [(*_cells(each), each.role, [side for size in each.geometry or () for side in size]) for each in others]
    return (*_cells(target), captions, *source, *bucket, *options, paired, *(clip or NO_CLIP))


def _cells(asset: Asset) -> tuple[Any, ...]:
    path, row, column = asset.location
    return os.fsencode(path), row, column, asset.sha256


def _sample(path: bytes, row: int, column: str, sha256: str, captions: list[str], *rest: Any) -> Sample:
    *options, paired, starts, frames, fps = rest[4:]
    assets = (_asset(path, sha256, TARGET, row, column), *(_asset(**each) for each in paired))
    sample = Sample(assets, tuple(captions), Size(*rest[:2]), Size(*rest[2:4]), *options)
    return sample._replace(clip=Clip(tuple(starts), frames, fps)) if starts else sample


def _asset(path: bytes, sha256: str, role: str, row: int = 0, column: str = "", sizes: Sequence[int] = ()) -> Asset:
    geometry = Geometry(Size(*sizes[:2]), Size(*sizes[2:])) if sizes else None
    return Asset(Location(os.fsdecode(path), row, column), sha256, role, geometry)


def _sample_of_format_1(*cells: Any) -> Sample:
    """In place of `paired`, format 1 had two columns for a control image."""
    *shared, path, sha256 = cells[: -len(NO_CLIP)]
    return _sample(*shared, [{"role": CONTROL, "path": path, "sha256": sha256}] if path else [], *NO_CLIP)
