"""Which sample fills each slot of each step: a pure function of the seed and the revision."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tunerd_trainer.core.buckets import CENTRE, CROP_PLACES, MAX_SIDE
from tunerd_trainer.core.randomness import Purpose, generator
from tunerd_trainer.core.text import MAX_VARIANTS
from tunerd_trainer.data.manifest import Manifest
from tunerd_trainer.data.samples import View, covering_views

Indices = NDArray[np.int64]

# A slot's content is one number. Its digits, in these bases, are the sample, the caption, the crop and the flip.
DIGITS = (2**40, MAX_VARIANTS, CROP_PLACES, 2)
# More epochs than this show nearly every view, so they are not worked through.
MAX_EXACT_EPOCHS = 16


class Plan:
    """Epochs are laid end to end and cut into batches, so an epoch's last batch is filled from the next."""

    def __init__(self, manifest: Manifest, counts: Sequence[int], batch_size: int, seed: int, revision: int) -> None:
        """`counts` are each dataset's samples in an epoch."""
        self._manifest, self._batch_size, self._seed, self._revision = manifest, batch_size, seed, revision
        datasets = manifest.numbers("dataset")
        passes = np.repeat(np.arange(len(datasets)), manifest.numbers("repeats"))
        self._shares = [(passes[datasets[passes] == index], count) for index, count in enumerate(counts)]
        self._length = sum(counts)
        sizes = manifest.numbers("bucket_width") * (MAX_SIDE + 1) + manifest.numbers("bucket_height")
        self._buckets = np.searchsorted(np.unique(sizes), sizes)
        self._choices = [manifest.numbers(name) for name in ("captions", "random_crop", "flip")]
        self._epoch = lru_cache(maxsize=2)(self._contents)

    def batch(self, step: int) -> list[View]:
        """`step` counts from the revision's first."""
        return list(self._views(np.concatenate(list(self._slots(range(step, step + 1))))))

    def reached(self, steps: range) -> Iterator[View]:
        """Views with every caption and every latent that these steps need, in the manifest's order."""
        if len(steps) * self._batch_size > MAX_EXACT_EPOCHS * self._length:
            indices = np.unique(np.concatenate([images for images, count in self._shares if count]))
            return (view for sample in self._manifest.take(indices.tolist()) for view in covering_views(sample))
        contents = np.empty(0, dtype=np.int64)
        for piece in self._slots(steps):
            contents = np.union1d(contents, piece)
        return self._views(contents)

    def _views(self, contents: Indices) -> Iterator[View]:
        indices, *choices = (digit.tolist() for digit in np.unravel_index(contents, DIGITS))
        for sample, caption, crop, flipped in zip(self._manifest.take(indices), *choices, strict=True):
            yield View(sample, sample.captions[caption], crop, bool(flipped))

    def _slots(self, steps: range) -> Iterator[Indices]:
        start, stop = steps.start * self._batch_size, steps.stop * self._batch_size
        while start < stop:
            epoch, offset = divmod(start, self._length)
            yield (piece := self._epoch(epoch)[offset : offset + stop - start])
            start += len(piece)

    def _contents(self, epoch: int) -> Indices:
        order, random = self._order(epoch), generator(self._seed, Purpose.VIEW, epoch, self._revision)
        captions, random_crop, flip = self._choices
        # Drawn for every slot, so that turning one kind of choice on leaves the others as they were.
        crops = np.where(random_crop[order], random.integers(CROP_PLACES, size=len(order)), CENTRE)
        flips = flip[order] * random.integers(2, size=len(order))
        return np.asarray(np.ravel_multi_index((order, random.integers(captions[order]), crops, flips), DIGITS))

    def _order(self, epoch: int) -> Indices:
        size, count = self._batch_size, self._length
        random = generator(self._seed, Purpose.ORDER, epoch, self._revision)
        # Whole passes, and for the rest of a weighted dataset's share, a fresh choice of its images.
        members = [np.resize(random.permutation(images), share) for images, share in self._shares]
        shuffled = random.permutation(np.concatenate(members))
        buckets = self._buckets[shuffled]
        groups = [shuffled[buckets == bucket] for bucket in random.permutation(self._buckets.max() + 1)]
        leftovers = np.concatenate([group[: len(group) % size] for group in groups])
        pure = random.permutation(np.concatenate([group[len(group) % size :] for group in groups]).reshape(-1, size))
        # The head completes the batch that the last epoch began, and the tail begins one. Leftovers go there first.
        head = min(-epoch * count % size, count)
        tail = (count - head) % size
        loose = np.concatenate([leftovers, pure.ravel()])
        batches = random.permutation(loose[head + tail :].reshape(-1, size))
        return np.concatenate([loose[:head], batches.ravel(), loose[head : head + tail]])
