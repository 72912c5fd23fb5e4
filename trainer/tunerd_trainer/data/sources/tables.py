"""Lists the images and captions in a table's rows."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, cast

from tunerd_proto.dataset_files import URL, reads_captions, target_suffixes
from tunerd_proto.text import counted
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.core.text import is_unicode
from tunerd_trainer.data.sources.captions import caption_in_name
from tunerd_trainer.data.sources.cells import bytes_in, caption_with_tags, cell_of, is_filled, name_in, variants_in
from tunerd_trainer.data.sources.columns import (
    column_for,
    is_image_column,
    is_kohya_metadata,
    paired_columns,
    target_column,
    unused_image_columns,
)
from tunerd_trainer.data.sources.entries import Entry, Finding, Ignored, Note, Skip, Table
from tunerd_trainer.data.sources.formats import KEYED_ROWS, read_table
from tunerd_trainer.data.sources.named_files import NamedFiles
from tunerd_trainer.data.sources.pairs import noun_of
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.interface import File, printable
from tunerd_trainer.storage.paths import Storage, path_order

IN_UNUSED_COLUMN = "Ignored, since only a column that is not used names them"
IN_OTHER_SPLIT = "Ignored, since the table's `split` column does not say train"


def list_table(storage: Storage, file: File, dataset: DatasetSpec, field: str) -> Iterator[Finding]:
    """Rows that name one image file, and the same paired images, give one entry with their captions as variants.

    Image files come in a folder's order, so that a table and a folder of the same images give the same run.
    """
    with _table_errors(file.path, f"{field}.path"):
        table = _open(storage, file, dataset.encoding, dataset.image_column)
        image = target_column(table, file, dataset, field)
        has_captions = reads_captions(dataset)
        caption = column_for(table, file, "caption_column", dataset.caption_column, field) if has_captions else ""
        adds_tags = not dataset.caption_column and is_kohya_metadata(table, image, caption)
        embeds = _embeds(table, image)
        others = {pair: _embeds(table, pair[1]) for pair in paired_columns(table, file, dataset, field)}
        # Embedded targets are read only when they are wanted. Paired images are, since a cell may be empty.
        wanted = [column for column in ("" if embeds and dataset.captions != "filename" else image, caption) if column]
        wanted += [column for _, column in others]
        folder = dataset.image_folder.rstrip("/") or file.path.rpartition("/")[0]
        files = NamedFiles(
            storage,
            folder,
            partial(_names, table, [image, *(column for _, column in others)]),
            target_suffixes(dataset),
        )
        variants: dict[Entry, tuple[str, ...]] = {}
        other_splits = _rows_of_other_splits(table)
        for number, row in table.rows(list(dict.fromkeys(wanted))):
            try:
                if isinstance(row, str):
                    raise ValueError(row)
                name = name_in(cell_of(row, image))
                if number in other_splits:
                    yield from () if embeds else [Ignored(files.find(name), IN_OTHER_SPLIT)]
                    continue
                if not embeds and not name and not any(is_filled(cell_of(row, each)) for each in (image, caption)):
                    continue
                captions = caption_with_tags(row) if adds_tags else _captions_in(row, caption, dataset, name)
                paired = _paired_in(row, others, Entry(file, (), row=number), files)
                if embeds:
                    yield Entry(file, captions, row=number, column=image, paired=paired)
                else:
                    entry = Entry(files.find(name), (), paired=paired)
                    variants[entry] = variants.get(entry, ()) + captions
            except ValueError as error:
                yield Skip(printable(f"{file.path}, {table.unit} {number}"), str(error))
        ordered = sorted(variants, key=lambda entry: path_order(entry.file.path))
        yield from (entry._replace(captions=variants[entry]) for entry in ordered)
        yield from _unused(table, [image, *wanted], files, {entry.file for entry in variants})
    if embeds and other_splits:
        yield Note(f"{IN_OTHER_SPLIT}: {counted(len(other_splits), 'row')} of {printable(file.name)}.")
    if "tags" in table.columns and caption not in ("", "tags") and not dataset.caption_column:
        use = "follow each caption, as in kohya's trainer" if adds_tags else "are not part of the captions"
        yield Note(f"The table's `tags` {use}. To train on one column alone, name it in `caption_column`.")
    if not is_unicode(table.encoding):
        yield Note(f"{printable(file.path)} is not Unicode, and is read as {table.encoding}; see `encoding`.")


def image_names(storage: Storage, file: File, dataset: DatasetSpec, field: str) -> list[str]:
    """Returns the image file names in a table, exactly as written there."""
    with _table_errors(file.path, f"{field}.path"):
        table = _open(storage, file, dataset.encoding, dataset.image_column)
        image = target_column(table, file, dataset, field)
        return _names(table, [image, *(column for _, column in paired_columns(table, file, dataset, field))])


def embedded_images(storage: Storage, path: str, column: str, rows: Sequence[int]) -> Iterator[bytes]:
    """Yields the bytes of each of `rows`, which must be sorted. Yields b"" if the table or the image is gone."""
    with _table_errors(path, ""):
        # Base64 is ASCII, and latin-1 accepts any byte in the other columns.
        file = storage.file(path)
        cells = iter(_open(storage, file, "latin-1", column).rows([column]) if file else ())
        number, row = 0, cast(Mapping[str, Any] | str, "")
        for wanted in rows:
            while number < wanted:
                number, row = next(cells, (sys.maxsize, ""))
            yield bytes_in(cell_of(row, column)) if number == wanted and not isinstance(row, str) else b""


def _open(storage: Storage, file: File, code_page: str, image_column: str) -> Table:
    return read_table(storage, file, code_page, partial(is_image_column, given=image_column))


def _embeds(table: Table, column: str) -> bool:
    cells = (cell for _, row in table.rows([column]) if not isinstance(row, str) and (cell := cell_of(row, column)))
    return any(map(bytes_in, islice(cells, KEYED_ROWS)))


def _rows_of_other_splits(table: Table) -> set[int]:
    """Empty unless a `split` column puts some rows in the train split. A row that leaves it empty is trained on."""
    rows = table.rows(["split"]) if "split" in table.columns else ()
    splits = {number: name_in(row.get("split")).lower() for number, row in rows if not isinstance(row, str)}
    others = {number for number, split in splits.items() if split and not split.startswith("train")}
    return others if any(split.startswith("train") for split in splits.values()) else set()


def _names(table: Table, columns: Sequence[str]) -> list[str]:
    """The distinct file names in those of `columns` that do not embed their images."""
    columns = [column for column in dict.fromkeys(columns) if not _embeds(table, column)]
    rows = (row for _, row in (table.rows(columns) if columns else ()) if not isinstance(row, str))
    names = (name_in(cell_of(row, column)) for row in rows for column in columns)
    return [name for name in dict.fromkeys(names) if name.isprintable() and name]


def _captions_in(row: Mapping[str, Any], column: str, dataset: DatasetSpec, name: str) -> tuple[str, ...]:
    if column == "tags" and not dataset.caption_column:
        return caption_with_tags(row)
    if column:
        return variants_in(cell_of(row, column))
    if dataset.caption or dataset.captions == "filename":
        return (dataset.caption or caption_in_name(re.split(r"[\\/]", name)[-1]),)
    return ()


def _paired_in(
    row: Mapping[str, Any], columns: Mapping[tuple[str, str], bool], in_table: Entry, files: NamedFiles
) -> tuple[tuple[str, Entry], ...]:
    """`columns` tells for a role and a column whether it embeds images. `in_table` lacks only such a column."""
    paired = []
    for (role, column), embeds in columns.items():
        if isinstance(cell := cell_of(row, column), list) and len(cell) > 1:
            raise ValueError(f"its {printable(column)} has several images; give each a column of its own")
        if is_filled(cell) and cell == cell:  # pandas writes an empty cell as NaN.
            paired.append((role, in_table._replace(column=column) if embeds else Entry(files.find(name_in(cell)), ())))
    if missing := sorted({role for role, _ in columns} - {role for role, _ in paired}):
        raise ValueError(f"the row has no {noun_of(missing[0])}")
    return tuple(paired)


def _unused(table: Table, used: Sequence[str], files: NamedFiles, targets: set[File]) -> Iterator[Finding]:
    """Names the other columns of images, and their files, which a folder must not take for targets."""
    columns = unused_image_columns(table, used)
    for column, key in columns.items():
        yield Note(f"The table's column {column[:40]!r} is not used; to train with it, name it in `{key}`.")
    for name in _names(table, list(columns)):
        with suppress(ValueError, ProblemError):
            if not URL.match(name) and (file := files.find(name)) not in targets:
                yield Ignored(file, IN_UNUSED_COLUMN)


@contextmanager
def _table_errors(path: str, field: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        reason = f"{printable(path)} cannot be read as a table: {str(error).rstrip('.')}."
        fix = "Fix the file, or give a folder of images or a CSV, TSV, JSON, JSONL, Parquet or Arrow table."
        raise refusal("TABLE_UNREADABLE", reason, fix, field=field) from error
