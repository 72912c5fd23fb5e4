"""Reads a table's rows. The format is detected from the file's content, never from its name."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from tunerd_proto.dataset_files import MEDIA_SUFFIXES, split_suffix
from tunerd_proto.text import without_duplicate_keys
from tunerd_trainer.core.text import decode_text
from tunerd_trainer.data.sources.arrow import SIGNATURES, read_arrow
from tunerd_trainer.data.sources.entries import Row, Table
from tunerd_trainer.storage.interface import File
from tunerd_trainer.storage.paths import Storage

LFS_POINTER = "version https://git-lfs.github.com/"
MAX_TEXT_TABLE = 2**30
SEPARATORS = (",", "\t", ";", "|")
HEADER_LINES = 20  # How many lines are searched for the header.
JSON_START = re.compile(r'\s*((//|#|```).*\s+)?(\{|\[\s*[{\]\["])')
LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
KEYED_ROWS = 100  # A JSON table's columns are the keys of this many first rows.

IsImageColumn = Callable[[str], bool]


def read_table(storage: Storage, file: File, code_page: str, is_image_column: IsImageColumn) -> Table:
    """This function and the table's `rows` raise ValueError, with the line number if there is one."""
    with storage.open(file.path) as stream:
        signature = stream.read(len(SIGNATURES[0]))
    if signature in SIGNATURES:
        return read_arrow(storage, file.path, signature)
    if signature.startswith((b"PK\x03", b"\x1f\x8b", b"\xd0\xcf")):
        raise ValueError("the file is an archive or a spreadsheet; unpack it, or save it as CSV")
    if not signature:
        raise ValueError("the file is empty")
    if file.size > MAX_TEXT_TABLE:
        raise ValueError("the file is larger than 1 GiB; convert it to Parquet, which has no such limit")
    text, encoding = decode_text(storage.read(file.path), code_page)
    if text.startswith(LFS_POINTER):
        raise ValueError("the file is a Git LFS pointer; run `git lfs pull` in its repository")
    parse = _json if JSON_START.match(text) else _delimited
    return replace(parse(text, is_image_column), encoding=encoding)


def _lines(text: str) -> Iterator[str]:
    """Yields lines lazily. `StringIO` would copy the text, at four bytes per character."""
    return (match[0] for match in LINE.finditer(text))


def _json(text: str, is_image_column: IsImageColumn) -> Table:
    def lines(columns: Sequence[str]) -> Iterator[Row]:
        for number, line in enumerate(_lines(text), 1):
            if line.strip():
                try:
                    yield _json_row(number, _load(line))
                except ValueError as error:
                    yield number, f"the line is not JSON ({getattr(error, 'msg', error)})"

    try:
        records = _records(document := _load(text), is_image_column)
    except json.JSONDecodeError as error:
        if text.lstrip().startswith("[") or not any(map(_is_object, islice(_lines(text), 2))):
            raise ValueError(f"line {error.lineno} is not JSON ({error.msg})") from None
        return Table(_keys(lines(())), lines, is_json=True)
    rows = [_json_row(number, record) for number, record in enumerate(records or _by_name(document), 1)]
    return Table(_keys(rows), lambda columns: rows, "item", is_json=True, is_by_name=not records)


def _load(text: str) -> Any:
    try:
        return json.loads(text, strict=False, object_pairs_hook=without_duplicate_keys)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _is_object(line: str) -> bool:
    with suppress(ValueError):
        return not line[:1].isspace() and isinstance(_load(line), dict)
    return False


