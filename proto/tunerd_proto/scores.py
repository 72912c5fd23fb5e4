"""Ranks scores. The trainer, the daemon and the client all use these, so that they agree on what is best."""

import math
from collections.abc import Iterable
from copy import deepcopy

from tunerd_proto.v1 import RunSpec, Scores, Validation

# Each score's field, and its name in a sentence.
TITLES = {"loss": "held-out loss", "likeness": "likeness", "drift": "drift", "copying": "copying"}
IMAGE_SCORES = ("likeness", "drift", "copying")


def ranking_score(spec: RunSpec) -> str:
    """The name of the score that the spec's `best` goes by. `spec` has its defaults filled in."""
    return spec.validation.best_by or "loss"


def holds_out(spec: RunSpec) -> bool:
    return bool(spec.validation.datasets or spec.validation.split)


def measured(scores: Scores | Validation) -> dict[str, float]:
    return {field.name: value for field, value in scores.ListFields() if field.name in TITLES}


def cost(scores: Scores, name: str) -> float:
    """The score, negated if need be so that lower is better. Infinite if it is missing or not a number."""
    value = measured(scores).get(name, math.nan)
    return math.inf if math.isnan(value) else -value if name == "likeness" else value


def basis(scores: Scores, name: str) -> str:
    """What the score was measured on. Empty for a loss that tunerd 0.1.0 stored."""
    return scores.basis.get(name, "")


def comparable(history: Iterable[Scores], name: str) -> list[Scores]:
    """The steps of one run that have the score, on the same basis as the last. New prompts change a basis."""
    found = sorted((each for each in history if name in measured(each)), key=lambda each: each.step)
    return [each for each in found if basis(each, name) in ("", basis(found[-1], name))]


def best_of(history: Iterable[Scores], name: str) -> Scores | None:
    """The earliest trained step with the best score. The base model is not a candidate."""
    trained = (each for each in comparable(history, name) if each.step and cost(each, name) < math.inf)
    return min(trained, key=lambda each: cost(each, name), default=None)


def is_worse(result: Scores, base: Scores, name: str) -> bool:
    """False unless both have the score, on the same basis."""
    return len(comparable([base, result], name)) == 2 and cost(result, name) > cost(base, name)


def scores_text(scores: Scores | Validation) -> str:
    """Such as `held-out loss 0.0312, likeness 0.6120`."""
    return ", ".join(f"{TITLES[name]} {value:.4f}" for name, value in measured(scores).items())


def with_stored_scores(written: RunSpec, stored: RunSpec) -> RunSpec:
    """A run that continues stays scored, even if the gate that turned its scores on has been removed."""
    spec = deepcopy(written)
    if stored.validation.scores and not spec.validation.HasField("scores"):
        spec.validation.scores = True
    return spec
