"""`tunerd inspect`: summarizes how a run would use a spec's datasets."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean

from tunerd_proto.dataset_files import REFERENCE
from tunerd_proto.internal import Recipe
from tunerd_proto.text import dataset_name
from tunerd_proto.v1 import BucketSummary, Duplicates, Inspection, SkippedImage, Truncation
from tunerd_trainer.core.buckets import Shape, crop_loss
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.contact_sheet import draw_contact_sheet
from tunerd_trainer.data.freezing import Streaming
from tunerd_trainer.data.generated import is_generated
from tunerd_trainer.data.mixing import MAX_COUNT, epoch_counts
from tunerd_trainer.data.samples import TARGET, Sample
from tunerd_trainer.data.scanner import ScannedDataset, Scanner
from tunerd_trainer.data.selection import select
from tunerd_trainer.data.truncation import truncated
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.storage.allowed import AllowedPaths
from tunerd_trainer.storage.paths import Storage

MAX_NAMES = 100_000  # Keeps the result within one gRPC message.


def inspect(
    recipe: Recipe, cache: Path, reporter: Reporter, allowed: AllowedPaths, *, contact_sheet: bool = False
) -> Inspection:
    """Needs only the model's configs and tokenizers."""
    model, spec = BaseModel(recipe), recipe.spec
    selection = select(
        Scanner(model.layout, cache, reporter, allowed),
        spec.datasets,
        spec,
        streaming=Streaming.of(spec, is_first=True),
    )
    trained, scanned, revision = selection.trained, selection.scanned, selection.revision
    losses: dict[Shape, list[float]] = {}
    for sample in trained:
        losses.setdefault(sample.shape, []).append(crop_loss(sample.source, sample.bucket))
    skips = (SkippedImage(name=skip.name, reason=skip.reason) for each in scanned for skip in each.skips)
    cut = truncated(model, trained, cache, reporter)
    on_disk = [sample for sample in trained if not is_generated(sample.target)]
    inspection = Inspection(
        images=revision.images,
        held_out=len(selection.held_out),
        held_out_files=(str(sample.target.location) for sample in selection.held_out[:MAX_NAMES]),
        samples=revision.samples,
        steps_per_epoch=math.ceil(revision.samples / spec.batch_size),
        buckets=[
            BucketSummary(**shape._asdict(), images=len(each), crop_loss=fmean(each))
            for shape, each in sorted(losses.items(), key=lambda pair: (-len(pair[1]), pair[0]))
        ],
        mean_crop_loss=sum(map(sum, losses.values())) / max(1, len(trained)),
        max_crop_loss=max(map(max, losses.values()), default=0),
        enlarged=sum(map(_is_enlarged, trained)),
        skipped=islice(skips, MAX_NAMES),
        duplicates=_duplicates(scanned),
        truncations=[Truncation(tokens=tokens, captions=len(cut[tokens])) for tokens in sorted(cut)],
        notes=[f"{each.field}: {note}" for each in scanned for note in each.notes],
        problems=selection.problems,
        contact_sheet=draw_contact_sheet(Storage(cache), on_disk) if contact_sheet and on_disk else b"",
    )
    counts = iter(epoch_counts(revision) if revision.samples else ())
    for each in scanned:
        images = min(each.streamed.samples, MAX_COUNT) if each.streamed else len(each.samples)
        sizes = {"images": images, "skipped": len(each.skips), "samples": next(counts, 0)}
        inspection.datasets.add(field=each.field, path=dataset_name(each.dataset), **sizes)
    return inspection


def _is_enlarged(sample: Sample) -> bool:
    return sample.source.width < sample.bucket.width or sample.source.height < sample.bucket.height


def _duplicates(scanned: Sequence[ScannedDataset]) -> Iterator[Duplicates]:
    room = MAX_NAMES
    for each in scanned:
        by_bytes: dict[tuple[str, ...], list[Sample]] = {}
        for sample in each.samples:
            hashes = tuple(asset.sha256 for asset in sample.assets if asset.role in (TARGET, REFERENCE))
            by_bytes.setdefault(hashes, []).append(sample)
        for same in by_bytes.values():
            if len(same := same[: max(room, 0)]) > 1:
                yield Duplicates(names=[str(sample.target.location) for sample in same])
                room -= len(same)
