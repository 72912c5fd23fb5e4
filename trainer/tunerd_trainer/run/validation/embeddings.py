"""The scorer's embeddings of a run's real images. They are computed once, and stored in the run's folder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from tunerd_proto.v1 import DatasetRevision, Event, Problem
from tunerd_trainer.core.files import key_of, write_file
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.manifest import Manifest
from tunerd_trainer.data.reading import Frames, read_frames
from tunerd_trainer.data.samples import Sample, plain_view
from tunerd_trainer.models.scorer import Scorer
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.revisions import manifest_of
from tunerd_trainer.run.validation.image_files import SCORED_FRAMES
from tunerd_trainer.storage.paths import Storage

BATCH_SIZE = 16


@dataclass(frozen=True)
class Embedded:
    samples: list[Sample]
    embeddings: Tensor  # A row for each sample.

    @property
    def digest(self) -> str:
        """Depends on the images' bytes, and not on their names or their order."""
        return key_of(*sorted(sample.target.sha256 for sample in self.samples))


@dataclass(frozen=True)
class RealImages:
    scorer: Scorer
    folder: RunFolder
    storage: Storage
    max_per_dataset: int
    reporter: Reporter

    def embedded(self, revision: DatasetRevision) -> Embedded:
        manifest = manifest_of(self.folder, revision)
        path = self.folder.embeddings(key_of(self.scorer.digest, revision.manifest_sha256))
        try:
            stored = safetensors.torch.load(path.read_bytes())
        except (FileNotFoundError, safetensors.SafetensorError):
            write_file(path, safetensors.torch.save(stored := self._embed(manifest, revision)))
        return Embedded(list(manifest.take(stored["rows"].tolist())), stored["embeddings"])

    def _embed(self, manifest: Manifest, revision: DatasetRevision) -> dict[str, Tensor]:
        wanted, rows, embeddings = self._chosen_rows(manifest, revision), [], []
        crops = read_targets(self.storage, list(manifest.take(wanted)))
        batch: list[Frames] = []
        for row, crop in zip(self.reporter.track("embed images", wanted), crops, strict=True):
            if crop:
                rows.append(row)
                batch.append(crop)
            if batch and (len(batch) == BATCH_SIZE or row == wanted[-1]):
                embeddings.append(self.scorer.embed_clips(batch))
                batch = []
        if not rows:
            raise refusal("SOURCE_CHANGED", "The images to compare with have all changed or been removed.")
        if lost := len(wanted) - len(rows):
            reason = f"The scores leave out images that changed or were removed since the scan: {lost:,}."
            self.reporter.warn(Problem(code="SOURCE_CHANGED", reason=reason))
        return {"rows": torch.tensor(rows), "embeddings": torch.cat(embeddings)}

    def _chosen_rows(self, manifest: Manifest, revision: DatasetRevision) -> list[int]:
        """The limit is per dataset, so that a large dataset does not crowd out a small one."""
        datasets, chosen = manifest.numbers("dataset"), []
        generated = [index for index, each in enumerate(revision.datasets) if each.generate]  # They have no files.
        real = datasets[~np.isin(datasets, generated)]
        for rows in (np.flatnonzero(datasets == each) for each in np.unique(real)):
            count = min(len(rows), self.max_per_dataset)
            chosen += rows[np.arange(count) * len(rows) // count].tolist()
        if len(chosen) < len(real):
            notice = f"The scores use {len(chosen):,} of {len(real):,} images; see validation.max_scored_images."
            self.reporter.event(Event(notice=notice))
        return sorted(chosen)


def read_targets(storage: Storage, samples: Sequence[Sample]) -> Iterator[Frames | None]:
    """Each sample's central crop, as the model got it: an image, or some frames. None if its file has changed."""
    crops, done = [plain_view(sample).crops()[0] for sample in samples], 0
    while done < len(crops):
        try:
            for frames in read_frames(storage, crops[done:], SCORED_FRAMES):
                done += 1
                yield frames
        except ProblemError as error:
            if error.problems[0].code != "SOURCE_CHANGED":
                raise
            done += 1
            yield None
