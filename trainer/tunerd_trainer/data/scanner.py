"""Opens each image and caption of one dataset. Every image becomes a sample, or is skipped with a reason."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from tunerd_proto.dataset_files import ALPHA, REFERENCE
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.core.buckets import Size, buckets_of, least_size, nearest_bucket
from tunerd_trainer.core.clips import Clip
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.core.threads import map_ahead
from tunerd_trainer.data.images import PREPROCESSING_VERSION
from tunerd_trainer.data.reading import READING_THREADS
from tunerd_trainer.data.references import reference_geometry
from tunerd_trainer.data.samples import MASK_ROLES, Asset, Geometry, Sample, are_aligned
from tunerd_trainer.data.scan_cache import remembered
from tunerd_trainer.data.scan_files import (
    Source,
    read_caption,
    read_captioned_image,
    read_image,
    read_image_or_video,
    read_mask,
)
from tunerd_trainer.data.scan_notes import (
    ScannedVideo,
    code_page_notes,
    default_caption_notes,
    mask_notes,
    still_notes,
    video_notes,
)
from tunerd_trainer.data.shard_sets import ShardSet
from tunerd_trainer.data.sources.captions import captions_in, cleaned
from tunerd_trainer.data.sources.entries import Entry, Skip
from tunerd_trainer.data.sources.listing import Listing, list_dataset, readers, reading_order
from tunerd_trainer.data.sources.pairs import noun_of
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.storage.allowed import ANYWHERE, AllowedPaths
from tunerd_trainer.storage.interface import File, printable, without_upload
from tunerd_trainer.storage.paths import Storage

MAX_IMAGE_FILE = 2**30
BLACK_BELOW = 8  # Of 255. Allows for JPEG noise, and catches a mask of the class numbers 0 and 1.

# The values read from a file, or why the file is unusable (str), or why it could not be read this time (OSError).
Found = list[Any] | str | OSError
Pair = tuple[str, Entry]  # A role, and the image that has it.


@dataclass(frozen=True)
class ScannedDataset:
    dataset: DatasetSpec
    field: str
    samples: list[Sample]
    skips: list[Skip]
    notes: list[str]
    streamed: ShardSet | None = None  # Then the samples and the skips are only those of its first shards.


@dataclass(frozen=True)
class Scanner:
    layout: Layout
    cache: Path
    reporter: Reporter
    allowed: AllowedPaths = ANYWHERE

    def scan(self, dataset: DatasetSpec, key: str, index: int) -> ScannedDataset:
        """`dataset` is item `index` of the spec's list `key`."""
        storage, field = Storage(self.cache, self.allowed), f"{key}[{index}]"
        return with_sample_notes(
            self.scan_listing(storage, list_dataset(storage, dataset, field), dataset, field, index)
        )

    def scan_listing(
        self, storage: Storage, listing: Listing, dataset: DatasetSpec, field: str, index: int
    ) -> ScannedDataset:
        skips = [Skip(str(each.location), "the file is over 1 GiB") for each in listing.entries if _too_large(each)]
        entries = [entry for entry in listing.entries if not _too_large(entry)]
        texts = self._caption_files(storage, dataset, entries)
        bucket_for = cache(partial(nearest_bucket, buckets=buckets_of(dataset, self.layout.canvas)))
        least = least_size(dataset, self.layout.canvas)
        clean = cache(partial(cleaned, trigger=dataset.trigger, default=dataset.default_caption))
        shaping, samples = (dataset.crop == "random", dataset.flip, dataset.background), []
        others, videos = self._paired_images(storage, dataset, entries), list[ScannedVideo]()
        for entry, image in zip(entries, self._targets(storage, dataset, entries), strict=True):
            try:
                sha256, width, height, *embedded = _usable(image)
                video = embedded.pop() if embedded and isinstance(embedded[-1], dict) else {}
                if video and dataset.alpha_mask:
                    raise ValueError("`alpha_mask` works only on images; give the video a mask image, in `masks`")
                _require_size(source := Size(width, height), *least)
                if isinstance(given := entry.captions, File):
                    given = captions_in(_usable(texts[given], given)[0], dataset)
                given = tuple(embedded) or given
                is_textless = dataset.captions == "none" and not (given or dataset.default_caption)
                captions = (dataset.trigger,) if is_textless else clean(given)
                target = Geometry(source, bucket_for(source))
                pairs = (self._paired(dataset, *pair, others[pair], target) for pair in _pairs_of(entry, dataset))
                paired = [asset for asset in pairs if asset]
            except ValueError as error:
                skips.append(Skip(str(entry.location), str(error)))
            else:
                assets = (Asset(entry.location, sha256), *paired)
                clip = Clip(tuple(video["clip"][0]), *video["clip"][1:]) if video else None
                samples.append(Sample(assets, captions, source, target.bucket, index, entry.repeats, *shaping, clip))
                videos += [ScannedVideo(samples[-1], video["seconds"], video["fps"])] if video else []
        notes = [*listing.notes, *code_page_notes(texts), *video_notes(dataset, videos)]
        notes += still_notes(samples, self.layout.family) if dataset.frames else ()
        return ScannedDataset(dataset, field, samples, sorted(listing.skips + skips), notes)

    def _paired(self, dataset: DatasetSpec, role: str, entry: Entry, found: Found, target: Geometry) -> Asset | None:
        """Returns None for an alpha channel that masks nothing."""
        sha256, width, height, *extrema = _usable(found, entry.file, noun_of(role))
        size = Size(width, height)
        if role == ALPHA and extrema[0] == 255:
            return None
        if extrema and extrema[1] < BLACK_BELOW and not dataset.unmasked_weight:
            state = "the image is wholly transparent" if role == ALPHA else "the image's mask is all black"
            raise ValueError(f"{state} (at most {extrema[1]} of 255), so no pixel would be trained on")
        if role == REFERENCE:
            geometry = reference_geometry(self.layout, dataset.reference_resolution, size, target)
            return Asset(entry.location, sha256, role, geometry)
        if not are_aligned(target.source, size):
            raise ValueError(
                f"the image is {target.source}, and its {noun_of(role)}, at {size}, has another aspect ratio"
            )
        return Asset(entry.location, sha256, role)

    def _targets(self, storage: Storage, dataset: DatasetSpec, entries: Sequence[Entry]) -> list[Found]:
        read: Callable[[Source], list[Any]] = read_image
        subject, canvas = dataset.path, self.layout.canvas
        if dataset.captions == "embedded" and not dataset.caption:
            is_optional = bool(dataset.default_caption)
            read = partial(read_captioned_image, code_page=dataset.encoding, is_optional=is_optional)
            subject += f" captioned {dataset.encoding} {is_optional}"
        if dataset.frames:
            read = partial(read_image_or_video, read_still=read, dataset=dataset, canvas=canvas)
            subject += f" clips {dataset.frames} {dataset.min_frames} {dataset.fps} {dataset.clip_start} {canvas}"
        return self._images(storage, subject, entries, read)

    def _paired_images(self, storage: Storage, dataset: DatasetSpec, entries: Sequence[Entry]) -> dict[Pair, Found]:
        pairs, found = {pair for entry in entries for pair in _pairs_of(entry, dataset)}, dict[Pair, Found]()
        for role in sorted({role for role, _ in pairs}):
            own = sorted((pair for pair in pairs if pair[0] == role), key=lambda pair: reading_order(pair[1].location))
            read = partial(read_mask, from_alpha=role == ALPHA) if role in MASK_ROLES else read_image
            images = self._images(storage, f"{dataset.path} {role}", [entry for _, entry in own], read)
            found.update(zip(own, images, strict=True))
        return found

    def _images(
        self, storage: Storage, path: str, entries: Sequence[Entry], read: Callable[[Source], list[Any]]
    ) -> list[Found]:
        def find(positions: list[int]) -> Iterator[Found]:
            locations = [entries[position].location for position in positions]
            return self._each("scan", read, zip(locations, readers(storage, locations), strict=True), positions)

        keys = [entry.file.stamp and f"{entry.file.stamp} {entry.row} {entry.column}" for entry in entries]
        return remembered(self.cache, ("images", PREPROCESSING_VERSION, without_upload(path)), keys, find)

    def _caption_files(self, storage: Storage, dataset: DatasetSpec, entries: Sequence[Entry]) -> dict[File, Found]:
        def find(positions: list[int]) -> Iterator[Found]:
            read = partial(read_caption, storage=storage, code_page=dataset.encoding)
            return self._each("read captions", read, (files[position] for position in positions), positions)

        files = [entry.captions for entry in entries if isinstance(entry.captions, File)]
        subject = ("decoded captions", dataset.captions, dataset.encoding, without_upload(dataset.path))
        return dict(zip(files, remembered(self.cache, subject, [file.stamp for file in files], find), strict=True))

    def _each(
        self, phase: str, read: Callable[[Any], list[Any]], items: Iterator[Any], positions: Sequence[int]
    ) -> Iterator[Found]:
        def attempt(item: Any) -> Found:
            try:
                return read(item)
            except ValueError as error:
                return str(error)
            except OSError as error:
                return error

        outcomes = map_ahead(attempt, items, READING_THREADS)
        return (outcome for _, outcome in zip(self.reporter.track(phase, positions), outcomes, strict=True))


