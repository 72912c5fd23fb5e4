"""Evaluates a run by its held-out losses: whether to stop early, and whether the result is good enough."""

import math
from collections.abc import Iterator, Mapping

from tunerd_proto.v1 import EarlyStoppingSpec, GateResult, GatesSpec, Outcome, Problem


def has_plateaued(losses: Mapping[int, float], steps: range, rule: EarlyStoppingSpec) -> bool:
    """Looks only at the losses of `steps`, since those of later steps may remain from before a crash."""
    best, misses = math.inf, 0
    for loss in (losses[step] for step in sorted(losses) if step in steps) if rule.patience else ():
        best, misses = (loss, 0) if loss < best * (1 - rule.min_improvement) else (best, misses + 1)
    return 0 < rule.patience <= misses


def gate_results(outcome: Outcome, gates: GatesSpec) -> Iterator[GateResult]:
    """A NaN loss fails every gate."""
    if gates.HasField("max_validation_loss"):
        limit = gates.max_validation_loss
        yield GateResult(name="max_validation_loss", limit=limit, value=outcome.loss, passed=outcome.loss <= limit)
    if gates.HasField("min_improvement"):
        limit, gain = gates.min_improvement, 1 - outcome.loss / outcome.base_loss if outcome.base_loss else math.nan
        yield GateResult(name="min_improvement", limit=limit, value=gain, passed=gain >= limit)


def missed_gates(outcome: Outcome) -> Iterator[Problem]:
    for gate in (gate for gate in outcome.gates if not gate.passed):
        found = f"The held-out loss at step {outcome.step} is {outcome.loss:.4f}"
        if gate.name == "min_improvement":
            change = f"an improvement of {gate.value:.2%} on the base model's {outcome.base_loss:.4f}"
            reason = f"{found}, {change}. The gate requires {gate.limit:.2%}."
        else:
            reason = f"{found}. The gate allows at most {gate.limit:g}."
        fix = f"Raise steps or relax gates.{gate.name}. Then train again, or use `tunerd update` and resume."
        yield Problem(code="GATE_MISSED", field=f"gates.{gate.name}", reason=reason, fix=fix)
