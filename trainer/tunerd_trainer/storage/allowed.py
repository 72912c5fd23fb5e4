"""What a spec may name: the allowed paths, and the models that one account sees on the Hub."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import unquote

from tunerd_trainer.problems import refusal
from tunerd_trainer.storage import gcs, hub_paths, s3, uploads
from tunerd_trainer.storage.interface import HUB_SCHEME, printable

ONLY_UPLOADS = (uploads.SCHEME,)  # Roots that allow no folder and no bucket.
URL_SCHEMES = (s3.SCHEME, gcs.SCHEME, HUB_SCHEME)
# A branch would not do for the revision: a run reads by commit, also after the branch has moved on.
DATASETS_ROOT = re.compile(
    rf"{hub_paths.PREFIX}({hub_paths.NAME}/({hub_paths.NAME}(@{hub_paths.COMMIT.pattern})?/.*)?)?", re.ASCII
)


@dataclass(frozen=True)
class HubAccount:
    """Arguments for huggingface_hub. None means this process's own setting, and a token of False means anonymous."""

    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | None = None


OWN_ACCOUNT = HubAccount()


class AllowedPaths:
    """A list of folders and `s3://`, `gs://` and `hf://` prefixes. An empty list allows every path."""

    def __init__(self, roots: Iterable[str] = (), hub: HubAccount = OWN_ACCOUNT) -> None:
        self.roots, self.hub = tuple(map(_resolved, roots)), hub

    def allows(self, path: str) -> bool:
        if not self.roots or path.startswith(uploads.SCHEME):
            return True
        real = _resolved(path)
        if real.startswith(URL_SCHEMES) and ".." in unquote(real).split("/"):  # Some servers and proxies resolve it.
            return False
        if hub_paths.names_datasets(real):
            return self._allows_dataset(real)
        return ".." not in real.split("/") and real.startswith(self.roots)

    def require(self, path: str, field: str = "", *, opened_as: str = "") -> None:
        """The error never reveals whether the path exists. `opened_as` is the /proc path of the open file, if any."""
        if not self.allows(opened_as or path):
            reason = f"{printable(path)} is outside the daemon's allowed paths, or links outside them."
            use = "Send" if self.roots == ONLY_UPLOADS else f"Use {', '.join(self.roots)}, send"
            fix = f"{use} the data with --upload, or have the daemon's --allow-path or --tenants allow the path."
            raise refusal("PATH_NOT_ALLOWED", reason, fix, field=field)

    def _allows_dataset(self, path: str) -> bool:
        """A root for pushes, even the bare `hf://`, allows no dataset."""
        if not (place := hub_paths.parse(path)):
            return False
        roots = tuple(filter(hub_paths.names_datasets, self.roots))
        return path.startswith(roots) or f"{hub_paths.PREFIX}{place.repo}{place.rest}".startswith(roots)


def root_error(root: str) -> str:
    """Returns why `root` cannot be an allowed path, or ""."""
    if "://" in root and not root.startswith(URL_SCHEMES):
        return f"{root!r} is neither a folder nor an s3://, gs:// or hf:// prefix."
    if hub_paths.names_datasets(root) and not DATASETS_ROOT.fullmatch(_resolved(root)):
        return f"{root!r} is not {hub_paths.PREFIX}OWNER[/NAME[@COMMIT][/PATH]]. A commit has 40 hexadecimal digits."
    return ""


def _resolved(path: str) -> str:
    """The result ends in a slash, so that /data does not match /database."""
    is_url = path.startswith((*URL_SCHEMES, uploads.SCHEME))
    real = path if is_url else os.path.realpath(path.replace("\0", "?"))
    return real if real.endswith("/") else f"{real}/"


ANYWHERE = AllowedPaths()
