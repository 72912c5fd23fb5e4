"""What a spec may name: the allowed paths, and the models that one account sees on the Hub."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from tunerd_trainer.problems import refusal
from tunerd_trainer.storage import s3, uploads
from tunerd_trainer.storage.interface import HUB_SCHEME, printable

ONLY_UPLOADS = (uploads.SCHEME,)  # Roots that allow no folder and no bucket.


@dataclass(frozen=True)
class HubAccount:
    """Arguments for huggingface_hub. None means this process's own setting, and a token of False means anonymous."""

    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | None = None


OWN_ACCOUNT = HubAccount()


class AllowedPaths:
    """A list of folders and `s3://` and `hf://` prefixes. An empty list allows every path."""

    def __init__(self, roots: Iterable[str] = (), hub: HubAccount = OWN_ACCOUNT) -> None:
        self.roots, self.hub = tuple(map(_resolved, roots)), hub

    def allows(self, path: str) -> bool:
        if not self.roots or path.startswith(uploads.SCHEME):
            return True
        real = _resolved(path)
        # Some S3 servers and proxies would resolve ".." in a key.
        return ".." not in real.split("/") and real.startswith(self.roots)

    def require(self, path: str, field: str = "", *, opened_as: str = "") -> None:
        """The error never reveals whether the path exists. `opened_as` is the /proc path of the open file, if any."""
        if not self.allows(opened_as or path):
            reason = f"{printable(path)} is outside the daemon's allowed paths, or links outside them."
            use = "Send" if self.roots == ONLY_UPLOADS else f"Use {', '.join(self.roots)}, send"
            fix = f"{use} the data with --upload, or have the daemon's --allow-path or --tenants allow the path."
            raise refusal("PATH_NOT_ALLOWED", reason, fix, field=field)


def _resolved(path: str) -> str:
    """The result ends in a slash, so that /data does not match /database."""
    is_url = path.startswith((s3.SCHEME, HUB_SCHEME, uploads.SCHEME))
    real = path if is_url else os.path.realpath(path.replace("\0", "?"))
    return real if real.endswith("/") else f"{real}/"


ANYWHERE = AllowedPaths()
