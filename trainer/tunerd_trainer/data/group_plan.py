"""The plan for data that is too large to shuffle at once: the shards are shuffled, and then each group of them.

One dataset leads. Each stretch is one of its groups, mixed with the other datasets' next samples in proportion. A
dataset that is not streamed is one group. A position depends only on the groups before it, so no later shard is read.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from tunerd_trainer.core.randomness import Purpose, generator
from tunerd_trainer.data.manifest import Manifest
from tunerd_trainer.data.plan import Indices, Plan, Stretch
from tunerd_trainer.data.shard_scans import ShardScans
from tunerd_trainer.data.shard_sets import Shard, ShardSet, leader_of

Rows = tuple[Manifest, Indices]
Random = Callable[[Purpose, int], np.random.Generator]
DATASET_BITS = 16  # A dataset's generators are told apart by the revision's number and its own index, in one integer.


class Groups(ABC):
    """A dataset as an endless series of groups. Each `per_pass` of them have every sample once."""

    per_pass: int

    @property
    def known(self) -> int:
        """The groups of the first pass whose usable samples are counted so far."""
        return self.per_pass

    @abstractmethod
    def start(self, group: int) -> int:
        """The usable samples in all the groups before this one."""

    @abstractmethod
    def passes_before(self, group: int) -> tuple[int, int]:
        """The numerator and the denominator of how far the group is, by the counts that the revision froze."""

    @abstractmethod
    def rows(self, group: int) -> Rows: ...


class WholeGroups(Groups):
    per_pass = 1

    def __init__(self, manifest: Manifest, rows: Indices) -> None:
        self._rows = manifest, rows

    def start(self, group: int) -> int:
        return group * len(self._rows[1])

    def passes_before(self, group: int) -> tuple[int, int]:
        return group, 1

    def rows(self, group: int) -> Rows:
        return self._rows


class ShardGroups(Groups):
    def __init__(self, streamed: ShardSet, scans: ShardScans, random: Random) -> None:
        self._streamed, self._scans, self._random = streamed, scans, random
        self.per_pass, self._samples = math.ceil(len(streamed.shards) / streamed.group), streamed.samples
        self._frozen = np.array([shard.samples for shard in streamed.shards])
        self._usable, self._first_starts = np.zeros_like(self._frozen), [0]
        self._order, self._manifest = lru_cache(2)(self._shuffled_shards), lru_cache(2)(self._joined_manifest)

    @property
    def known(self) -> int:
        return len(self._first_starts) - 1

    def start(self, group: int) -> int:
        while self.known < min(group, self.per_pass):
            self._usable[self._indices(self.known)] = usable = self._scans.usable(
                self._streamed, self._shards(self.known)
            )
            self._first_starts.append(self._first_starts[-1] + sum(usable))
        if group <= self.per_pass:
            return self._first_starts[group]
        return group // self.per_pass * self._first_starts[-1] + self._sum_before(group, self._usable)

    def passes_before(self, group: int) -> tuple[int, int]:
        return group // self.per_pass * self._samples + self._sum_before(group, self._frozen), self._samples

    def rows(self, group: int) -> Rows:
        return (manifest := self._manifest(group)), np.arange(len(manifest))

    def _shuffled_shards(self, number: int) -> Indices:
        return self._random(Purpose.SHARDS, number).permutation(len(self._frozen))

    def _cut(self, index: int) -> int:
        """Where a group begins in a pass's shards. The groups' sizes differ by one at most."""
        return index * len(self._frozen) // self.per_pass

    def _sum_before(self, group: int, counts: Indices) -> int:
        """Of the shards that come before the group in its pass."""
        number, index = divmod(group, self.per_pass)
        return int(counts[self._order(number)[: self._cut(index)]].sum()) if index else 0

    def _indices(self, group: int) -> Indices:
        number, index = divmod(group, self.per_pass)
        return self._order(number)[self._cut(index) : self._cut(index + 1)]

    def _shards(self, group: int) -> list[Shard]:
        return [self._streamed.shards[index] for index in self._indices(group)]

    def _joined_manifest(self, group: int) -> Manifest:
        first, *others = (self._scans.manifest(self._streamed, shard) for shard in self._shards(group))
        return first.followed_by(others)


class GroupPlan(Plan):
    def __init__(
        self,
        manifest: Manifest,
        counts: Sequence[int],
        batch_size: int,
        seed: int,
        revision: int,
        pass_samples: Sequence[int],
        scans: ShardScans,
    ) -> None:
        super().__init__(manifest, counts, batch_size, seed, revision)
        streamed = manifest.streamed()
        self._groups: dict[int, Groups] = {
            index: WholeGroups(manifest, rows) for index, rows in enumerate(self._passes) if counts[index]
        }
        for each in (each for each in streamed if counts[each.dataset]):
            self._groups[each.dataset] = ShardGroups(each, scans, partial(self._random, each.dataset))
        leader = leader_of(streamed, counts)
        self._leader = leader.dataset if leader else max(self._groups, key=lambda index: pass_samples[index])
        self._leading_pass = pass_samples[self._leader]
        self._current: Stretch | None = None

    def _stretch_at(self, position: int) -> Stretch:
        if not self._current or not 0 <= position - self._current.start < len(self._current.slots):
            self._current = self._mixed(self._leading_group_at(position))
        return self._current

    def _leading_group_at(self, position: int) -> int:
        return _group_at(lambda group: sum(self._starts(group).values()), self._groups[self._leader], position)

    def _starts(self, group: int) -> dict[int, int]:
        """How many samples each dataset has given before the leader's `group`."""
        leader = self._groups[self._leader]
        if len(self._groups) == 1:
            return {self._leader: leader.start(group)}
        done, whole = leader.passes_before(group)
        done, whole = done * self._leading_pass, whole * self._counts[self._leader]
        shares = {index: self._counts[index] * done // whole for index in self._groups}
        return shares | {self._leader: leader.start(group)}

    def _mixed(self, group: int) -> Stretch:
        starts, stops = self._starts(group), self._starts(group + 1)
        manifest, rows = self._groups[self._leader].rows(group)
        parts = {manifest: [rows]}
        for index in sorted(self._groups.keys() - {self._leader}):
            for manifest, rows in self._samples(index, starts[index], stops[index]):
                parts.setdefault(manifest, []).append(rows)
        subsets, members = list[Manifest](), list[Indices]()
        for manifest, pieces in parts.items():
            distinct, positions = np.unique(np.concatenate(pieces), return_inverse=True)
            members.append(positions + sum(map(len, subsets)))
            subsets.append(manifest.subset(distinct))
        random = generator(self._seed, Purpose.ORDER, group, self._revision)
        joined = subsets[0].followed_by(subsets[1:])
        return self._stretch(group, sum(starts.values()), joined, np.concatenate(members), random)

    def _samples(self, dataset: int, start: int, stop: int) -> Iterator[Rows]:
        """A following dataset's samples between two of its own positions."""
        groups = self._groups[dataset]
        group = _group_at(groups.start, groups, start) if start < stop else 0
        while start < stop:
            first, end = groups.start(group), min(stop, groups.start(group + 1))
            manifest, rows = groups.rows(group)
            yield manifest, self._random(dataset, Purpose.GROUP, group).permutation(rows)[start - first : end - first]
            start, group = end, group + 1

    def _random(self, dataset: int, purpose: Purpose, number: int) -> np.random.Generator:
        return generator(self._seed, purpose, number, self._revision << DATASET_BITS | dataset)


def _group_at(start_of: Callable[[int], int], groups: Groups, position: int) -> int:
    """`start_of` gives the position of one of `groups`. No group after the one that is returned is scanned."""
    per_pass = groups.per_pass
    while groups.known < per_pass and start_of(groups.known) <= position:
        start_of(groups.known + 1)
    if position < start_of(groups.known):
        return bisect_right(range(groups.known), position, key=start_of) - 1
    first = per_pass * (bisect_right(range(position + 1), position, key=lambda number: start_of(number * per_pass)) - 1)
    return first + bisect_right(range(first, first + per_pass), position, key=start_of) - 1
