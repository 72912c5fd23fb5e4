"""The images in a folder, each with its caption from a metadata table, a file beside it or a name."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from tunerd_proto.v1.spec_pb2 import DatasetSpec
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.sources import kinds
from tunerd_trainer.sources.entries import Entry, Finding, Note, Skip
from tunerd_trainer.sources.kinds import CAPTION_SUFFIXES, IMAGE_SUFFIXES, TABLE_SUFFIXES, split_suffix
from tunerd_trainer.sources.tables import list_table
from tunerd_trainer.storage.interface import File, printable
from tunerd_trainer.storage.paths import Storage, folded

# Not a year, as in 2023_holiday, and not a padded number, as in 01_intro.
KOHYA_FOLDER = re.compile(r"([1-9]\d{0,2})_([^/]+)/")


def list_folder(storage: Storage, dataset: DatasetSpec, field: str) -> Iterator[Finding]:
    root = dataset.path.rstrip("/")
    suffixes = (dataset.captions.lower(),) if dataset.captions.startswith(".") else CAPTION_SUFFIXES
    images, beside, tables, others = _sort_out(storage, storage.walk(root or "/"), suffixes)
    if not images:
        yield from _list_shards(storage, tables, dataset, field)
        return
    uses_metadata = dataset.captions == "auto" and not dataset.caption
    metadata = [table for table in tables if uses_metadata and split_suffix(table.name)[0].lower() == "metadata"]
    listed: dict[str, Entry] = {}
    for finding in (each for table in metadata for each in list_table(storage, table, dataset, field)):
        if isinstance(finding, Entry) and not finding.row:
            listed.setdefault(finding.file.path, finding)
        else:
            yield finding
    captioned, kohya, assumed = 0, Counter[str](), Counter[str]()
    for image in images:
        folder = KOHYA_FOLDER.match(image.path, len(root) + 1) if dataset.folder_repeats else None
        captions: tuple[str, ...] | File | None
        if dataset.caption or dataset.captions == "filename":
            captions = (dataset.caption or kinds.caption_in_name(image.name),)
        elif image.path in listed:
            captions = listed.pop(image.path).captions
        else:
            stems = (image.path, split_suffix(image.path)[0])
            found = next((files for stem in stems if (files := beside.get(stem) or beside.get(folded(stem)))), [])
            captions = found[0] if found else (folder[2],) if folder else None
            assumed["several"] += len(found) > 1
            assumed["folder"] += bool(folder and not found)
        if captions is None:
            where = f"no row in {metadata[0].name}" if metadata else f"no {' or '.join(suffixes)} file beside it"
            yield Skip(printable(image.path), f"it has {where}")
            continue
        captioned += 1
        kohya.update([folder[0].rstrip("/")] if folder else ())
        yield Entry(image, captions, int(folder[1]) if folder else 1)
    yield from listed.values()
    if not captioned and not listed:
        raise _no_captions(images, [table for table in tables if table not in metadata], suffixes[0], root, field)
    yield from _notes(kohya, assumed, [*others, *(table for table in tables if table not in metadata)])


def _sort_out(
    storage: Storage, files: Sequence[File], suffixes: Sequence[str]
) -> tuple[list[File], dict[str, list[File]], list[File], list[File]]:
    """The images; the caption files by their paths without the suffix, the preferred first; the tables; the rest."""
    images, tables, others = [], [], []
    captions: dict[str, list[tuple[str, File]]] = {suffix: [] for suffix in suffixes}
    for file in files:
        stem, suffix = split_suffix(file.path)
        if suffix in captions:
            captions[suffix].append((stem, file))
        elif suffix in IMAGE_SUFFIXES or (suffix not in kinds.OTHER_SUFFIXES and _is_image(storage, file)):
            images.append(file)
        elif suffix in TABLE_SUFFIXES:
            tables.append(file)
        elif suffix not in CAPTION_SUFFIXES:
            others.append(file)
    beside: dict[str, list[File]] = {}
    pairs = [pair for each in captions.values() for pair in each]
    for stem, file in pairs:
        beside.setdefault(stem, []).append(file)
    for stem, _ in pairs:
        beside.setdefault(folded(stem), beside[stem])
    return images, beside, tables, others


def _is_image(storage: Storage, file: File) -> bool:
    with suppress(OSError), storage.open(file.path) as stream:
        return bool(kinds.SIGNATURE.match(stream.read(kinds.SIGNATURE_BYTES)))
    return False


def _list_shards(storage: Storage, tables: Sequence[File], dataset: DatasetSpec, field: str) -> Iterator[Finding]:
    """Hugging Face keeps a dataset as a folder of Parquet files."""
    shards = [table for table in tables if split_suffix(table.name)[1] == ".parquet"]
    if not shards:
        fix = f"Give a folder with files that end in {', '.join(IMAGE_SUFFIXES)}, or a table."
        raise refusal("DATASET_EMPTY", f"{dataset.path} holds no image.", fix, field=f"{field}.path")
    for shard in shards:
        yield from list_table(storage, shard, dataset, field)
    yield Note(f"Tables read: {_some([shard.name for shard in shards])}.")


def _no_captions(images: Sequence[File], tables: Sequence[File], suffix: str, root: str, field: str) -> ProblemError:
    example, table = images[0].name, tables[0].path if tables else "TABLE"
    fix = (
        f"Put each caption beside its image ({split_suffix(example)[0]}{suffix} for {example}) or in a metadata.jsonl; "
        f"or --set {field}.captions=filename, --set {field}.caption='a photo of ...' or --set {field}.path={table}"
    )
    reason = f"None of the {len(images)} images in {root} has a caption."
    return refusal("CAPTIONS_MISSING", reason, printable(fix), field=f"{field}.path")


def _notes(kohya: Counter[str], assumed: Counter[str], others: Sequence[File]) -> Iterator[Note]:
    if kohya:
        yield Note(f"Folders that repeat their images by their number: {_some(list(kohya))}; see `folder_repeats`.")
    if assumed["folder"]:
        yield Note(f"Images with no caption but their folder's name: {assumed['folder']:,}.")
    if assumed["several"]:
        yield Note(f"Images with a .txt and a .caption file, of which the .txt is read: {assumed['several']:,}.")
    if others:
        yield Note(f"Passed over, as neither images nor captions: {_some([file.name for file in others])}.")


def _some(names: Sequence[str]) -> str:
    return printable(", ".join(names[:5])) + (f" and {len(names) - 5:,} more" if names[5:] else "")
