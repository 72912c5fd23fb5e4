"""Which local files make up a dataset."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".heif", ".jfif", ".bmp", ".gif", ".tif", ".tiff")
# Other trainers leave their caches and weights among the images.
NEVER_SENT = (".npz", ".npy", ".safetensors", ".ckpt", ".pt")


def files_in(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Broken links too, so that they are named."""
    if (real := folder.resolve()) in ancestors:  # A link that leads back up.
        return
    for path in sorted(folder.iterdir()):
        if (path.name.startswith(".") and not path.name.startswith("...")) or path.name == "lost+found":
            continue
        if path.is_dir():
            yield from files_in(path, ancestors | {real})
        elif not path.name.lower().endswith(NEVER_SENT):
            yield path


def files_named(names: Iterable[str], folder: Path) -> Iterator[Path]:
    """The images that a table in `folder` names. For one that is not where it says, those of that name below it."""
    lost = set()
    for name in (name.removeprefix("file://").replace("\\", "/") for name in names if not name.startswith("s3://")):
        if name.lower().endswith(IMAGE_SUFFIXES) and os.path.isfile(path := os.path.normpath(folder / name)):  # noqa: PTH113
            yield Path(path)
        else:
            lost.add(_folded(name.rpartition("/")[2]))
    for file in files_in(folder) if lost else ():
        if _folded(file.name) in lost or (file.suffix.lower() in IMAGE_SUFFIXES and _folded(file.stem) in lost):
            yield file


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
