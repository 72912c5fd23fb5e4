"""Evaluates a run by its scores: whether to stop early, and whether the result is good enough."""

import math
from collections.abc import Iterator, Mapping

from tunerd_proto.scores import TITLES, basis, comparable, cost, is_worse, measured, ranking_score
from tunerd_proto.v1 import GateResult, GatesSpec, Outcome, Problem, RunSpec, Scores
from tunerd_trainer.spec.scores import GATE_SCORES

NOT_MEASURED = "its score could not be measured; the run's warnings say why"


def has_plateaued(scores: Mapping[int, Scores], steps: range, spec: RunSpec) -> bool:
    """Looks only at `steps`, since the scores of later steps may remain from before a crash."""
    name, rule, best, misses = ranking_score(spec), spec.early_stopping, math.inf, 0
    for each in comparable((each for each in scores.values() if each.step in steps), name) if rule.patience else ():
        to_beat = best - rule.min_improvement * abs(best) if math.isfinite(best) else best
        best, misses = (cost(each, name), 0) if cost(each, name) < to_beat else (best, misses + 1)
    return 0 < rule.patience <= misses


def gate_results(outcome: Outcome, gates: GatesSpec) -> Iterator[GateResult]:
    """The gates with a fixed limit. A score that is missing or NaN misses its gates."""
    values = measured(outcome.scores)
    for name, limit in ((field.name, limit) for field, limit in gates.ListFields() if field.name in GATE_SCORES):
        value = values.get(GATE_SCORES[name], math.nan)
        if name == "min_improvement":
            value = 1 - value / outcome.base_loss if outcome.base_loss else math.nan
        passed = value >= limit if name.startswith("min_") else value <= limit
        obstacle = "" if GATE_SCORES[name] in values else NOT_MEASURED
        yield GateResult(name=name, limit=limit, value=value, passed=passed, obstacle=obstacle)


def baseline_result(scores: Scores, baseline: Scores, spec: RunSpec) -> GateResult:
    """The gate `no_worse_than`, for which `baseline` is the other run's result."""
    name = ranking_score(spec)
    worst = cost(baseline, name) + spec.gates.tolerance * abs(cost(baseline, name))
    obstacle = baseline_obstacle(scores, baseline, spec) if name in measured(scores) else NOT_MEASURED
    return GateResult(
        name="no_worse_than",
        limit=-worst if name == "likeness" else worst,
        value=measured(scores).get(name, math.nan),
        passed=not obstacle and cost(scores, name) <= worst,
        obstacle=obstacle,
    )


def baseline_obstacle(scores: Scores, baseline: Scores, spec: RunSpec) -> str:
    name = ranking_score(spec)
    if basis(scores, name) == basis(baseline, name):
        return ""
    other = "other held-out images, or another objective" if name == "loss" else "other images, prompts or scorer"
    return f"run {spec.gates.no_worse_than} measured its {TITLES[name]} with {other}"


def worse_than_base(result: Scores, base: Scores, spec: RunSpec) -> Iterator[Problem]:
    for name in ("loss", "likeness") if ranking_score(spec) == "likeness" else ("loss",):
        if is_worse(result, base, name):
            ours, theirs, side = measured(result)[name], measured(base)[name], "above" if name == "loss" else "below"
            reason = f"The result's {TITLES[name]}, {ours:.6g}, is {side} the base model's, {theirs:.6g}."
            yield Problem(code="NO_IMPROVEMENT", reason=reason)


def missed_gates(outcome: Outcome, spec: RunSpec) -> Iterator[Problem]:
    for gate in (gate for gate in outcome.gates if not gate.passed):
        relax = "raise gates.tolerance" if gate.name == "no_worse_than" else f"relax gates.{gate.name}"
        fix = f"Raise steps or {relax}. Then train again, or use `tunerd update` and resume."
        if gate.obstacle:
            fix = f"Remove that cause or gates.{gate.name}. Then train again, or use `tunerd update` and resume."
        elif gate.name in ("max_drift", "max_copying"):  # These grow with training.
            fix = f"Download an earlier step with --step. Or {relax}, and train again or resume."
        yield Problem(code="GATE_MISSED", field=f"gates.{gate.name}", reason=_why_missed(gate, outcome, spec), fix=fix)


def _why_missed(gate: GateResult, outcome: Outcome, spec: RunSpec) -> str:
    if gate.obstacle:
        return f"The gate cannot be evaluated, since {gate.obstacle}."
    if gate.name == "min_improvement":
        change = f"an improvement of {gate.value:.2%} on the base model's {outcome.base_loss:.4f}"
        found = f"The held-out loss at step {outcome.step} is {outcome.loss:.4f}"
        return f"{found}, {change}. The gate requires {gate.limit:.2%}."
    name = GATE_SCORES.get(gate.name, ranking_score(spec))
    bound = f"{'requires at least' if name == 'likeness' else 'allows at most'} {gate.limit:.4g}"
    source = f", from run {spec.gates.no_worse_than}" if gate.name == "no_worse_than" else ""
    return f"The {TITLES[name]} at step {outcome.step} is {gate.value:.4f}. The gate {bound}{source}."
