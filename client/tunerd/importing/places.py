"""Finds the files that another trainer's settings name, which may have been written in another folder or on Windows."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from tunerd.importing.translation import TRANSLATED, UNSUPPORTED, Settings
from tunerd_proto.dataset_files import HUB_ID

HUB_FILE = re.compile(r"https://huggingface\.co/([^/]+/[^/]+)/(?:blob|resolve)/main/([^?]+)(?:\?.*)?")
RENAMED_MODELS = {"runwayml/stable-diffusion-v1-5": "stable-diffusion-v1-5/stable-diffusion-v1-5"}
NOT_FOUND = "there is no such file or folder on this machine"
PICKLE_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin")


@dataclass(frozen=True)
class Places:
    """A trainer's relative paths start where it was run: at or above `folder`, which has its config, or here."""

    folder: Path

    def candidates(self, relative: str) -> list[Path]:
        return [start / relative for start in (self.folder, *self.folder.parents[:3], Path.cwd())]

    def find(self, settings: Settings, name: str) -> Path | None:
        """The file or folder that a setting names. If there is a doubt about which is meant, the user is told."""
        if not (text := settings.text(name)):
            return None
        written = PureWindowsPath(os.path.expanduser(text))  # noqa: PTH111  It splits at either slash.
        if not written.anchor:
            found = self.candidates(written.as_posix())
        elif os.path.exists(absolute := Path(written.as_posix())):  # noqa: PTH110  Path.exists raises on a long name.
            return absolute
        else:  # The project may have been moved.
            tails = (written.parts[start:] for start in range(1, len(written.parts)))
            found = [start.joinpath(*tail) for tail in tails for start in (self.folder, self.folder.parent)]
        found = list(dict.fromkeys(Path(os.path.normpath(path)) for path in found if os.path.exists(path)))  # noqa: PTH110
        if len(found) > 1:
            settings.note(UNSUPPORTED, f"{found[0]} is used; it could also mean {found[1]}", name, with_defaults=True)
        elif found and written.anchor:
            settings.note(TRANSLATED, f"found here as {found[0]}", name, with_defaults=True)
        return next(iter(found), None)

    def put_path(self, settings: Settings, name: str, dataset: str, key: str) -> None:
        """Gives the `key` of a dataset, such as `datasets.0`, the path in a setting, if it has one."""
        if found := self.find(settings, name):
            settings.put(key, str(found), name)
        elif settings.text(name):
            settings.lose(name, NOT_FOUND, f"{dataset}.{key}")

    def put_weights(self, settings: Settings, name: str, key: str) -> None:
        """Gives the spec's `key` the Hub id or the path in a setting, if it has one."""
        if not (text := settings.text(name)):
            return
        found = self.find(settings, name)
        if text.lower().endswith(PICKLE_SUFFIXES):
            settings.lose(name, "tunerd never loads a pickle; convert the file to .safetensors", key)
        elif on_hub := HUB_FILE.fullmatch(text):
            settings.put(key, "/".join(on_hub.groups()), name)
        elif found or HUB_ID.fullmatch(text):
            settings.put(key, str(found or RENAMED_MODELS.get(text, text)), name)
        else:
            settings.lose(name, NOT_FOUND, key)
