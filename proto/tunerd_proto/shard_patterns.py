"""Paths that name many shards, such as `train-{000..127}.tar` or `data/*.parquet`. The daemon and the client use it."""

import math
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import product

MAX_SHARDS = 200_000
SHARD_SUFFIXES = (".tar", ".parquet", ".arrow")
BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{},/]*(?:,[^{},/]*)+)\}")
WILDCARD = re.compile(r"[*?]")
MAX_WILDCARD_PATTERNS = 100


def is_pattern(path: str) -> bool:
    """Square brackets are no wildcard, since folders are often named with them."""
    return path.lower().endswith(SHARD_SUFFIXES) and bool(BRACES.search(path) or WILDCARD.search(path))


def split_pattern(pattern: str) -> tuple[str, str]:
    """The deepest folder that holds every match, and the pattern within it."""
    start = min(match.start() for each in (BRACES, WILDCARD) if (match := each.search(pattern)))
    folder = pattern[:start].rpartition("/")[0]
    return folder, pattern[len(folder) + 1 :]


def matching(pattern: str, names: Iterable[str]) -> tuple[set[str], list[str]]:
    """The `names` that match, and those that the braces spell out but are missing. Raises ValueError."""
    spellings, known = _expanded(pattern), set(names)
    exact = [each for each in spellings if not WILDCARD.search(each)]
    wild = [each.replace("[", "[[]").split("/") for each in spellings if WILDCARD.search(each)]
    matched = {name for name in known if any(_matches(name.split("/"), parts) for parts in wild)}
    return matched | known.intersection(exact), [each for each in exact if each not in known]


def _expanded(pattern: str) -> list[str]:
    pieces, limit = list[Sequence[str]](), MAX_WILDCARD_PATTERNS if WILDCARD.search(pattern) else MAX_SHARDS
    for index, piece in enumerate(BRACES.split(pattern)):
        pieces.append(_choices(piece) if index % 2 else [piece])
        if math.prod(map(len, pieces)) > limit:
            raise ValueError(f"its braces spell out more than {limit:,} names")
    return list(map("".join, product(*pieces)))


def _choices(braced: str) -> Sequence[str]:
    if "," in braced:
        return braced.split(",")
    ends = braced.split("..")
    width = max(map(len, ends)) if any(end.startswith("0") and end != "0" for end in ends) else 0
    first, last = sorted(map(int, ends))
    return [f"{number:0{width}}" for number in range(first, last + 1)[: MAX_SHARDS + 1]]


def _matches(name: Sequence[str], pattern: Sequence[str]) -> bool:
    """Both are split into their folders. The first `**` stands for any number of those."""
    if "**" in pattern:
        at = pattern.index("**")
        pattern = [*pattern[:at], *["*"] * (len(name) - len(pattern) + 1), *pattern[at + 1 :]]
    return len(name) == len(pattern) and all(map(fnmatchcase, name, pattern))
