"""Freezes datasets into a revision: every image is decoded once, and is then in the manifest or named."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tunerd_proto.v1.run_pb2 import DatasetRevision, Problem
from tunerd_trainer.data.buckets import Canvas, Size, buckets_for, nearest_bucket
from tunerd_trainer.data.images import decode
from tunerd_trainer.data.manifest import Sample, write_manifest
from tunerd_trainer.data.mixing import epoch_counts
from tunerd_trainer.data.sources import Entry, list_entries
from tunerd_trainer.problems import refusal
from tunerd_trainer.reporting import Reporter
from tunerd_trainer.run_folder import RunFolder

log = logging.getLogger(__name__)

DECODING_THREADS = 4
MOST_WARNINGS = 10


def scan(revision: DatasetRevision, canvas: Canvas, folder: RunFolder, reporter: Reporter) -> DatasetRevision:
    """Writes the manifest of `revision.datasets`, and returns the revision with its counts."""
    key = "datasets" if revision.number else "validation.datasets"
    samples: list[Sample] = []
    skipped: list[str] = []
    with ThreadPoolExecutor(DECODING_THREADS) as pool:
        for index, dataset in enumerate(revision.datasets):
            field, buckets = f"{key}[{index}]", buckets_for(dataset.resolution, canvas)
            futures = [pool.submit(_examine, entry, buckets, index) for entry in list_entries(dataset, field)]
            outcomes = [future.result() for future in reporter.track("scan", futures)]
            if all(isinstance(outcome, str) for outcome in outcomes):
                reason = f"None of the {len(outcomes)} images in {dataset.path} is usable. {outcomes[0]}"
                raise refusal("DATASET_UNUSABLE", reason, "Mend or replace the files.", field=f"{field}.path")
            samples += [outcome for outcome in outcomes if isinstance(outcome, Sample)]
            skipped += [outcome for outcome in outcomes if isinstance(outcome, str)]
    _name_skipped(skipped, reporter)
    write_manifest(folder.manifest(revision.number), samples)
    scanned = DatasetRevision(
        images=len(samples),
        sizes=Counter(sample.dataset for sample in samples).values(),
        scan=revision.number,
        buckets=len({sample.bucket for sample in samples}),
        skipped=len(skipped),
    )
    scanned.MergeFrom(revision)
    scanned.samples = sum(epoch_counts(scanned))
    return scanned


def _examine(entry: Entry, buckets: Sequence[Size], dataset: int) -> Sample | str:
    """The sample, or why there is none."""
    try:
        caption, data = entry.read_caption(), entry.image.read_bytes()
        source = Size(*decode(data).size)
    except (OSError, ValueError) as error:
        return f"{entry.image} is skipped: {error}."
    digest = hashlib.sha256(data).hexdigest()
    return Sample(str(entry.image), digest, caption, source, nearest_bucket(source, buckets), dataset)


def _name_skipped(reasons: Sequence[str], reporter: Reporter) -> None:
    for reason in reasons[:MOST_WARNINGS]:
        reporter.warn(Problem(code="IMAGE_SKIPPED", reason=reason))
    if rest := reasons[MOST_WARNINGS:]:
        reporter.warn(Problem(code="IMAGE_SKIPPED", reason=f"{len(rest)} more are skipped.", fix="The log names each."))
        log.warning("\n".join(rest))
