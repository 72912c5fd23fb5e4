"""Reads a spec's text into dicts, lists and strings.

Every scalar stays a string, since only its field knows its type: to YAML, `1e-4` is text and a caption `no` is false.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from tunerd.errors import RefusedError
from tunerd.spec import MAX_SPEC_BYTES
from tunerd_proto.text import without_duplicate_keys

KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
MAX_DEPTH = 32
UNQUOTED_HASH = re.compile(r"[ \t]+#\w")


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag in KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        _require_bounded(node)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            end = value.end_mark
            if value.tag == KEPT_TAGS[0] and not value.value and UNQUOTED_HASH.match(end.buffer, end.pointer):
                problem = f"{key.value} has no value, since # begins a comment; put the value in quotes"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=end)
            if isinstance(key, yaml.ScalarNode) and key.tag not in KEPT_TAGS:
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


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
            return yaml.load(text, _Loader)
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


def _require_bounded(root: yaml.Node) -> None:
    """A few lines of YAML aliases can expand to any amount of text, or refer to themselves."""
    pending, size = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        size += 1 + len(node.value)
        if depth > MAX_DEPTH:
            raise RecursionError
        if size > 2 * MAX_SPEC_BYTES:
            raise ValueError("with its aliases written out, the spec is larger than 1 MiB")
        if not isinstance(node, yaml.ScalarNode):
            pending += [(each, depth + 1) for item in node.value for each in (item if type(item) is tuple else [item])]
