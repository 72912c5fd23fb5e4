"""Reads a spec's text into dicts, lists and strings."""

import json
from pathlib import Path
from typing import Any

import yaml

from tunerd.errors import RefusedError
from tunerd.spec import MAX_SPEC_BYTES
from tunerd_proto.strict_yaml import StrictLoader
from tunerd_proto.text import without_duplicate_keys


def read_file(path: Path) -> Any:
    return parse(read_text(path), str(path))


def read_prompts(path: Path) -> Any:
    """Reads JSON or YAML, or a text file with one prompt on each line."""
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        return read_file(path)
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SPEC_BYTES + 1)
    except IsADirectoryError:
        raise RefusedError(f"{path} is a folder, not a spec file. A folder of images goes in `datasets`.") from None
    except OSError as error:
        raise RefusedError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_SPEC_BYTES:
        raise RefusedError(f"{path} is larger than 1 MiB, so it is not a spec. A table goes in `datasets`.")
    try:
        return str(yaml.reader.Reader(data).buffer).removesuffix("\0").removeprefix("\ufeff")
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        if error.encoding == "unicode":  # The position then counts characters.
            line = data.decode(errors="replace").count("\n", 0, error.position) + 1
            raise RefusedError(f"{path}, line {line}: the line has a control character. Remove it.") from None
        raise RefusedError(f"{path}, line {line}: the file is not {error.encoding} text. Save it as UTF-8.") from None


def parse(text: str, origin: str) -> Any:
    try:
        try:  # JSON first: the YAML parser mishandles its tabs and surrogate pairs.
            return json.loads(text, object_pairs_hook=without_duplicate_keys, parse_int=str, parse_float=str)
        except json.JSONDecodeError:
            return yaml.load(text, StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        if "mapping values" in str(error.problem):
            hint = " Quote a text that contains ': ', and check the indentation."
        raise RefusedError(f"{origin}{line}: {error.problem}.{hint}") from None
    except RecursionError:
        raise RefusedError(f"{origin} is nested too deeply.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise RefusedError(f"{origin}: {str(error).splitlines()[0]}.") from None
