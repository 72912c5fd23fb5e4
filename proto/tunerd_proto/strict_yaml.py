"""A YAML loader that refuses repeated keys and unbounded aliases.

Every scalar stays a string, since only its field knows its type: to YAML, `1e-4` is text and a caption `no` is false.
"""

import re
from typing import Any

import yaml

MAX_EXPANDED_BYTES = 2 * 2**20
KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
MAX_DEPTH = 32
UNQUOTED_HASH = re.compile(r"[ \t]+#\w")


class StrictLoader(yaml.SafeLoader):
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


def _require_bounded(root: yaml.Node) -> None:
    """A few lines of YAML aliases can expand to any amount of text, or refer to themselves."""
    pending, size = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        size += 1 + len(node.value)
        if depth > MAX_DEPTH:
            raise RecursionError
        if size > MAX_EXPANDED_BYTES:
            raise ValueError("with its aliases written out, it is larger than 1 MiB")
        if not isinstance(node, yaml.ScalarNode):
            pending += [(each, depth + 1) for item in node.value for each in (item if type(item) is tuple else [item])]
