"""Ranks runs by a score, but only those that measured it on the same images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tunerd.report.differences import differing_settings
from tunerd.report.run_data import RunData
from tunerd.report.tables import Table, score_cells
from tunerd_proto.scores import TITLES, basis, best_of, cost, holds_out, is_worse, measured, ranking_score
from tunerd_proto.text import state_name, steps_text
from tunerd_proto.v1 import Run, Scores

MAX_SETTING_COLUMNS, MAX_CELL, MAX_NAMED_FILES = 3, 48, 4
OTHER_CAUSES = {
    "loss": "the held-out images' contents, captions or size, or in the objective",
    "drift": "their drift prompts or scorer",
}
STEP_TITLES = {"best": "each at its best step", "last": "each at its last scores", "result": "each at its result"}


@dataclass(frozen=True)
class Entry:
    data: RunData
    scores: Scores | None  # At the step that is compared.
    rank: str = "-"  # Such as `2`; or `B2`, the second of those that were measured on set B.


@dataclass(frozen=True)
class Comparison:
    by: str
    step: int | str
    entries: list[Entry]  # The best first.

    @property
    def caption(self) -> str:
        return f"by {TITLES[self.by]}, {STEP_TITLES.get(str(self.step), f'at step {self.step}')}"

    @property
    def winner(self) -> Entry | None:
        """The first that missed no gate. None unless it was ranked against all the runs that have the score."""
        ranked = [entry for entry in self.entries if entry.rank.isdecimal()]
        is_contest = len(ranked) > 1 or len(self.entries) == 1
        return next((entry for entry in ranked if is_contest and not _missed_gates(entry.data.run)), None)

    @cached_property
    def settings(self) -> dict[str, list[str]]:
        return differing_settings([entry.data.run for entry in self.entries])

    def ranking(self) -> Table:
        """A row for each run. The settings are columns here if they are few, and otherwise in `settings_table`."""
        settings = self.settings if len(self.settings) <= MAX_SETTING_COLUMNS else {}
        names = [name for name in TITLES if any(name in measured(each.scores or Scores()) for each in self.entries)]
        names.sort(key=lambda name: name != self.by)  # First, where a narrow screen shows it.
        rows: Table = [("rank", "run", *(TITLES[name] for name in names), "step", *settings, "state")]
        for index, (entry, run) in enumerate((entry, entry.data.run) for entry in self.entries):
            step = f"{entry.scores.step if entry.scores else '-'} of {run.step}"
            own, scores = (_short(values[index]) for values in settings.values()), entry.scores or Scores()
            rows.append((entry.rank, entry.data.name, *score_cells(scores, names), step, *own, _state(run)))
        return rows

    def settings_table(self) -> Table:
        if len(self.settings) <= MAX_SETTING_COLUMNS:
            return []
        header = ("setting", *(entry.data.name for entry in self.entries))
        return [header, *((key, *map(_short, values)) for key, values in self.settings.items())]

    def notes(self) -> Iterator[str]:
        """Why runs are not ranked, and what else a reader could be misled by."""
        unranked: dict[str, list[str]] = {}
        for entry in (entry for entry in self.entries if entry.rank == "-"):
            unranked.setdefault(_why_unranked(entry.data, self.by), []).append(entry.data.name)
        yield from (f"Not ranked: {', '.join(names)}. {why}" for why, names in unranked.items())
        if (winner := self.winner) and winner.scores and self.by in ("loss", "likeness"):
            base = next((each for each in winner.data.history.scores if not each.step), Scores())
            if is_worse(winner.scores, base, self.by):
                value = measured(base)[self.by]
                yield f"{winner.data.name} does not beat the base model, whose {TITLES[self.by]} is {value:.4f}."
        for name in dict.fromkeys((self.by, "loss", "likeness", "drift")):
            first, *others = _sets(self.entries, name) or [[]]
            if others:
                effect = "so they are ranked only within each set" if name == self.by else "so do not compare it"
                yield f"The runs did not measure their {TITLES[name]} alike, {effect}."
                yield from (_difference(first[0].data, other[0].data, name) for other in others)
        specs = [entry.data.run.spec for entry in self.entries if entry.data.run.last_validation.images]
        if len({spec.validation.seed if spec.validation.HasField("seed") else spec.seed for spec in specs}) > 1:
            yield "The runs generated their images from different noise. For the same noise, set validation.seed."


def compare(runs: Sequence[RunData], by: str = "", step: int | str = "best") -> Comparison:
    """`by` is by default what most of the runs' `best` goes by. `step` is a number or one of STEP_TITLES."""
    by = by or _usual_score(runs)
    entries = [Entry(data, _scores_at(data, by, step)) for data in runs]
    sets, ranked = _sets(entries, by), []
    for number, members in enumerate(sets):
        prefix = "" if len(sets) == 1 else chr(ord("A") + number % 26) * (1 + number // 26)
        costs = [cost(entry.scores or Scores(), by) for entry in members]
        for own, entry in sorted(zip(costs, members, strict=True), key=lambda pair: pair[0]):
            ranked.append(replace(entry, rank=f"{prefix}{1 + sum(other < own for other in costs)}"))
    return Comparison(by, step, ranked + [entry for entry in entries if not _has(entry, by)])


def _usual_score(runs: Sequence[RunData]) -> str:
    """Does not depend on the runs' order: a tie goes to the score that more of them have."""

    def support(name: str) -> tuple[int, int]:
        have = [data.run for data in runs if name in measured(data.run.last_scores)]
        return sum(ranking_score(run.spec) == name for run in have), len(have)

    return max(TITLES, key=support)


def _why_unranked(data: RunData, by: str) -> str:
    if not (holds_out(data.run.spec) if by == "loss" else data.run.spec.validation.scores):
        return f"The {TITLES[by]} needs {'held-out images' if by == 'loss' else 'validation.scores'}."
    steps = [each.step for each in data.history.scores if each.step and cost(each, by) < math.inf]
    if not steps:
        return f"No trained step has a {TITLES[by]}."
    return f"The steps with a {TITLES[by]} are {steps_text(steps)}."


def _missed_gates(run: Run) -> list[str]:
    return [gate.name for gate in run.outcome.gates if not gate.passed]


def _state(run: Run) -> str:
    return f"missed {', '.join(missed)}" if (missed := _missed_gates(run)) else state_name(run.state)


def _scores_at(data: RunData, by: str, step: int | str) -> Scores | None:
    run, scores = data.run, {each.step: each for each in data.history.scores}
    if isinstance(step, int):
        return scores.get(step)
    if step == "result" and run.HasField("outcome"):
        return scores.get(run.outcome.step)
    last = run.last_scores if run.last_scores.step else None
    return best_of((scores[each] for each in run.kept_steps if each in scores), by) or last if step == "best" else last


def _has(entry: Entry, name: str) -> bool:
    return cost(entry.scores or Scores(), name) < math.inf


def _sets(entries: Sequence[Entry], name: str) -> list[list[Entry]]:
    """The entries that have the score, grouped by its basis. A score of unknown basis is alone in its set."""
    sets: dict[str | int, list[Entry]] = {}
    for index, entry in enumerate(entries):
        if entry.scores and _has(entry, name):
            sets.setdefault(basis(entry.scores, name) or index, []).append(entry)
    return list(sets.values())


def _difference(first: RunData, other: RunData, name: str) -> str:
    ours, theirs = ({each.rpartition("/")[2] for each in data.history.held_out_files} for data in (first, other))
    if name in ("loss", "likeness") and ours != theirs and (ours or name != "loss") and (theirs or name != "loss"):
        only = ((data, sorted(names)) for data, names in ((first, ours - theirs), (other, theirs - ours)) if names)
        return " ".join(f"Only {data.name} holds out {_some(names)}." for data, names in only)
    if name == "loss" and not (ours and theirs):
        return f"An earlier tunerd did not record what {(other if ours else first).name} held out."
    return f"{first.name} and {other.name} differ in {OTHER_CAUSES.get(name, 'their images, prompts or scorer')}."


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_NAMED_FILES:,} more" if names[MAX_NAMED_FILES:] else ""
    return ", ".join(names[:MAX_NAMED_FILES]) + more


def _short(value: str) -> str:
    return value if len(value) <= MAX_CELL else f"{value[: MAX_CELL // 2 - 2]}...{value[1 - MAX_CELL // 2 :]}"
