"""Selects the local files that make up a dataset."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tunerd.errors import RefusedError
from tunerd_proto import dataset_files
from tunerd_proto.dataset_files import IMAGE_SUFFIXES, folded, split_suffix, walk_files
from tunerd_proto.shard_patterns import matching, split_pattern
from tunerd_proto.v1 import DatasetSpec


def select_files(dataset: DatasetSpec, takes_video: Callable[[], bool]) -> tuple[list[Path], list[Path]]:
    """For a folder dataset, returns the files that a run reads, and those of which the daemon needs only the names."""
    folder = Path(dataset.path)
    files = {path.relative_to(folder).as_posix(): path for path in map(Path, walk_files(str(folder)))}
    outside = dataset_files.outside_train_split(list(files))
    ignored = {path for name, path in files.items() if name in outside or dataset_files.AUXILIARY.search(name)}
    # The paired images that a table's column names may lie in a subfolder, and are read all the same.
    if not dataset_files.reads_subfolders(dataset) and not dataset_files.role_columns(dataset):
        ignored |= {path for name, path in files.items() if "/" in name}
    paths = [path for path in files.values() if path not in ignored]
    images = list(filter(_is_image, paths))
    videos = [path for path in paths if dataset_files.is_video(path.name)]
    images += videos if videos and (dataset.frames or takes_video()) else ()
    stems = {folded(stem) for image in images for stem in (str(image), split_suffix(str(image))[0])}
    stems |= {folded(str(image.parent)) for image in images}  # A folder of frames has its caption beside it.
    suffixes = dataset_files.caption_suffixes(dataset.captions) if dataset_files.reads_captions(dataset) else ()
    archives = [path for path in paths if dataset_files.ARCHIVE.search(path.name)]

    has_captions = any(split_suffix(path.name)[1] in suffixes for path in paths)
    tars = set(map(Path, dataset_files.tar_shards(list(map(str, archives)), len(images), has_captions=has_captions)))

    def is_beside_image(path: Path, endings: Sequence[str]) -> bool:
        stem, suffix = split_suffix(str(path))
        return suffix in endings and folded(stem) in stems

    def is_read(path: Path) -> bool:
        is_shard = dataset_files.SHARD.search(path.name) or (not images and dataset_files.is_table_shard(path.name))
        is_shard = is_shard or path in tars
        return bool(is_shard) or dataset_files.is_metadata_table(path.name) or is_beside_image(path, suffixes)

    # These names let the daemon say what would work, if it finds no captions or no images.
    hints = [path for path in paths if suffixes and is_beside_image(path, dataset_files.USUAL_CAPTION_SUFFIXES)]
    hints += (path for path in archives if not images or dataset_files.TAR_SHARD.search(path.name))
    hints = [path for path in hints if path not in tars]
    hints += sorted(set(videos) - set(images))
    hints += (path for path in paths if split_suffix(path.name)[1] in dataset_files.UNREAD_VIDEO_SUFFIXES)
    return [*images, *filter(is_read, paths)], [*sorted(filter(_is_image, ignored)), *hints]


def shards_matching(path: str) -> list[Path]:
    folder, pattern = split_pattern(path)
    found = walk_files(folder) if "/" in pattern else (str(each) for each in Path(folder).iterdir() if each.is_file())
    try:
        names, _ = matching(pattern, (each[len(folder) + 1 :] for each in found))
    except ValueError as error:
        raise RefusedError(f"The pattern {path} is too large: {error}.") from None
    if not names:
        raise RefusedError(f"No file matches {path}.")
    return [Path(folder, name) for name in sorted(names)]


def archive_of(path: str) -> Path | None:
    """The archive that `path` is, or leads into."""
    ends = (
        match.end()
        for pattern in (dataset_files.READ_ARCHIVE, dataset_files.ARCHIVE)
        for match in pattern.finditer(path)
    )
    return next((archive for end in ends if (archive := Path(path[:end])).is_file()), None)


def sidecar_masks(paths: Iterable[Path]) -> list[Path]:
    """The masks that OneTrainer saved beside the images among `paths`."""
    wanted = {folded(dataset_files.sidecar_mask_of(str(path))): path.parent for path in paths if _is_image(path)}
    beside = (file for folder in sorted(set(wanted.values())) for file in sorted(folder.iterdir()))
    return [file for file in beside if folded(str(file)) in wanted]


def images_in(folder: Path) -> list[Path]:
    """For a folder within an archive, the archive."""
    if archive := archive_of(str(folder)):
        return [archive]
    return list(filter(_is_image, map(Path, walk_files(str(folder)))))


def is_listed_only(path: Path) -> bool:
    """Whether the daemon lists the file as skipped without reading it: a broken link, or an image in a raw format."""
    return not path.is_file() or split_suffix(path.name)[1] in dataset_files.UNREAD_SUFFIXES


def files_named(names: Iterable[str], folder: Path) -> Iterator[Path]:
    """The images that a table in `folder` names. For a missing one, any image of that name under `folder`."""
    if archive := archive_of(str(folder)):
        yield archive
        return
    missing = set()
    paths = (name.removeprefix("file://") for name in names)
    for name in (path.replace("\\", "/") for path in paths if not dataset_files.URL.match(path)):
        is_named = name.lower().endswith(dataset_files.MEDIA_SUFFIXES)
        if is_named and os.path.isfile(path := os.path.normpath(folder / name)):  # noqa: PTH113
            yield Path(path)
        else:
            missing.add(folded(name.rpartition("/")[2]))
    for file in images_in(folder) if missing else ():
        if folded(file.name) in missing or folded(file.stem) in missing:
            yield file


def _is_image(path: Path) -> bool:
    if (suffix := split_suffix(path.name)[1]) in (*IMAGE_SUFFIXES, *dataset_files.UNREAD_SUFFIXES):
        return True
    if suffix not in dataset_files.OTHER_SUFFIXES and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return bool(dataset_files.SIGNATURE.match(file.read(dataset_files.SIGNATURE_BYTES)))
    return False
