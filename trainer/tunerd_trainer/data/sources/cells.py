"""Reads a table's cell as an image, a file's name or captions."""

import ast
import base64
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tunerd_proto.dataset_files import SIGNATURE
from tunerd_trainer.core.text import MAX_CAPTION_FILE

QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")


def normalized(column: str) -> str:
    return re.sub(r"[\s_-]", "", column).casefold()


def cell_of(row: Mapping[str, Any], column: str) -> Any:
    if column in row or not column:
        return row.get(column) if column else None
    return next((value for key, value in row.items() if normalized(key) == normalized(column)), None)


def _unwrapped(cell: Any, key: str) -> Any:
    """Unwraps a list of one image, or a Hugging Face image's {"bytes": ..., "path": ...}."""
    cell = cell[0] if isinstance(cell, list) and len(cell) == 1 else cell
    return cell.get(key) if isinstance(cell, dict) else cell


def bytes_in(cell: Any) -> bytes:
    """Accepts bytes, base64 or a data URL."""
    cell = _unwrapped(cell, "bytes")
    if isinstance(cell, str):
        with suppress(ValueError):
            data = base64.b64decode(cell.partition("base64,")[2] or cell)
            return data if cell.startswith("data:") or SIGNATURE.match(data) else b""
    return cell if isinstance(cell, bytes) else b""


def is_filled(cell: Any) -> bool:
    return bool(cell.strip() if isinstance(cell, str) else cell)


def name_in(cell: Any) -> str:
    cell = _unwrapped(cell, "path")
    return str(cell)[:4096].strip() if isinstance(cell, str | int) else ""


def variants_in(cell: Any) -> tuple[str, ...]:
    if isinstance(cell, str) and len(cell) < MAX_CAPTION_FILE and re.match(r"""\s*\[\s*["']""", cell):
        with suppress(ValueError, RecursionError):  # A list in a CSV's cell.
            return variants_in(json.loads(cell))
        if re.fullmatch(r"\s*\[[\s,]*\]\s*", QUOTED.sub("", cell)):  # A printed Python list, or NumPy's without commas.
            with suppress(ValueError, SyntaxError):
                return tuple(map(ast.literal_eval, QUOTED.findall(cell)))
    cells = [each for each in (cell if isinstance(cell, list) else [cell]) if each is not None and each == each]
    if not all(isinstance(each, str | int | float) for each in cells):
        raise ValueError("the caption is neither text nor a list of texts")
    return tuple(map(str, cells))


def caption_with_tags(row: Mapping[str, Any]) -> tuple[str, ...]:
    """The caption, a comma, and the tags. A list of tags is one text, and not a list of variants."""
    tags = ", ".join(variants_in(cell_of(row, "tags"))).strip()
    captions = variants_in(cell_of(row, "caption")) or ("",)
    return tuple(", ".join(filter(None, (caption.strip("\0").strip(), tags))) for caption in captions)
