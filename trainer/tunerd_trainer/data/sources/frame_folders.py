"""Folders whose images are the frames of one video."""

import io
import posixpath
import re
import zipfile
from collections.abc import Sequence

from tunerd_proto import dataset_files as names
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.core.files import key_of
from tunerd_trainer.data.sources.contents import Contents
from tunerd_trainer.storage.interface import File, printable
from tunerd_trainer.storage.paths import Storage

MIN_SUSPECTED_FRAMES = 5


def frame_folders(contents: Contents, dataset: DatasetSpec) -> dict[File, list[File]]:
    """Each such folder, as one file, with its frames."""
    folders = _images_by_folder(contents, dataset)
    if dataset.HasField("frame_folders"):
        folders = folders if dataset.frame_folders else {}
    else:
        folders = _captioned_whole(folders, contents) if dataset.frames > 1 and names.reads_captions(dataset) else {}
    return {_as_file(folder, frames): frames for folder, frames in folders.items()}


def suspected_folders(contents: Contents, dataset: DatasetSpec) -> list[str]:
    """The names of the folders that are read as stills by default, but have only numbered images with no captions."""
    may_be_frames = dataset.frames > 1 and not dataset.HasField("frame_folders")
    folders = _images_by_folder(contents, dataset) if may_be_frames else {}
    return [
        posixpath.basename(folder)
        for folder, images in folders.items()
        if len(images) >= MIN_SUSPECTED_FRAMES
        and len({re.sub(r"\d+", "0", image.name) for image in images}) == 1
        and not any(map(contents.captions_of, images))
    ]


def packed_frames(storage: Storage, folder: str) -> bytes:
    """The folder's frames in order, as one ZIP archive, so that they are hashed and passed on as a video file is."""
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for frame in sorted(filter(_is_frame, storage.files_in(folder)), key=_numeric_order):
            archive.writestr(zipfile.ZipInfo(printable(frame.name)), storage.read(frame.path))
    return data.getvalue()


def _images_by_folder(contents: Contents, dataset: DatasetSpec) -> dict[str, list[File]]:
    by_folder: dict[str, list[File]] = {}
    for image in filter(_is_frame, contents.images if dataset.frames else ()):
        by_folder.setdefault(posixpath.dirname(image.path), []).append(image)
    if len(by_folder) > 1 or not all(map(_is_frame, contents.images)):
        by_folder.pop(dataset.path.rstrip("/"), None)  # Its own images are stills, unless it has nothing else.
    return by_folder


def _captioned_whole(folders: dict[str, list[File]], contents: Contents) -> dict[str, list[File]]:
    """Those whose images have no captions, and beside which lies a caption file that no image or video claims."""
    claimed = {names.folded(names.split_suffix(image.path)[0]) for image in contents.images}
    free = contents.captions.keys() - claimed
    return {
        folder: frames
        for folder, frames in folders.items()
        if names.folded(folder) in free and not any(map(contents.captions_of, frames))
    }


def _as_file(folder: str, frames: Sequence[File]) -> File:
    stamps = [frame.stamp for frame in frames]
    return File(folder, sum(frame.size for frame in frames), key_of(*stamps) if all(stamps) else "")


def _is_frame(file: File) -> bool:
    return names.split_suffix(file.name)[1] in names.IMAGE_SUFFIXES and not names.AUXILIARY.search(file.name)


def _numeric_order(file: File) -> tuple[list[str | int], str]:
    """2.png comes before 10.png."""
    parts = re.split(r"([0-9]+)", names.folded(file.name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.name
