"""The parts of `hf://datasets/OWNER/NAME[@REVISION][/PATH]`."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

PREFIX = "hf://datasets/"
FORM = f"{PREFIX}OWNER/NAME[@REVISION][/PATH]"
NAME = r"\w[\w.-]*"
COMMIT = re.compile(r"[0-9a-f]{40}")
# As in the Hub's own URLs, a slash in a revision is written %2F, except in the refs that the Hub makes.
REVISION = rf"refs/(?:convert|pr)/{NAME}|[^/]+"
PARTS = re.compile(rf"{PREFIX}({NAME}/{NAME})(?:@({REVISION}))?(/.*)?", re.ASCII | re.DOTALL)
# What git allows in no revision's name.
BAD_REVISION = re.compile(r"\.\.|(^|/)[./]|[\0- ~^:?*\[\\]")


@dataclass(frozen=True)
class HubPath:
    repo: str
    revision: str  # Empty for the default branch.
    rest: str  # Empty, or from the slash on. It is literal, and never percent-decoded.

    @property
    def inner(self) -> str:
        return self.rest.strip("/")

    def at(self, commit: str) -> str:
        return f"{PREFIX}{self.repo}@{commit}{self.rest}"


def names_datasets(path: str) -> bool:
    return f"{path}/".startswith(PREFIX)


def parse(path: str) -> HubPath | None:
    """Returns None for any other kind of path, and for one that an HTTP client would resolve to another place."""
    if not (match := PARTS.fullmatch(path)):
        return None
    repo, revision, rest = match.groups("")
    if BAD_REVISION.search(revision := unquote(revision)) or {".", ".."} & set(rest.split("/")):
        return None
    return HubPath(repo, revision, rest)
