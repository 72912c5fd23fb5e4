"""Decides which of a tenant's ended runs are deleted."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from tunerd_proto.units import seconds
from tunerd_proto.v1 import Run

LABEL_RULE = re.compile(r"(?P<key>[A-Za-z0-9][A-Za-z0-9._/-]*)(=(?P<value>.*))?:(?P<keep>[^:]+)")


@dataclass(frozen=True)
class KeepRule:
    """Keeps the `count` most recently ended of the runs that it matches, each for `seconds`."""

    count: float = math.inf
    seconds: float = math.inf
    key: str = ""
    value: str | None = None  # None matches every value.

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.key in labels and self.value in (None, labels[self.key])


@dataclass(frozen=True)
class Retention:
    default: KeepRule = KeepRule()  # For the runs that no labelled rule matches.
    labelled: tuple[KeepRule, ...] = ()

    @property
    def keeps_all(self) -> bool:
        return all(rule.count == rule.seconds == math.inf for rule in (self.default, *self.labelled))

    def expiries(self, ended: Iterable[Run]) -> Iterator[tuple[Run, float]]:
        """Yields each run with the time from which no rule keeps it. `ended` has the latest to end first."""
        seen = Counter[KeepRule]()
        for run in (run for run in ended if not run.pinned):
            rules = {rule for rule in self.labelled if rule.matches(run.labels)} or {self.default}
            seen.update(rules)
            end = run.end_time.ToNanoseconds() / 1e9
            yield run, max(end + rule.seconds if seen[rule] <= rule.count else 0 for rule in rules)


def label_rule(text: str) -> KeepRule:
    """Reads `KEY[=VALUE]:KEEP`, where KEEP is a number of runs, a time with its unit, or `forever`."""
    if not (match := LABEL_RULE.fullmatch(text.strip())) or not re.fullmatch(
        r"\d+|[\d.]+[smhd]|forever", match["keep"]
    ):
        raise ValueError(f"{text!r} is not a rule such as ci=true:3d, sweep:20 or stage=prod:forever.")
    keep, key, value = match["keep"], match["key"], match["value"]
    if keep.isdecimal():
        return KeepRule(count=int(keep), key=key, value=value)
    return KeepRule(seconds=math.inf if keep == "forever" else seconds(keep), key=key, value=value)
