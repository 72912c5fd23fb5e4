"""Which sample fills each slot of each step: a pure function of the seed and the revision."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunerd_trainer.core.buckets import CENTRE, CROP_PLACES, MAX_SIDE
from tunerd_trainer.core.clips import MAX_FRAMES, RANDOM_STARTS
from tunerd_trainer.core.randomness import Purpose, generator
from tunerd_trainer.core.text import MAX_VARIANTS
from tunerd_trainer.data.manifest import Manifest
from tunerd_trainer.data.samples import View, covering_views

Indices = NDArray[np.int64]

# A slot is packed into one integer, whose digits in these bases are the sample, caption, crop, flip and start.
DIGITS = (2**40, MAX_VARIANTS, CROP_PLACES, 2, RANDOM_STARTS)
MAX_EXACT_PASSES = 16  # More passes use nearly every view, so all views are assumed instead of simulating the order.


class Stretch(NamedTuple):
    """Consecutive slots whose samples were shuffled together."""

    start: int  # The position of its first slot, counted over all of the revision's batches.
    slots: Indices
    manifest: Manifest  # The slots' samples are its rows.


class Plan(ABC):
    """Stretches are laid end to end and cut into batches, so a stretch's last batch is filled from the next.

    Steps are counted from the revision's first.
    """

    def __init__(self, manifest: Manifest, counts: Sequence[int], batch_size: int, seed: int, revision: int) -> None:
        """`counts` is the number of samples that each dataset contributes to an epoch."""
        self._manifest, self._counts, self._batch_size = manifest, counts, batch_size
        self._seed, self._revision = seed, revision
        datasets = manifest.numbers("dataset")
        passes = np.repeat(np.arange(len(datasets)), manifest.numbers("repeats"))
        self._passes = [passes[datasets[passes] == index] for index in range(len(counts))]

    def batch(self, step: int) -> list[View]:
        return [view for piece in self._pieces(range(step, step + 1)) for view in _views(piece.manifest, piece.slots)]

    def views_in(self, steps: range) -> Iterator[View]:
        """The views of these steps, in the order of their manifests. Few of them come twice."""
        for manifest, pieces in groupby(self._pieces(steps), lambda piece: piece.manifest):
            yield from _views(manifest, _distinct(np.concatenate([_distinct(piece.slots) for piece in pieces])))

    def reached(self, steps: range) -> Iterator[View]:
        """Views that cover every caption and latent that these steps need. Only for a revision that is not streamed."""
        used = [(rows, count) for rows, count in zip(self._passes, self._counts, strict=True) if count]
        epochs = len(steps) * self._batch_size / sum(self._counts)
        if epochs * min(count / len(rows) for rows, count in used) <= MAX_EXACT_PASSES:
            return self.views_in(steps)
        indices = _distinct(np.concatenate([rows for rows, _ in used]))
        return (view for sample in self._manifest.take(indices.tolist()) for view in covering_views(sample))

    @abstractmethod
    def _stretch_at(self, position: int) -> Stretch: ...

    def _pieces(self, steps: range) -> Iterator[Stretch]:
        position, stop = steps.start * self._batch_size, steps.stop * self._batch_size
        while position < stop:
            start, slots, manifest = self._stretch_at(position)
            yield (piece := Stretch(position, slots[position - start : stop - start], manifest))
            position += len(piece.slots)

    def _stretch(
        self, number: int, start: int, manifest: Manifest, rows: Indices, random: np.random.Generator
    ) -> Stretch:
        """Shuffles `rows` into batches, and picks each one's caption, crop, flip and start."""
        order = _in_batches(random.permutation(rows), _buckets(manifest), start, self._batch_size, random)
        captions, random_crop, flip = map(manifest.numbers, ("captions", "random_crop", "flip"))
        random = generator(self._seed, Purpose.VIEW, number, self._revision)
        # Sampled for every slot, so that enabling one augmentation does not change the others' random numbers.
        crops = np.where(random_crop[order], random.integers(CROP_PLACES, size=len(order)), CENTRE)
        flips = flip[order] * random.integers(2, size=len(order))
        chosen = random.integers(captions[order])
        starts = random.integers(manifest.numbers("starts").clip(1)[order])
        slots = np.ravel_multi_index((order, chosen, crops, flips, starts), DIGITS)
        return Stretch(start, np.asarray(slots), manifest)


class EpochPlan(Plan):
    """Each stretch is an epoch."""

    def __init__(self, manifest: Manifest, counts: Sequence[int], batch_size: int, seed: int, revision: int) -> None:
        super().__init__(manifest, counts, batch_size, seed, revision)
        self._epoch = lru_cache(maxsize=2)(self._shuffled_epoch)

    def _stretch_at(self, position: int) -> Stretch:
        return self._epoch(position // sum(self._counts))

    def _shuffled_epoch(self, epoch: int) -> Stretch:
        random = generator(self._seed, Purpose.ORDER, epoch, self._revision)
        # Whole passes over each dataset, then a new random subset for the rest of a weighted dataset's share.
        shares = zip(self._passes, self._counts, strict=True)
        rows = np.concatenate([np.resize(random.permutation(images), share) for images, share in shares])
        return self._stretch(epoch, epoch * len(rows), self._manifest, rows, random)


def _in_batches(shuffled: Indices, bucket_of: Indices, start: int, size: int, random: np.random.Generator) -> Indices:
    """Wherever it can be, a batch is from one bucket. `start` is the position of the first sample."""
    buckets, count = bucket_of[shuffled], len(shuffled)
    groups = [shuffled[buckets == bucket] for bucket in random.permutation(bucket_of.max() + 1)]
    leftovers = np.concatenate([group[: len(group) % size] for group in groups])
    pure = random.permutation(np.concatenate([group[len(group) % size :] for group in groups]).reshape(-1, size))
    # The head completes the previous stretch's last batch, and the tail starts a batch. Leftovers go there first.
    head = min(-start % size, count)
    tail = (count - head) % size
    loose = np.concatenate([leftovers, pure.ravel()])
    batches = random.permutation(loose[head + tail :].reshape(-1, size))
    return np.concatenate([loose[:head], batches.ravel(), loose[head : head + tail]])


def _buckets(manifest: Manifest) -> Indices:
    sizes = manifest.numbers("bucket_width") * (MAX_SIDE + 1) + manifest.numbers("bucket_height")
    shapes = sizes * (MAX_FRAMES + 1) + manifest.numbers("frames")
    return np.searchsorted(_distinct(shapes), shapes)


def _distinct(numbers: Indices) -> Indices:
    """In ascending order. `np.unique` hashes, which is many times slower for millions of integers."""
    ordered = np.sort(numbers)
    return np.append(ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]])


def _views(manifest: Manifest, slots: Indices) -> Iterator[View]:
    indices, *choices = (digit.tolist() for digit in np.unravel_index(slots, DIGITS))
    for sample, caption, crop, flipped, start in zip(manifest.take(indices), *choices, strict=True):
        yield View(sample, sample.captions[caption], crop, bool(flipped), start)
