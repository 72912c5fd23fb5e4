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

# A slot is packed into one integer, whose digits in these bases are the sample, caption, crop and flip.
DIGITS = (2**40, MAX_VARIANTS, CROP_PLACES, 2)
MAX_EXACT_EPOCHS = 16  # More epochs use nearly every view, so all views are assumed instead of simulating the order.


class Plan:
    """Epochs are laid end to end and cut into batches, so an epoch's last batch is filled from the next."""

    def __init__(self, manifest: Manifest, counts: Sequence[int], batch_size: int, seed: int, revision: int) -> None:
        """`counts` is the number of samples that each dataset contributes to an epoch."""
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
        """`step` is relative to the revision's first step."""
        return list(self._views(np.concatenate(list(self._slots(range(step, step + 1))))))

    def reached(self, steps: range) -> Iterator[View]:
        """Yields views that cover every caption and latent that these steps need, in manifest order."""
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
        # Sampled for every slot, so that enabling one augmentation does not change the others' random numbers.
        crops = np.where(random_crop[order], random.integers(CROP_PLACES, size=len(order)), CENTRE)
        flips = flip[order] * random.integers(2, size=len(order))
        return np.asarray(np.ravel_multi_index((order, random.integers(captions[order]), crops, flips), DIGITS))

    def _order(self, epoch: int) -> Indices:
        size, count = self._batch_size, self._length
        random = generator(self._seed, Purpose.ORDER, epoch, self._revision)
        # Whole passes over each dataset, then a new random subset for the rest of a weighted dataset's share.
        members = [np.resize(random.permutation(images), share) for images, share in self._shares]
        shuffled = random.permutation(np.concatenate(members))
        buckets = self._buckets[shuffled]
        groups = [shuffled[buckets == bucket] for bucket in random.permutation(self._buckets.max() + 1)]
        leftovers = np.concatenate([group[: len(group) % size] for group in groups])
        pure = random.permutation(np.concatenate([group[len(group) % size :] for group in groups]).reshape(-1, size))
        # The head completes the previous epoch's last batch, and the tail starts a batch. Leftovers go there first.
        head = min(-epoch * count % size, count)
        tail = (count - head) % size
        loose = np.concatenate([leftovers, pure.ravel()])
        batches = random.permutation(loose[head + tail :].reshape(-1, size))
        return np.concatenate([loose[:head], batches.ravel(), loose[head : head + tail]])
