"""Lists the images and captions in a table's rows."""

import ast
import base64
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, cast
from urllib.parse import unquote

from tunerd_proto.dataset_files import IMAGE_SUFFIXES, SIGNATURE, URL, folded, role_columns, split_suffix
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.core.text import MAX_CAPTION_FILE, is_unicode
from tunerd_trainer.data.sources.captions import caption_in_name
from tunerd_trainer.data.sources.entries import Entry, Finding, Note, Skip
from tunerd_trainer.data.sources.formats import KEYED_ROWS, Table, read_table
from tunerd_trainer.data.sources.pairs import COLUMN_KEYS, noun_of
from tunerd_trainer.problems import refusal
from tunerd_trainer.storage import s3
from tunerd_trainer.storage.interface import File, printable
from tunerd_trainer.storage.paths import Storage, joined, url_error

QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
WINDOWS_PATH = re.compile(r"[A-Za-z]:[\\/]")
USUAL_COLUMNS = {
    "image_column": (
        *("image", "images", "img", "file_name", "file", "path", "file_path", "image_path", "img_path", "image_file"),
        *("image_name", "image_file_name", "image_bytes", "jpg", "png", "webp"),
    ),
    "caption_column": ("text", "caption", "captions", "prompt", "prompts", "txt", "description"),
}


def list_table(storage: Storage, file: File, dataset: DatasetSpec, field: str) -> Iterator[Finding]:
    """Rows that name one image file, and the same paired images, give one entry with their captions as variants."""
    with _table_errors(file.path, f"{field}.path"):
        table = _open(storage, file, dataset.encoding, dataset.image_column)
        image = _column(table, file, "image_column", dataset.image_column, field)
        has_captions = not dataset.caption and dataset.captions not in ("filename", "none")
        caption = _column(table, file, "caption_column", dataset.caption_column, field) if has_captions else ""
        embeds, others = _embeds(table, image), _paired_columns(table, file, dataset, field)
        # Embedded targets are read only when they are wanted. Paired images are, since a cell may be empty.
        wanted = [column for column in ("" if embeds and dataset.captions != "filename" else image, caption) if column]
        variants: dict[Entry, tuple[str, ...]] = {}
        spellings: dict[File, str] = {}

        def named(name: str) -> File:
            found = _find(storage, dataset.image_folder or file.path.rpartition("/")[0], name)
            if WINDOWS_PATH.match(name) and folded(spellings.setdefault(found, name)) != folded(name):
                raise ValueError(printable(f"the paths {name} and {spellings[found]} match the same file"))
            return found

        for number, row in table.rows(list(dict.fromkeys([*wanted, *(column for _, column in others)]))):
            try:
                if isinstance(row, str):
                    raise ValueError(row)
                name = _name_in(_cell(row, image))
                if not embeds and not name and not any(_is_filled(_cell(row, each)) for each in (image, caption)):
                    continue
                captions = _variants(_cell(row, caption)) if caption else _without_a_column(dataset, name)
                paired = _paired_in(row, others, Entry(file, (), row=number), named)
                if embeds:
                    yield Entry(file, captions, row=number, column=image, paired=paired)
                else:
                    entry = Entry(named(name), (), paired=paired)
                    variants[entry] = variants.get(entry, ()) + captions
            except ValueError as error:
                yield Skip(printable(f"{file.path}, {table.unit} {number}"), str(error))
        yield from (entry._replace(captions=captions) for entry, captions in variants.items())
    if not is_unicode(table.encoding):
        yield Note(f"{printable(file.path)} is not Unicode, and is read as {table.encoding}; see `encoding`.")


def image_names(storage: Storage, file: File, dataset: DatasetSpec, field: str) -> list[str]:
    """Returns the image file names in a table, exactly as written there."""
    with _table_errors(file.path, f"{field}.path"):
        table = _open(storage, file, dataset.encoding, dataset.image_column)
        image = _column(table, file, "image_column", dataset.image_column, field)
        others = _paired_columns(table, file, dataset, field)
        embeds = {image: _embeds(table, image)} | {column: is_embedded for (_, column), is_embedded in others.items()}
        columns = [column for column in embeds if not embeds[column]]
        rows = (row for _, row in (table.rows(columns) if columns else ()) if not isinstance(row, str))
        names = (_name_in(_cell(row, column)) for row in rows for column in columns)
        return [name for name in dict.fromkeys(names) if name.isprintable() and name]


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
            yield _bytes_in(_cell(row, column)) if number == wanted and not isinstance(row, str) else b""


def _open(storage: Storage, file: File, code_page: str, image_column: str) -> Table:
    names = set(map(_normalized, [image_column] if image_column else USUAL_COLUMNS["image_column"]))
    return read_table(storage, file, code_page, lambda column: _normalized(column) in names)


def _paired_columns(table: Table, file: File, dataset: DatasetSpec, field: str) -> dict[tuple[str, str], bool]:
    """The role and the name of each column of paired images, and whether it embeds them."""
    columns = ((role, _column(table, file, COLUMN_KEYS[role], given, field)) for role, given in role_columns(dataset))
    return {(role, column): _embeds(table, column) for role, column in columns}


def _paired_in(
    row: Mapping[str, Any], columns: Mapping[tuple[str, str], bool], in_table: Entry, named: Callable[[str], File]
) -> tuple[tuple[str, Entry], ...]:
    """`in_table` is the entry of an image that this row embeds, but for its column."""
    paired = []
    for (role, column), embeds in columns.items():
        if isinstance(cell := _cell(row, column), list) and len(cell) > 1:
            raise ValueError(f"its {printable(column)} has several images; give each a column of its own")
        if _is_filled(cell) and cell == cell:  # pandas writes an empty cell as NaN.
            paired.append((role, in_table._replace(column=column) if embeds else Entry(named(_name_in(cell)), ())))
    if missing := sorted({role for role, _ in columns} - {role for role, _ in paired}):
        raise ValueError(f"the row has no {noun_of(missing[0])}")
    return tuple(paired)


