"""Lists the images in a folder, with captions from a metadata table, a sidecar file, or a file or folder name."""

from collections import defaultdict
from collections.abc import Iterator

from tunerd_proto.dataset_files import (
    ROLE_KEYS,
    SHARD,
    TAR_SHARD,
    UNREAD_VIDEO_SUFFIXES,
    caption_suffixes,
    is_table_shard,
    is_tar,
    is_video,
    reads_captions,
    role_columns,
    split_suffix,
    tar_shards,
)
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.data.sources import refusals
from tunerd_trainer.data.sources.captions import caption_in_name
from tunerd_trainer.data.sources.contents import Contents, contents_of
from tunerd_trainer.data.sources.entries import FRAME_FOLDER, Entry, Finding, Ignored, Note, Shards, Skip, first_few
from tunerd_trainer.data.sources.frame_folders import frame_folders, suspected_folders
from tunerd_trainer.data.sources.metadata import metadata_tables, read_metadata, usable_table
from tunerd_trainer.data.sources.pairs import COLUMN_KEYS, is_paired_image, noun_of, unclaimed_partners
from tunerd_trainer.data.sources.refusals import KOHYA_FOLDER
from tunerd_trainer.data.sources.tables import IN_OTHER_SPLIT, list_table
from tunerd_trainer.problems import refusal
from tunerd_trainer.storage.interface import File, printable
from tunerd_trainer.storage.paths import Storage

# The texts of notes. Each is followed by the names of the files or folders that it applies to.
REPEATING = "Folders that repeat their images by their number (see `folder_repeats`)"
NOT_REPEATING = "Numbered folders that repeat nothing, since they are not directly within the dataset's folder"
NAMED_BY_FOLDER = "Images with no caption but their folder's name"
SEVERAL_FILES = "Images with a .txt and a .caption file, of which the .txt is read"
SEVERAL_TABLES = "Images that several metadata tables list, of which the first is read"
TABLE_AND_FILE = "Images whose caption file is not read, since a metadata table lists them (see `captions`)"
OTHER_SPLITS = "Ignored, since they are not in the train split"
AUXILIARY = (
    "Ignored, since they are another trainer's samples, masks or control images (see `masks` and `conditioning`)"
)
OTHERS = "Ignored, since they are neither images nor captions"
VIDEOS = "Ignored, since only a video model is trained on videos"
ARCHIVES = "Ignored, since they are archives; unpack them to train on their images"
BESIDE_SHARDS = "Ignored, since they are not in the WebDataset shards"
UNLESS_NAMED = "Ignored, unless the tables name them"
FRAME_FOLDERS = "Folders whose images are the frames of one video (see `frame_folders`)"
MAYBE_FRAMES = "Folders of numbered images that are read as stills; if they are frames, set `frame_folders: true`"
NOT_NAMED = "Ignored, since no row of the metadata names them"
NamesByNote = defaultdict[str, list[str]]


def list_folder(storage: Storage, dataset: DatasetSpec, field: str) -> Iterator[Finding | Shards]:
    root = dataset.path.rstrip("/")
    contents, notes = contents_of(storage, dataset), NamesByNote(list)
    contents.images = [image for image in contents.images if not is_paired_image(image.path, dataset)]
    contents.passed_over = [image for image in contents.passed_over if not is_paired_image(image.path, dataset)]
    if contents.passed_over:
        yield Note(f"Images that are passed over, since `subfolders` is false: {len(contents.passed_over):,}.")
    notes[OTHER_SPLITS] += (file.path[len(root) + 1 :] for file in contents.other_splits)
    for file in contents.others:
        notes[VIDEOS if is_video(file.name) else OTHERS].append(file.name)
    archives = [file.path for file in contents.archives]
    tars = set(tar_shards(archives, len(contents.images), has_captions=bool(contents.captions)))
    notes[ARCHIVES] += (file.name for file in contents.archives if file.path not in tars)
    yield from (Ignored(file, AUXILIARY) for file in contents.auxiliary)
    compressed = [file for file in contents.archives if TAR_SHARD.search(file.name) and not is_tar(file.name)]
    if tars:
        notes[BESIDE_SHARDS] += (file.name for file in contents.images)
        yield Shards([file for file in contents.archives if file.path in tars])
    elif compressed and not contents.captions and len(contents.images) <= len(compressed):
        raise refusals.packed(compressed, root, field)
    elif not contents.images or (not contents.captions and any(SHARD.search(table.name) for table in contents.tables)):
        yield from _list_shards(storage, contents, dataset, field, notes)
    elif role_columns(dataset):
        yield from _list_with_columns(storage, contents, dataset, field, notes)
    else:
        yield from _list_images(storage, contents, dataset, field, notes)
    yield from _unread(contents, notes)
    yield from (Note(f"{text}: {first_few(list(dict.fromkeys(names)))}.") for text, names in notes.items() if names)


