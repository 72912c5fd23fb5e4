"""Lists the images in a folder, with captions from a metadata table, a sidecar file, or a file or folder name."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tunerd_proto.dataset_files import (
    IMAGE_SUFFIXES,
    ROLE_KEYS,
    SHARD,
    caption_suffixes,
    is_metadata_table,
    role_columns,
    split_suffix,
)
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.data.sources.captions import caption_in_name
from tunerd_trainer.data.sources.contents import Contents, contents_of
from tunerd_trainer.data.sources.entries import Entry, Finding, Ignored, Note, Skip, first_few
from tunerd_trainer.data.sources.pairs import COLUMN_KEYS, is_paired_image, noun_of
from tunerd_trainer.data.sources.tables import list_table
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.interface import File, printable
from tunerd_trainer.storage.paths import Storage

# Excludes a year, as in 2023_holiday, and a zero-padded number, as in 01_intro.
KOHYA_FOLDER = re.compile(r"/([1-9]\d{0,2})_([^/]+)(?=/)")

# The texts of notes. Each is followed by the names of the files or folders that it applies to.
REPEATING = "Folders that repeat their images by their number (see `folder_repeats`)"
NOT_REPEATING = "Numbered folders that repeat nothing, since they are not directly within the dataset's folder"
NAMED_BY_FOLDER = "Images with no caption but their folder's name"
SEVERAL_FILES = "Images with a .txt and a .caption file, of which the .txt is read"
SEVERAL_TABLES = "Images that several metadata tables list, of which the first is read"
TABLE_AND_FILE = "Images whose caption file is not read, since a metadata table lists them (see `captions`)"
OTHER_SPLITS = "Ignored, since they are not in the train split"
AUXILIARY = "Ignored, since they are another trainer's masks or control images (see `masks` and `conditioning`)"
OTHERS = "Ignored, since they are neither images nor captions"
UNLESS_NAMED = "Ignored, unless the tables name them"
NOT_NAMED = "Ignored, since no row of the metadata names them"
NamesByNote = defaultdict[str, list[str]]


def list_folder(storage: Storage, dataset: DatasetSpec, field: str) -> Iterator[Finding]:
    root = dataset.path.rstrip("/")
    suffixes = caption_suffixes(dataset.captions)
    contents, notes = contents_of(storage, root, suffixes), NamesByNote(list)
    contents.images = [image for image in contents.images if not is_paired_image(image.path, dataset)]
    notes[OTHER_SPLITS] += (file.path[len(root) + 1 :] for file in contents.other_splits)
    yield from (Ignored(file, AUXILIARY) for file in contents.auxiliary)
    notes[OTHERS] += (file.name for file in contents.others)
    if not contents.images or (not contents.captions and any(SHARD.search(table.name) for table in contents.tables)):
        yield from _list_shards(storage, contents.tables, dataset, field)
        notes[UNLESS_NAMED] += (file.name for file in contents.images)
    elif role_columns(dataset):
        yield from _list_with_columns(storage, contents, dataset, field, notes)
    else:
        listed: dict[str, Entry] = {}
        yield from _read_metadata(storage, contents, dataset, field, listed, notes)
        missing = "no row in the metadata" if listed else f"no {' or '.join(suffixes)} file beside it"
        entries = [_entry(image, contents, dataset, listed, notes) for image in contents.images]
        if not any(entries) and not listed:
            raise _no_captions(contents.images, contents.tables, suffixes[0], root, field)
        for image, entry in zip(contents.images, entries, strict=True):
            yield entry or Skip(printable(image.path), f"the image has {missing}")
        ignored = {file.path for file in (*contents.other_splits, *contents.auxiliary)}
        yield from (entry for path, entry in listed.items() if path not in ignored)  # Outside the folder.
    yield from _unread(contents, notes)
    yield from (Note(f"{text}: {first_few(list(dict.fromkeys(names)))}.") for text, names in notes.items() if names)


def _list_with_columns(
    storage: Storage, contents: Contents, dataset: DatasetSpec, field: str, notes: NamesByNote
) -> Iterator[Finding]:
    """Only the metadata tables can tell a folder's target images from their paired images."""
    if not (tables := [table for table in contents.tables if is_metadata_table(table.name)]):
        key = COLUMN_KEYS[role := role_columns(dataset)[0][0]]
        reason = f"`{key}` needs a table, and {printable(dataset.path)} has no metadata.jsonl or metadata.csv."
        fix = f"Give the table as the dataset's path, or name a folder of {noun_of(role)}s in `{ROLE_KEYS[role]}`."
        raise refusal("TABLE_COLUMNS", reason, fix, field=f"{field}.{key}")
    findings = [each for table in tables for each in list_table(storage, table, dataset, field)]
    entries = [each for each in findings if isinstance(each, Entry)]
    named = {each.file.path for entry in entries for each in (entry, *(other for _, other in entry.paired))}
    notes[NOT_NAMED] += (image.name for image in contents.images if image.path not in named)
    ignored = {file.path for file in (*contents.other_splits, *contents.auxiliary)}
    yield from (each for each in findings if not isinstance(each, Entry) or each.file.path not in ignored)


def _read_metadata(
    storage: Storage, contents: Contents, dataset: DatasetSpec, field: str, listed: dict[str, Entry], notes: NamesByNote
) -> Iterator[Finding]:
    """Adds the entries of image files to `listed`, and yields the rest."""
    for table in contents.tables:
        findings: list[Finding] = []
        if is_metadata_table(table.name) and dataset.captions == "auto" and not dataset.caption:
            try:
                findings += list_table(storage, table, dataset, field)
            except ProblemError as error:
                if not contents.captions or error.problems[0].code != "TABLE_COLUMNS":
                    raise
        if not findings or (contents.captions and not any(isinstance(each, Entry) for each in findings)):
            notes[OTHERS].append(table.name)  # The table is about something else.
            continue
        for finding in findings:
            if not isinstance(finding, Entry) or finding.row:
                yield finding
            elif listed.setdefault(finding.file.path, finding).captions != finding.captions:
                notes[SEVERAL_TABLES].append(finding.file.name)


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
    if dataset.captions == "none":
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
        else:
            yield Skip(printable(file.path), "the image format is not supported; convert it to PNG or JPEG")


def _list_shards(storage: Storage, tables: Sequence[File], dataset: DatasetSpec, field: str) -> Iterator[Finding]:
    """Hugging Face keeps a dataset as a folder of Parquet files."""
    shards = [table for table in tables if split_suffix(table.name)[1] == ".parquet"]
    if not shards:
        fix = f"Give a folder with files that end in {', '.join(IMAGE_SUFFIXES)}, or a table."
        raise refusal("DATASET_EMPTY", f"{dataset.path} contains no image.", fix, field=f"{field}.path")
    for shard in shards:
        yield from list_table(storage, shard, dataset, field)
    yield Note(f"Tables read: {first_few([shard.name for shard in shards])}.")


def _no_captions(images: Sequence[File], tables: Sequence[File], suffix: str, root: str, field: str) -> ProblemError:
    example, table = images[0].name, tables[0].path if tables else "TABLE"
    fix = (
        f"Put each caption beside its image ({split_suffix(example)[0]}{suffix} for {example}) or in a metadata.jsonl; "
        f"or --set {field}.captions=filename, --set {field}.caption='a photo of ...' or --set {field}.path={table}"
    )
    reason = f"None of the {len(images)} images in {root} has a caption."
    return refusal("CAPTIONS_MISSING", reason, printable(fix), field=f"{field}.path")
