"""Lists a WebDataset shard: a tar file in which `fox.jpg`, `fox.txt` and `fox.mask.png` are one sample's fields."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

from tunerd_proto import dataset_files
from tunerd_proto.dataset_files import (
    MEDIA_SUFFIXES,
    UNREAD_SUFFIXES,
    is_junk,
    is_video,
    reads_captions,
    role_columns,
    target_suffixes,
)
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.core.text import MAX_CAPTION_FILE, decode_text, is_unicode
from tunerd_trainer.data.sources.captions import caption_in_name, captions_in, captions_in_json
from tunerd_trainer.data.sources.entries import Entry, Finding, Note, Skip, first_few
from tunerd_trainer.data.sources.pairs import noun_of
from tunerd_trainer.data.sources.tar_members import DamagedTarError, Member, members_of
from tunerd_trainer.storage.archives import MAX_MEMBER
from tunerd_trainer.storage.interface import File, printable
from tunerd_trainer.storage.paths import Storage, outages

JSON = "json"
MAX_NAME = 1024
MIN_SAMPLED = 8  # A walk that stops early has seen at least this many samples.
OTHER_IMAGES = "Images in the shards that are not used; name them in `mask_column`, `reference_columns` or the like"
NOT_A_TAR = "the shard is not a tar file; it may be compressed, or a Git LFS pointer"
OTHER_FILES = "Ignored, since they belong to no image in their shard"


@dataclass
class Fields:
    """One sample's members, by all that follows the first dot of their file names, in lower case."""

    members: dict[str, Member] = field(default_factory=dict)
    texts: dict[str, bytes] = field(default_factory=dict)

    def images(self, suffixes: tuple[str, ...] = MEDIA_SUFFIXES) -> list[str]:
        return [name for name in self.members if f".{name}".endswith(suffixes)]

    def listed(self) -> str:
        return first_few([f".{name[:40]}" for name in self.members])

    def image(self, column: str) -> str | None:
        """`column` may leave out the extension."""
        return next((name for name in self.images() if column.lower() in (name, name.rpartition(".")[0])), None)


@dataclass(frozen=True)
class Walk:
    samples: list[Fields]
    stopped_at: int  # The shard's size, unless the walk stopped early or at damage.
    is_damaged: bool = False


def list_tar(storage: Storage, shard: File, dataset: DatasetSpec, max_bytes: float = math.inf) -> Iterator[Finding]:
    """The entries are in the order of their images in the shard, which is the fastest to read."""
    with outages(shard.path), storage.open(shard.path) as stream:
        walked = walk(stream, shard.size, _text_fields(dataset), max_bytes)
    found = [each for sample in walked.samples for each in _findings(sample, shard, dataset)]
    yield from sorted((each for each in found if isinstance(each, Entry)), key=lambda entry: entry.row)
    yield from (each for each in found if not isinstance(each, Entry))
    if others := [each.name for sample in walked.samples if _is_other(sample) for each in sample.members.values()]:
        yield Note(f"{OTHER_FILES}: {first_few(others)}.")
    if walked.is_damaged and walked.stopped_at:
        name = f"{shard.path}, from byte {walked.stopped_at:,} on,"
        yield Skip(printable(name), "the shard is damaged or was cut off there")
    elif walked.is_damaged:
        yield Skip(printable(shard.path), NOT_A_TAR if shard.size else "the shard is empty")


def walk(stream: BinaryIO, size: int, text_fields: Sequence[str] = (), max_bytes: float = math.inf) -> Walk:
    """A sample's members need not be adjacent. A field that comes again begins another sample of the same name."""
    samples, latest = list[Fields](), dict[str, Fields]()
    endings = tuple(f".{name}" for name in text_fields)
    try:
        for member in members_of(stream, size):
            folder, _, file_name = member.name.rpartition("/")
            if any(is_junk(part) for part in member.name.split("/") if part.strip(".")):
                continue
            stem, _, name = file_name.partition(".")
            key, name = f"{folder}/{stem}", name.lower()
            if key not in latest or name in latest[key].members:
                if member.offset > max_bytes and len(samples) >= MIN_SAMPLED:
                    return Walk(samples, member.offset)
                samples.append(Fields())
                latest[key] = samples[-1]
            latest[key].members[name] = member
            if f".{name}".endswith(endings) and member.is_file and member.size <= MAX_CAPTION_FILE:
                stream.seek(member.offset)
                latest[key].texts[name] = stream.read(member.size)
    except DamagedTarError as error:
        return Walk(samples, error.offset, is_damaged=True)
    return Walk(samples, size)