def _list_images(
    storage: Storage, contents: Contents, dataset: DatasetSpec, field: str, notes: NamesByNote
) -> Iterator[Finding]:
    root, suffixes = dataset.path.rstrip("/"), caption_suffixes(dataset.captions)
    metadata = read_metadata(storage, contents, dataset, field)
    listed = metadata.listed
    notes[OTHERS] += (table.name for table in metadata.unread)
    notes[SEVERAL_TABLES] += (file.name for file in metadata.contested)

    def is_target_after_all(ignored: Ignored) -> bool:
        has_caption = ignored.file.path in listed or bool(contents.captions_of(ignored.file))
        return reads_captions(dataset) and has_caption and ignored.note != IN_OTHER_SPLIT

    others = [*metadata.rest, *unclaimed_partners(contents.images, root)]
    others = [each for each in others if not isinstance(each, Ignored) or not is_target_after_all(each)]
    partners = {each.file.path for each in others if isinstance(each, Ignored)}
    contents.images = [image for image in contents.images if image.path not in partners] or contents.images
    folders = frame_folders(contents, dataset)
    frames = {frame for own in folders.values() for frame in own}
    contents.images = [*(image for image in contents.images if image not in frames), *folders]
    notes[FRAME_FOLDERS] += (folder.name for folder in folders)
    notes[MAYBE_FRAMES] += [] if listed else suspected_folders(contents, dataset)
    missing = "no row in the metadata" if listed else f"no {' or '.join(suffixes)} file beside it"
    entries = [_entry(image, contents, dataset, listed, notes) for image in contents.images]
    has_captions = any(entries) or bool(listed)
    if project := refusals.kohya_project(contents, dataset, field, has_captions=has_captions):
        raise project
    if not has_captions and not dataset.default_caption:
        raise refusals.no_captions(contents, root, suffixes[0], usable_table(storage, contents, dataset, field), field)
    yield from others
    for image, entry in zip(contents.images, entries, strict=True):
        if entry or dataset.default_caption:
            entry = entry or Entry(image, (dataset.default_caption,))
            yield entry._replace(row=FRAME_FOLDER) if image in folders else entry
        else:
            yield Skip(
                printable(image.path),
                f"the {'video' if image in folders or is_video(image.name) else 'image'} has {missing}",
            )
    ignored = contents.ignored_paths()
    yield from (entry for path, entry in listed.items() if path not in ignored)  # Outside the folder.


def _list_shards(
    storage: Storage, contents: Contents, dataset: DatasetSpec, field: str, notes: NamesByNote
) -> Iterator[Shards]:
    """Hugging Face keeps a dataset as a folder of Parquet or Arrow files."""
    root = dataset.path.rstrip("/")
    shards = [table for table in contents.tables if is_table_shard(table.name)]
    if contents.archives and all(table in metadata_tables(contents) for table in shards):
        raise refusals.packed(contents.archives, root, field)
    if not shards:
        raise refusals.no_images(contents, dataset, usable_table(storage, contents, dataset, field), field)
    if several := refusals.several_configurations(shards, root, field):
        raise several
    yield Shards(shards)
    notes["Tables read"] += (shard.name for shard in shards)
    notes[UNLESS_NAMED] += (file.name for file in contents.images)


def _list_with_columns(
    storage: Storage, contents: Contents, dataset: DatasetSpec, field: str, notes: NamesByNote
) -> Iterator[Finding]:
    """Only the metadata tables can tell a folder's target images from their paired images."""
    if not (tables := metadata_tables(contents)):
        key = COLUMN_KEYS[role := role_columns(dataset)[0][0]]
        reason = f"`{key}` needs a table, and {printable(dataset.path)} has no metadata.jsonl or metadata.csv."
        fix = f"Give the table as the dataset's path, or name a folder of {noun_of(role)}s in `{ROLE_KEYS[role]}`."
        raise refusal("TABLE_COLUMNS", reason, fix, field=f"{field}.{key}")
    findings = [each for table in tables for each in list_table(storage, table, dataset, field)]
    entries = [each for each in findings if isinstance(each, Entry)]
    named = {each.file.path for entry in entries for each in (entry, *(other for _, other in entry.paired))}
    named |= {each.file.path for each in findings if isinstance(each, Ignored)}
    notes[NOT_NAMED] += (image.name for image in contents.images if image.path not in named)
    ignored = contents.ignored_paths()
    yield from (each for each in findings if not isinstance(each, Entry) or each.file.path not in ignored)


def _entry(
    image: File, contents: Contents, dataset: DatasetSpec, listed: dict[str, Entry], notes: NamesByNote
) -> Entry | None:
    """Returns None if the image has no caption. Removes the image's row from `listed`."""
    start, numbered = len(dataset.path.rstrip("/")), None
    if dataset.folder_repeats and (match := KOHYA_FOLDER.search(image.path, dataset.path.rfind("/", 0, start))):
        numbered = KOHYA_FOLDER.match(image.path, start)
        notes[REPEATING if numbered else NOT_REPEATING].append((numbered or match)[0][1:])
    repeats, files = int(numbered[1]) if numbered else 1, contents.captions_of(image)
    if dataset.caption or dataset.captions == "filename":
        return Entry(image, (dataset.caption or caption_in_name(image.name),), repeats)
    if dataset.captions in ("none", "embedded"):
        return Entry(image, (), repeats)
    if image.path in listed:
        notes[TABLE_AND_FILE] += [image.name] if files else []
        return Entry(image, listed.pop(image.path).captions, repeats)
    if files:
        notes[SEVERAL_FILES] += [image.name] if len(files) > 1 else []
        return Entry(image, files[0], repeats)
    if numbered:
        notes[NAMED_BY_FOLDER].append(image.name)
        return Entry(image, (numbered[2],), repeats)
    return None


def _unread(contents: Contents, notes: NamesByNote) -> Iterator[Skip]:
    """Skips files in unsupported formats, unless the camera also saved the same picture in a supported one."""
    stems = {split_suffix(image.path)[0] for image in contents.images} if contents.unread_images else ()
    for file in contents.unread_images:
        if split_suffix(file.path)[0] in stems:
            notes["Ignored in favour of the image of the same name"].append(file.name)
        elif split_suffix(file.name)[1] in UNREAD_VIDEO_SUFFIXES:
            yield Skip(printable(file.path), "the video format is not supported; convert it to MP4")
        else:
            yield Skip(printable(file.path), "the image format is not supported; convert it to PNG or JPEG")
