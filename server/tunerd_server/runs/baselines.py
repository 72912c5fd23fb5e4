"""The gate `no_worse_than`, which the daemon evaluates because only it knows the other run."""

import math

from tunerd_proto.internal import RunRecord
from tunerd_proto.names import full_id
from tunerd_proto.scores import TITLES, basis, measured, ranking_score
from tunerd_proto.v1 import Event, GateResult, Problem, RunSpec, Scores
from tunerd_server.runs.ledger import Ledger
from tunerd_server.store.database import Store
from tunerd_trainer.core.journal import spec_at
from tunerd_trainer.problems import ProblemError, fixable
from tunerd_trainer.run.validation.gates import baseline_obstacle, baseline_result

KEY = "gates.no_worse_than"


def find_baseline(spec: RunSpec, store: Store) -> dict[str, Scores]:
    """The result of the run that the spec's gate names, by that run's id. Empty if the spec has no such gate."""
    if not (run_id := spec.gates.no_worse_than):
        return {}
    name, record = ranking_score(spec), store.run(run_id)
    if not record:
        raise _refusal("RUN_NOT_FOUND", f"There is no run named {run_id[:80]!r} on this daemon.")
    if not record.run.HasField("outcome"):
        raise _refusal("WRONG_STATE", f"Run {run_id} has not trained to its end, so it has no result to compare with.")
    if not basis(record.run.outcome.scores, name):
        raise _refusal("WRONG_STATE", f"The result of run {run_id} has no {TITLES[name]} that can be compared.")
    return {run_id: record.run.outcome.scores}


def remember_baseline(record: RunRecord, spec: RunSpec, store: Store) -> None:
    if spec.gates.no_worse_than not in record.baselines:
        for run_id, scores in find_baseline(spec, store).items():
            record.baselines[run_id].CopyFrom(scores)


def emit_with_baseline(ledger: Ledger, store: Store, event: Event) -> None:
    """Adds the gate to a worker's outcome. At the first validation, warns if the gate is bound to be missed."""
    record = ledger.record
    if event.HasField("outcome") and (spec := spec_at(record.recipe, event.step)).gates.no_worse_than:
        event.outcome.gates.append(_gate_result(record, event.outcome.scores, spec, store))
    ledger.emit(event)
    if event.HasField("validation") and event.validation.step == event.step == record.recipe.first_step:
        spec, scores = ledger.run.spec, ledger.run.last_scores
        baseline = record.baselines.get(spec.gates.no_worse_than)
        if baseline and ranking_score(spec) in measured(scores) and (why := baseline_obstacle(scores, baseline, spec)):
            fix = f"Use that run's validation settings, or: tunerd update {full_id(ledger.run)} --set {KEY}=null"
            reason = f"The gate will be missed, since {why}."
            ledger.emit(Event(warning=Problem(code="NOT_COMPARABLE", field=KEY, reason=reason, fix=fix)))


def _gate_result(record: RunRecord, scores: Scores, spec: RunSpec, store: Store) -> GateResult:
    try:
        remember_baseline(record, spec, store)  # A run that was rebuilt from its checkpoints has lost it.
    except ProblemError:
        obstacle = f"the daemon no longer has the result of run {spec.gates.no_worse_than}"
        return GateResult(name="no_worse_than", limit=math.nan, value=math.nan, obstacle=obstacle)
    return baseline_result(scores, record.baselines[spec.gates.no_worse_than], spec)


def _refusal(code: str, reason: str) -> ProblemError:
    problem = fixable(code, KEY, reason, [f"{KEY}=null"])
    problem.fix += ", or name another run."
    return ProblemError([problem])