def _records(document: Any, is_image_column: IsImageColumn) -> list[Any]:
    """Empty if the document has no list of rows or columns."""
    if isinstance(document, list):
        return document
    lists = [value for value in document.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    images = next((value for key, value in document.items() if is_image_column(key)), None)
    if isinstance(images, dict) and "0" in images:  # As pandas writes it: {column: {row: cell}}.
        return [{key: cells.get(row) for key, cells in document.items() if isinstance(cells, dict)} for row in images]
    if isinstance(images, list) and not lists:  # {column: [cell]}
        columns = {key: cells for key, cells in document.items() if isinstance(cells, list)}
        if len(set(map(len, columns.values()))) > 1:
            raise ValueError("the columns differ in length")
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if lists:  # {"data": [row]}
        if len(lists) > 1:
            raise ValueError("the file has several lists of rows; keep one, with an image and a caption in each row")
        return lists[0]
    is_one_row = images is not None and not (isinstance(images, dict) and images.keys() & {"caption", "tags"})
    return [document] if is_one_row else []  # JSON Lines, of one line.


def _by_name(document: Any) -> list[Any]:
    """{image: caption}, or as kohya and ai-toolkit write it, {image: {"caption": caption}}."""
    items = document.items() if isinstance(document, dict) else ()
    return [{"image": key} | (each if isinstance(each, dict) else {"caption": each}) for key, each in items]


def _json_row(number: int, record: Any) -> Row:
    return number, record if isinstance(record, dict) else "the row is not a JSON object"


def _keys(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(key for _, row in islice(rows, KEYED_ROWS) if not isinstance(row, str) for key in row))


def _delimited(text: str, is_image_column: IsImageColumn) -> Table:
    csv.field_size_limit(MAX_TEXT_TABLE)  # A cell may contain an image.
    start, separator, columns = _header(text, is_image_column)
    # Two stray quotes are valid CSV, and merge all the rows between them into one cell.
    endings, mark = "|".join(map(re.escape, MEDIA_SUFFIXES)), re.escape(separator)
    swallowed_row = re.compile(rf"[\r\n].*({endings}){mark}", re.IGNORECASE)

    def records(quoting: Any) -> Iterator[tuple[int, list[str]]]:
        lines = islice(_lines(text), start, None)
        reader, number = csv.reader(lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True), 1
        try:
            for cells in reader:
                if reader.line_num > number and any(map(swallowed_row.search, cells)):
                    raise csv.Error
                yield start + number, cells
                number = reader.line_num + 1
        except csv.Error:
            raise ValueError(f"a quote in line {start + number} is not closed where its cell ends") from None

    def rows(wanted: Sequence[str]) -> Iterator[Row]:
        for number, cells in records(quoting):
            if any(cell.strip() for cell in cells[len(columns) :]):
                yield number, f"the row has more cells than the header; quote each cell that contains {separator!r}"
            elif any(map(str.strip, cells)) and [cell.strip() for cell in cells[: len(columns)]] != columns:
                yield number, dict(zip(columns, cells, strict=False))

    quoting: Any = csv.QUOTE_MINIMAL
    if separator == "\t":  # Many programs write TSV with no quoting at all.
        try:
            all(records(quoting))
        except ValueError:
            quoting = csv.QUOTE_NONE
    return Table(columns, rows)


def _header(text: str, is_image_column: IsImageColumn) -> tuple[int, str, list[str]]:
    """The number of lines before the rows, the separator, and the columns."""
    guesses = []
    for number, line in enumerate(islice(_lines(text), HEADER_LINES)):
        for separator in SEPARATORS:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
            while cells and not cells[-1]:
                cells.pop()
            guesses.append((number, separator, cells))
    rows = [guess for guess in guesses if any(split_suffix(cell)[1] in MEDIA_SUFFIXES for cell in guess[2])]
    # A title may contain a column's name, so prefer lines with several cells, then the line nearest to the rows.
    above = [guess for guess in reversed(guesses) if guess[0] < rows[0][0]] if rows else guesses
    for number, separator, cells in sorted(above, key=lambda guess: len(guess[2]) < 2):
        if any(map(is_image_column, cells)):
            return number + 1, separator, cells
    first = next((guess for guess in guesses if len(guess[2]) > 1), (0, ",", []))
    for number, separator, cells in rows:
        if number == first[0] and len(cells) == 2 and split_suffix(cells[0])[1] in MEDIA_SUFFIXES:
            return number, separator, ["image", "caption"]
    return first[0] + 1, first[1], first[2]
