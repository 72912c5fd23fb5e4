"""Looks at a dataset's folder, for the trainers whose results depend on which images and caption files it has."""

import os
from collections.abc import Sequence
from pathlib import Path

from tunerd.importing.translation import UNSUPPORTED, Settings
from tunerd_proto.dataset_files import AUXILIARY, IMAGE_SUFFIXES, is_junk, split_suffix, walk_files
from tunerd_proto.text import counted


def images_in(folder: Path, *, recursive: bool = False) -> list[Path]:
    """Masks and other auxiliary images are left out."""
    if not os.access(folder, os.R_OK | os.X_OK) or not folder.is_dir():
        return []
    paths = map(Path, walk_files(str(folder))) if recursive else folder.iterdir()
    images = (path for path in paths if split_suffix(path.name)[1] in IMAGE_SUFFIXES and not is_junk(path.name))
    return sorted(path for path in images if not AUXILIARY.search(path.as_posix()))


def put_caption_files(
    settings: Settings, name: str, images: Sequence[Path], key: str, *, suffix: str = "", has_default: bool = False
) -> None:
    """For a trainer that gives an image its caption file, or else a default caption, or else the empty one.

    The setting `name` chooses the files, and is their suffix unless `suffix` is. `key` is the dataset's, such as
    `datasets.0`. `images` is empty if they were not found.
    """
    suffix = suffix or f".{settings.text(name).lstrip('.')}"
    captioned = _count_files(images, suffix)
    overlooks_text = not captioned and _count_files(images, ".txt")
    if overlooks_text and not has_default:
        why = "no image has such a file, so the captions would be empty; choose `none` for that, or `.txt`"
        settings.lose(name, why, f"{key}.captions")
    elif images and not captioned and not has_default:
        settings.put("captions", "none", name, how=f"since the folder has no {suffix} files")
    else:
        settings.put("captions", suffix, name)
        if overlooks_text:
            why = f"the .txt files beside the images are not read; to use them, set {key}.captions to .txt"
            settings.note(UNSUPPORTED, why, name, with_defaults=True)
        elif captioned < len(images) and not has_default:
            lacking = counted(len(images) - captioned, "image")
            why = f"tunerd skips the {lacking} with no {suffix} file, unless {key}.default_caption gives a caption"
            settings.note(UNSUPPORTED, why, name, with_defaults=True)


def _count_files(images: Sequence[Path], suffix: str) -> int:
    return sum(Path(f"{image.with_suffix('')}{suffix}").is_file() for image in images)