def _text_fields(dataset: DatasetSpec) -> list[str]:
    """The fields that may have the caption, the preferred one first."""
    if not reads_captions(dataset):
        return []
    if dataset.caption_column and dataset.captions == "auto":
        return [dataset.caption_column.lower(), f"{dataset.caption_column.lower()}.txt", JSON]
    named = [suffix[1:] for suffix in dataset_files.caption_suffixes(dataset.captions)]
    return [*named, JSON] if dataset.captions == "auto" else named


def _is_other(sample: Fields) -> bool:
    endings = (*MEDIA_SUFFIXES, *UNREAD_SUFFIXES, *dataset_files.CAPTION_SUFFIXES)
    return not any(f".{name}".endswith(endings) for name in sample.members)


def _findings(sample: Fields, shard: File, dataset: DatasetSpec) -> Iterator[Finding]:
    def skip(member: Member, reason: str) -> Skip:
        return Skip(printable(f"{shard.path}/{member.name[:MAX_NAME]}"), reason)

    paired = [(role, sample.image(column)) for role, column in role_columns(dataset)]
    free = [name for name in sample.images(target_suffixes(dataset)) if name not in (each for _, each in paired)]
    if dataset.image_column:
        targets = list(filter(None, [sample.image(dataset.image_column)]))
    else:
        videos = [name for name in free if is_video(f".{name}")]  # An image beside one is its thumbnail.
        targets = videos or [name for name in free if "." not in name] or free
    if not targets and not _is_other(sample):
        wanted = f"image named .{dataset.image_column}" if dataset.image_column else "image in a supported format"
        first = sample.members[(sample.images() or list(sample.members))[0]]
        yield skip(first, f"the sample has no {wanted}, only {sample.listed()}")
    if targets and (unused := [name for name in free if name not in targets]):
        yield Note(f"{OTHER_IMAGES}: {first_few([f'.{name[:40]}' for name in unused])}.")
    for name in targets:
        try:
            captions, encoding = _captions(sample, name, dataset, is_alone=len(targets) == 1)
            others = tuple((role, _entry(shard, sample.members[each])) for role, each in paired if each)
            if missing := sorted({role for role, _ in paired} - {role for role, _ in others}):
                raise ValueError(f"the sample has no {noun_of(missing[0])}")
            yield _entry(shard, sample.members[name])._replace(captions=captions, paired=others)
            if not is_unicode(encoding):
                yield Note(f"Some captions are not Unicode, and are read as {encoding}; see `encoding`.")
        except ValueError as error:
            yield skip(sample.members[name], str(error))


def _entry(shard: File, member: Member) -> Entry:
    if not member.is_file:
        raise ValueError(f"{_shown(member)} is a link or a special file")
    if member.size > MAX_MEMBER:
        raise ValueError(f"{_shown(member)} is over 1 GiB")
    return Entry(shard, (), row=member.offset, column=printable(member.name[:MAX_NAME]))


def _captions(sample: Fields, image: str, dataset: DatasetSpec, *, is_alone: bool) -> tuple[tuple[str, ...], str]:
    """The variants, and their encoding. Of several images in a sample, each needs a caption under its own name."""
    if dataset.caption or dataset.captions == "filename":
        return (dataset.caption or caption_in_name(sample.members[image].name.rpartition("/")[2]),), "utf-8"
    wanted, stem = _text_fields(dataset), image[: image.rfind(".") + 1]
    keys = ""
    prefixes = (f"{image}.", stem, *([""] if is_alone else []))
    for name in (prefix + ending for ending in wanted for prefix in prefixes):
        if member := sample.members.get(name):
            text, encoding = _text(member, sample.texts, name, dataset.encoding)
            if dataset.captions != "auto" or not f".{name}".endswith(f".{JSON}"):
                return captions_in(text, dataset), encoding
            try:
                return captions_in_json(text, dataset.caption_column), encoding
            except KeyError as error:
                keys = f", whose JSON has {first_few([key[:40] for key in error.args]) or 'no keys'}"
    if dataset.default_caption or not wanted:
        return (), "utf-8"
    if not is_alone:
        raise ValueError("the sample has several images; name the target in `image_column`")
    missing = f"no {printable(dataset.caption_column)!r}" if dataset.caption_column else "no caption"
    raise ValueError(f"the sample has {missing} among {sample.listed()}{keys}; name one in `caption_column`")


def _text(member: Member, texts: Mapping[str, bytes], name: str, code_page: str) -> tuple[str, str]:
    try:
        if name not in texts:
            raise ValueError("the file is over 1 MiB" if member.is_file else "the file is a link or a special file")
        return decode_text(texts[name], code_page)
    except ValueError as error:
        raise ValueError(f"the caption in {_shown(member)} is unusable: {error}") from None


def _shown(member: Member) -> str:
    return printable(member.name.rpartition("/")[2][:MAX_NAME])