def _column(table: Table, file: File, key: str, given: str, field: str) -> str:
    what = key.partition("_")[0]
    names = set(map(_normalized, [given] if given else USUAL_COLUMNS[key]))
    found = [column for column in table.columns if _normalized(column) in names]
    if given and table.columns.count(given) == 1:
        return given
    # The rows of a JSON table may spell one key in several ways.
    if len(set(map(_normalized, found))) == 1 and len(found) == len(set(found)):
        return found[0]
    columns = ", ".join(repr(column[:40]) for column in (found or table.columns)[:12]) or "none"
    state = f"several columns that may contain the {what}s" if found else f"no {given or what} column among its columns"
    other = f", or give one caption for all with --set {field}.caption='a photo of ...'" if what == "caption" else ""
    value = "'[FIRST, SECOND]'" if key == "reference_columns" else "NAME"
    reason, fix = (
        f"{printable(file.path)} has {state}: {columns}.",
        f"Name one with --set {field}.{key}={value}{other}.",
    )
    raise refusal("TABLE_COLUMNS", reason, fix, field=f"{field}.{key}")


def _normalized(column: str) -> str:
    return re.sub(r"[\s_-]", "", column).casefold()


def _cell(row: Mapping[str, Any], column: str) -> Any:
    if column in row or not column:
        return row.get(column) if column else None
    return next((value for key, value in row.items() if _normalized(key) == _normalized(column)), None)


def _embeds(table: Table, column: str) -> bool:
    cells = (cell for _, row in table.rows([column]) if not isinstance(row, str) and (cell := _cell(row, column)))
    return any(map(_bytes_in, islice(cells, KEYED_ROWS)))


def _unwrapped(cell: Any, key: str) -> Any:
    """Unwraps a list of one image, or a Hugging Face image's {"bytes": ..., "path": ...}."""
    cell = cell[0] if isinstance(cell, list) and len(cell) == 1 else cell
    return cell.get(key) if isinstance(cell, dict) else cell


def _bytes_in(cell: Any) -> bytes:
    """Accepts bytes, base64 or a data URL."""
    cell = _unwrapped(cell, "bytes")
    if isinstance(cell, str):
        with suppress(ValueError):
            data = base64.b64decode(cell.partition("base64,")[2] or cell)
            return data if cell.startswith("data:") or SIGNATURE.match(data) else b""
    return cell if isinstance(cell, bytes) else b""


def _is_filled(cell: Any) -> bool:
    return bool(cell.strip() if isinstance(cell, str) else cell)


def _name_in(cell: Any) -> str:
    cell = _unwrapped(cell, "path")
    return str(cell)[:4096].strip() if isinstance(cell, str | int) else ""


def _without_a_column(dataset: DatasetSpec, name: str) -> tuple[str, ...]:
    if dataset.caption or dataset.captions == "filename":
        return (dataset.caption or caption_in_name(re.split(r"[\\/]", name)[-1]),)
    return ()


def _variants(cell: Any) -> tuple[str, ...]:
    if isinstance(cell, str) and len(cell) < MAX_CAPTION_FILE and re.match(r"""\s*\[\s*["']""", cell):
        with suppress(ValueError, RecursionError):  # A list in a CSV's cell.
            return _variants(json.loads(cell))
        if re.fullmatch(r"\s*\[[\s,]*\]\s*", QUOTED.sub("", cell)):  # A printed Python list, or NumPy's without commas.
            with suppress(ValueError, SyntaxError):
                return tuple(map(ast.literal_eval, QUOTED.findall(cell)))
    cells = [each for each in (cell if isinstance(cell, list) else [cell]) if each is not None and each == each]
    if not all(isinstance(each, str | int | float) for each in cells):
        raise ValueError("the caption is neither text nor a list of texts")
    return tuple(map(str, cells))


def _find(storage: Storage, folder: str, name: str) -> File:
    if not name:
        raise ValueError("the row names no image")
    if name.startswith("file://"):
        name = unquote(name.removeprefix("file://"))
    if fault := url_error(name, (s3.SCHEME,)):
        raise ValueError(f"the image cannot be fetched: {fault}")
    for path in [name] if URL.match(name) else (joined(folder, each) for each in _spellings(name)):
        if found := storage.find(path, folder):
            return found
    raise ValueError(f"the image {printable(name[:200])} does not exist")


def _spellings(name: str) -> Iterable[str]:
    yield name
    yield (name := name.replace("\\", "/"))
    if WINDOWS_PATH.match(name):  # A trailing part of the path may exist beside the table.
        yield from (name[match.end() :] for match in re.finditer("/", name))
    folder, _, file = name.rpartition("/")
    elsewhere = [f"{each}/{file}" for each in ((folder or "images").lower(), (folder or "images").title())]
    yield from elsewhere
    if split_suffix(name)[1] not in IMAGE_SUFFIXES:
        yield from (stem + suffix for stem in (name, *elsewhere) for suffix in IMAGE_SUFFIXES)


@contextmanager
def _table_errors(path: str, field: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        reason = f"{printable(path)} cannot be read as a table: {error}."
        fix = "Fix the file, or give a folder of images or a CSV, TSV, JSON, JSONL or Parquet table."
        raise refusal("TABLE_UNREADABLE", reason, fix, field=field) from error
