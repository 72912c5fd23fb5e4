"""Sorts a folder's files into images, captions, tables and the rest."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from tunerd_proto import dataset_files as names
from tunerd_proto.dataset_files import folded, split_suffix
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.storage.interface import File
from tunerd_trainer.storage.paths import Storage

SAMPLED_PER_SUFFIX = 20


@dataclass
class Contents:
    images: list[File] = field(default_factory=list)  # For a video model, the videos too.
    tables: list[File] = field(default_factory=list)
    unread_images: list[File] = field(default_factory=list)
    other_splits: list[File] = field(default_factory=list)
    auxiliary: list[File] = field(default_factory=list)
    passed_over: list[File] = field(default_factory=list)  # The images in subfolders, if those are not read.
    archives: list[File] = field(default_factory=list)
    others: list[File] = field(default_factory=list)
    captions: dict[str, list[File]] = field(default_factory=dict)  # By path without suffix, preferred file first.

    def ignored_paths(self) -> set[str]:
        """These are not targets, even if a metadata table lists them."""
        return {file.path for file in (*self.other_splits, *self.auxiliary, *self.passed_over)}

    def captions_of(self, image: File) -> list[File]:
        for stem in (image.path, split_suffix(image.path)[0]) if self.captions else ():
            if files := self.captions.get(stem) or self.captions.get(folded(stem)):
                return files
        return []


def contents_of(storage: Storage, dataset: DatasetSpec) -> Contents:
    root, caption_suffixes = dataset.path.rstrip("/"), names.caption_suffixes(dataset.captions)
    files, found = storage.walk(root or "/"), Contents()
    start = len(root) + 1
    outside = names.outside_train_split([file.path[start:] for file in files])
    found.other_splits = [file for file in files if file.path[start:] in outside]
    found.auxiliary = [file for file in files if names.AUXILIARY.search(file.path[start:])]
    ignored = {*found.other_splits, *found.auxiliary}
    files = [file for file in files if file not in ignored]
    if not names.reads_subfolders(dataset):
        below = (file for file in files if "/" in file.path[start:])
        found.passed_over = [file for file in below if split_suffix(file.name)[1] in names.target_suffixes(dataset)]
        files = [file for file in files if "/" not in file.path[start:]]
    found.archives = [file for file in files if names.ARCHIVE.search(file.name)]
    files = [file for file in files if not names.ARCHIVE.search(file.name)]
    by_suffix: dict[str, list[File]] = {}
    for file in files:
        by_suffix.setdefault(split_suffix(file.path)[1], []).append(file)
    _add_captions(found.captions, [file for suffix in caption_suffixes for file in by_suffix.pop(suffix, ())])
    images: set[File] = set()
    for suffix, group in by_suffix.items():
        if suffix in names.target_suffixes(dataset):
            images.update(group)
        elif suffix in names.TABLE_SUFFIXES:
            found.tables += group
        elif suffix in names.unread_suffixes(dataset):
            found.unread_images += group
        else:
            images.update(() if suffix in names.OTHER_SUFFIXES else _images_among(storage, group))
            found.others += (file for file in group if file not in images)
    found.images = [file for file in files if file in images]
    return found


def _add_captions(by_stem: dict[str, list[File]], files: Sequence[File]) -> None:
    for file in files:
        by_stem.setdefault(file.path.rpartition(".")[0], []).append(file)
    for stem, same in list(by_stem.items()):
        by_stem.setdefault(folded(stem), same)


def _images_among(storage: Storage, files: Sequence[File]) -> Iterator[File]:
    """`files` share an unknown suffix. Opening files is slow in S3, so a sample decides for all if it is unanimous."""
    sample = files[:: len(files) // SAMPLED_PER_SUFFIX + 1]
    votes = {_is_image(storage, file) for file in sample}
    return (file for file in files if True in votes and (False not in votes or _is_image(storage, file)))


def _is_image(storage: Storage, file: File) -> bool:
    with suppress(OSError), storage.open(file.path) as stream:
        return bool(names.SIGNATURE.match(stream.read(names.SIGNATURE_BYTES)))
    return False