def with_sample_notes(scanned: ScannedDataset) -> ScannedDataset:
    dataset, samples = scanned.dataset, scanned.samples
    notes = [*mask_notes(dataset, scanned.field, samples), *default_caption_notes(dataset, samples)]
    return replace(scanned, notes=[*scanned.notes, *notes])


def _too_large(entry: Entry) -> bool:
    entries = (entry, *(other for _, other in entry.paired))
    return any(not each.column and each.file.size > MAX_IMAGE_FILE for each in entries)


def _pairs_of(entry: Entry, dataset: DatasetSpec) -> tuple[Pair, ...]:
    return (*entry.paired, (ALPHA, entry._replace(captions=(), paired=()))) if dataset.alpha_mask else entry.paired


def _usable(found: Found, other: File | None = None, what: str = "caption") -> list[Any]:
    if isinstance(found, list):
        return found
    reason = f"the file cannot be read: {found.strerror}" if isinstance(found, OSError) else found
    raise ValueError(f"the {what} in {printable(other.name)} is unusable: {reason}" if other else reason)


def _require_size(source: Size, side: int, pixels: float) -> None:
    if min(source) < side or source.width * source.height < pixels:
        least = f"a shorter side of {side}" if side else f"{pixels:,.0f} pixels"
        raise ValueError(f"the image is {source}, and `min_size` asks for {least}")
