"""Finds a dataset's images and captions. It opens no image."""

import codecs
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tunerd_proto.v1.spec_pb2 import DatasetSpec
from tunerd_trainer.problems import refusal

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".heic", ".heif", ".jfif")
CAPTION_SUFFIXES = (".txt", ".caption")
SMALL_FILES = 1000
LITTER_FOLDERS = ("__MACOSX", "@eaDir")


@dataclass(frozen=True)
class Entry:
    image: Path
    caption: str | Path | None  # The caption itself, its file, or nothing.

    def read_caption(self) -> str:
        if self.caption is None:
            raise ValueError(f"it has no {' or '.join(CAPTION_SUFFIXES)} file beside it")
        text = _decode(self.caption.read_bytes()) if isinstance(self.caption, Path) else self.caption
        return " ".join(text.split())


def list_entries(dataset: DatasetSpec, field: str) -> list[Entry]:
    """In the order of their paths, so that the same folder gives the same run on any file system."""
    root, field = Path(dataset.path), f"{field}.path"
    if not dataset.path or not root.is_dir():
        state = "is a file, not a folder" if root.is_file() else "does not exist on the daemon's machine"
        raise refusal("DATASET_NOT_FOUND", f"{dataset.path!r} {state}.", "Give a folder of images.", field=field)
    try:
        files = list(_walk(root.absolute(), frozenset()))
    except OSError as error:
        reason = f"{error.filename} cannot be read: {error.strerror}."
        raise refusal("DATASET_UNREADABLE", reason, "Let the daemon's user read it.", field=field) from error
    captions = {
        path.with_suffix(""): path
        for suffix in reversed(CAPTION_SUFFIXES)
        for path in files
        if path.suffix.lower() == suffix
    }
    entries = [
        Entry(path, dataset.caption or captions.get(path) or captions.get(path.with_suffix("")))
        for path in files
        if path.suffix.lower() in IMAGE_SUFFIXES
    ]
    if not entries:
        fix = f"Give a folder with files that end in {', '.join(IMAGE_SUFFIXES)}."
        raise refusal("DATASET_EMPTY", f"{root} holds no image.", fix, field=field)
    if all(entry.caption is None for entry in entries):
        example = entries[0].image
        raise refusal(
            "CAPTIONS_MISSING",
            f"None of the {len(entries)} images in {root} has a caption.",
            f"Put each caption beside its image ({example.with_suffix('.txt').name} for {example.name}), "
            f"or give one for all with --set {field.removesuffix('.path')}.caption='a photo of ...'.",
            field=field,
        )
    return entries


def is_small(dataset: DatasetSpec) -> bool:
    """Whether `list_entries` would answer within milliseconds."""
    folders, seen = [dataset.path], 0
    while folders and seen <= SMALL_FILES:
        with suppress(OSError, ValueError), os.scandir(folders.pop()) as listing:
            for entry in islice(listing, SMALL_FILES + 1):
                seen += 1
                folders += [entry.path] if entry.is_dir() else []
    return seen <= SMALL_FILES


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:  # A link that leads back up.
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name in LITTER_FOLDERS:
            continue
        if entry.is_dir():
            yield from _walk(Path(entry.path), ancestors | {real})
        else:
            yield Path(entry.path)


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252")
