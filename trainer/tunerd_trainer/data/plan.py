"""Which sample fills each slot of each step: a pure function of the seed and the revision."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tunerd_trainer.data.manifest import Sample
from tunerd_trainer.data.randomness import Purpose, generator

Indices = NDArray[np.int64]


class Plan:
    """Epochs are laid end to end and cut into batches, so an epoch's last batch is filled from the next."""

    def __init__(
        self, samples: Sequence[Sample], counts: Sequence[int], batch_size: int, seed: int, revision: int
    ) -> None:
        """`counts` are each dataset's samples in an epoch."""
        self._samples, self._batch_size, self._seed, self._revision = samples, batch_size, seed, revision
        datasets = np.array([sample.dataset for sample in samples])
        self._shares = [(np.flatnonzero(datasets == index), count) for index, count in enumerate(counts)]
        self._length = sum(counts)
        numbers = {bucket: number for number, bucket in enumerate(sorted({sample.bucket for sample in samples}))}
        self._buckets = np.array([numbers[sample.bucket] for sample in samples])
        self._epoch = lru_cache(maxsize=2)(self._order)

    def batch(self, step: int) -> list[Sample]:
        """`step` counts from the revision's first."""
        return [self._samples[index] for index in self._slots(step * self._batch_size, (step + 1) * self._batch_size)]

    def reached(self, steps: range) -> list[Sample]:
        """The distinct samples in these steps."""
        start = steps.start * self._batch_size
        stop = min(steps.stop * self._batch_size, start + 2 * self._length)  # Two epochs' length holds a whole one.
        return [self._samples[index] for index in np.unique(self._slots(start, stop))]

    def _slots(self, start: int, stop: int) -> Indices:
        pieces = [np.empty(0, dtype=np.int64)]
        while start < stop:
            epoch, offset = divmod(start, self._length)
            pieces.append(self._epoch(epoch)[offset : offset + stop - start])
            start += len(pieces[-1])
        return np.concatenate(pieces)

    def _order(self, epoch: int) -> Indices:
        size, count = self._batch_size, self._length
        random = generator(self._seed, Purpose.ORDER, epoch, self._revision)
        # Whole passes, and for the rest of a weighted dataset's share, a fresh choice of its images.
        members = [np.resize(random.permutation(images), share) for images, share in self._shares]
        shuffled = random.permutation(np.concatenate(members))
        groups = [shuffled[self._buckets[shuffled] == bucket] for bucket in random.permutation(self._buckets.max() + 1)]
        leftovers = np.concatenate([group[: len(group) % size] for group in groups])
        pure = random.permutation(np.concatenate([group[len(group) % size :] for group in groups]).reshape(-1, size))
        # The head completes the batch that the last epoch began, and the tail begins one. Leftovers go there first.
        head = min(-epoch * count % size, count)
        tail = (count - head) % size
        loose = np.concatenate([leftovers, pure.ravel()])
        batches = random.permutation(loose[head + tail :].reshape(-1, size))
        return np.concatenate([loose[:head], batches.ravel(), loose[head : head + tail]])
