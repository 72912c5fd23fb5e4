"""Reads the rows of Parquet and Arrow files, as Hugging Face's `datasets` and img2dataset write them."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

from tunerd_trainer.data.sources.entries import Row, Table
from tunerd_trainer.storage.paths import Storage, outages

PARQUET, ARROW_FILE, ARROW_STREAM = SIGNATURES = b"PAR1", b"ARRO", b"\xff\xff\xff\xff"
ROWS_AT_ONCE, BUFFER_BYTES = 64, 2**23


def read_arrow(storage: Storage, path: str, signature: bytes) -> Table:
    from pyarrow import ArrowException  # Imported here, to keep the daemon's memory small.

    def rows(columns: Sequence[str]) -> Iterator[Row]:
        number = 0
        try:
            with outages(path), storage.open(path) as stream:
                for batch in _open(stream, signature, columns)[1]:
                    cells = batch.to_pylist() if columns else [{}] * batch.num_rows
                    yield from enumerate((_with_class_names(row, classes) for row in cells), number + 1)
                    number += batch.num_rows
        except (ArrowException, OSError) as error:
            raise ValueError(f"the file is damaged after row {number}: {error}") from error

    try:
        with outages(path), storage.open(path) as stream:
            schema = _open(stream, signature, ())[0]
    except (ArrowException, OSError) as error:
        raise ValueError(f"the {'Parquet' if signature == PARQUET else 'Arrow'} file is damaged: {error}") from error
    classes = _class_names(schema.metadata or {})
    return Table(schema.names, rows, "row")


def count_rows(stream: BinaryIO, size: int, max_bytes: float) -> int:
    """Parquet records the number. An Arrow file must be read; beyond `max_bytes`, the rest is estimated."""
    from pyarrow import ArrowException, parquet

    rows = 0
    with suppress(ArrowException, OSError):  # Listing the file reports its damage.
        stream.seek(max(0, size - len(PARQUET)))
        if stream.read(len(PARQUET)) == PARQUET:
            return int(parquet.read_metadata(stream).num_rows)
        stream.seek(0)
        signature = stream.read(len(ARROW_FILE))
        stream.seek(0)
        for batch in _batches(stream, signature)[1]:
            rows += batch.num_rows
            if stream.tell() > max_bytes:
                return int(rows * size / stream.tell())
    return rows


def _open(stream: BinaryIO, signature: bytes, columns: Sequence[str]) -> tuple[Any, Iterable[Any]]:
    """The schema, and the batches of rows, which are read lazily."""
    from pyarrow import parquet

    if signature == PARQUET:
        file = parquet.ParquetFile(stream, buffer_size=BUFFER_BYTES, pre_buffer=False)
        return file.schema_arrow, file.iter_batches(ROWS_AT_ONCE, columns=columns, use_threads=False)
    schema, batches = _batches(stream, signature)
    selected = (batch.select(columns) for batch in batches)
    return schema, (
        batch.slice(start, ROWS_AT_ONCE) for batch in selected for start in range(0, batch.num_rows, ROWS_AT_ONCE)
    )


def _batches(stream: BinaryIO, signature: bytes) -> tuple[Any, Iterable[Any]]:
    from pyarrow import ipc

    reader = ipc.open_file(stream) if signature == ARROW_FILE else ipc.open_stream(stream)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches)) if signature == ARROW_FILE else reader


def _class_names(metadata: Mapping[bytes, bytes]) -> dict[str, dict[int, str]]:
    """A `ClassLabel` column, or a list of them, holds numbers. Their names are in the schema."""
    classes = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        for column, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            label = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if label.get("_type") == "ClassLabel":
                classes[column] = dict(enumerate(label["names"]))
    return classes


def _with_class_names(row: dict[str, Any], classes: Mapping[str, Mapping[int, str]]) -> dict[str, Any]:
    for column in classes.keys() & row.keys():
        numbers = row[column] if isinstance(row[column], list) else [row[column]]
        row[column] = ", ".join(classes[column][number] for number in numbers if number in classes[column])
    return row
