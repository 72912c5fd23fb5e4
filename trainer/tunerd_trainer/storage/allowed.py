"""Enforces `--allow-path`: the paths that a spec may name."""

import os
from collections.abc import Iterable

from tunerd_trainer.problems import refusal
from tunerd_trainer.storage import s3, uploads
from tunerd_trainer.storage.interface import HUB_SCHEME, printable


class AllowedPaths:
    """A list of folders and `s3://` and `hf://` prefixes. An empty list allows every path."""

    def __init__(self, roots: Iterable[str] = ()) -> None:
        self.roots = tuple(map(_resolved, roots))

    def require(self, path: str, field: str = "", *, opened_as: str = "") -> None:
        """The error never reveals whether the path exists. `opened_as` is the /proc path of the open file, if any."""
        if not self.roots or path.startswith(uploads.SCHEME):
            return
        real = _resolved(opened_as or path)
        # Some S3 servers and proxies would resolve ".." in a key.
        if ".." in real.split("/") or not real.startswith(self.roots):
            reason = f"{printable(path)} is outside the daemon's allowed paths, or links outside them."
            fix = f"Use {', '.join(self.roots)}, send the data with --upload, or give the daemon an --allow-path."
            raise refusal("PATH_NOT_ALLOWED", reason, fix, field=field)


def _resolved(path: str) -> str:
    """The result ends in a slash, so that /data does not match /database."""
    real = path if path.startswith((s3.SCHEME, HUB_SCHEME)) else os.path.realpath(path.replace("\0", "?"))
    return real if real.endswith("/") else f"{real}/"


ANYWHERE = AllowedPaths()
