"""A sweep: ordinary runs that differ in some settings, of which the weakest can be stopped early."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from tunerd.client.client import Client
from tunerd.client.handles import OperationHandle, RunHandle
from tunerd.errors import NotFoundError, RefusedError
from tunerd.spec.loading import dotted_key, load_spec
from tunerd_proto.scores import TITLES, basis, cost, holds_out, measured, ranking_score
from tunerd_proto.v1 import RUN_STATE_PAUSED, Problem, Run, RunSpec, Scores

LABEL, MAX_TRIALS, MAX_LABEL_VALUE = "sweep", 256, 256
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,58}")  # Leaves room in a run's id for the trial's number.


@dataclass(frozen=True)
class Trial:
    id: str
    spec: RunSpec
    values: Mapping[str, str]  # The varied settings, as text.


def plan_trials(name: str, spec: RunSpec, variations: Sequence[str]) -> list[Trial]:
    """A trial for each combination. A variation is `KEY=A,B`."""
    if not NAME.fullmatch(name):
        fix = "Use up to 59 letters, digits, dots, dashes and underscores, starting with a letter or digit."
        raise RefusedError(problems=[Problem(code="BAD_ID", reason=f"{name[:80]!r} cannot name a sweep.", fix=fix)])
    if len(varied := dict(map(_parse_variation, variations))) < len(variations):
        raise RefusedError("A key is varied twice. Give all its values in one --vary KEY=A,B.")
    if (count := math.prod(map(len, varied.values()))) > MAX_TRIALS:
        raise RefusedError(f"The sweep has {count:,} trials, and the limit is {MAX_TRIALS}. Vary fewer values.")
    trials: list[Trial] = []
    for number, combination in enumerate(product(*varied.values()), 1):
        values = dict(zip(varied, combination, strict=True))
        try:
            own = load_spec(spec, [f"{key}={text}" for key, text in values.items()])
        except RefusedError as error:
            raise RefusedError(error.summary.replace("--set", "--vary"), error.problems) from None
        if twin := next((each for each in trials if each.spec == own), None):
            raise RefusedError(f"Two trials are the same: {_text(twin.values)}, and {_text(values)}.")
        if own.export.path and any(each.spec.export.path == own.export.path for each in trials):
            reason = "Several trials would write their results to the same export.path."
            fix = "--set export.path=null, and publish the trial that you pick with `tunerd download ID URL`."
            raise RefusedError(problems=[Problem(code="EXPORT_TAKEN", field="export.path", reason=reason, fix=fix)])
        trials.append(Trial(f"{name}-{number}", own, values))
    return trials


def check_trials(client: Client, name: str, trials: Sequence[Trial], cuts: Sequence[int]) -> list[Trial]:
    """Returns the trials that are yet to be started. Raises with the problems of all trials, each problem once."""
    new, found = [], dict[bytes, list[Trial]]()
    for trial in trials:
        try:
            if not (spec := _existing_spec(client, name, trial)):
                spec = client.check(trial.spec).spec
                new.append(trial)
            problems = list(_cut_problems(spec, cuts))
        except RefusedError as error:
            problems = list(error.problems or [Problem(reason=str(error))])
        for problem in problems:
            found.setdefault(problem.SerializeToString(), []).append(trial)
    if strangers := {run.id for run in client.list(labels={LABEL: name})} - {trial.id for trial in trials}:
        reason = f"There is already a sweep named {name!r}, with other trials, such as {min(strangers)}."
        raise RefusedError(problems=[Problem(code="RUN_EXISTS", reason=reason, fix=_name_fix(name))])
    if found:
        problems = [_naming(Problem.FromString(each), affected, len(trials)) for each, affected in found.items()]
        raise RefusedError("No trial was started.", problems)
    return new


def create_trials(client: Client, name: str, trials: Sequence[Trial], labels: Mapping[str, str], priority: int) -> None:
    """Creates them all, paused, or none."""
    created: list[RunHandle] = []
    try:
        for trial in trials:
            own = {key: text[:MAX_LABEL_VALUE] for key, text in trial.values.items() if NAME.fullmatch(key)}
            own = {**own, **labels, LABEL: name}
            created.append(client.start(trial.spec, id=trial.id, paused=True, priority=priority, labels=own))
    except RefusedError as error:
        for run in created:
            run.delete(reason=f"Not all the trials of sweep {name} could be created.")
        if not created:
            raise
        summary = f"Trial {len(created) + 1} of {len(trials)} was refused, so the ones before it were removed again."
        raise type(error)(summary, error.problems) from None


def halve_at(runs: Sequence[RunHandle], step: int, tell: Callable[[str], None]) -> list[RunHandle]:
    """Cancels the worse half of the runs, each of which has paused at `step` or ended. Returns the others.

    It can be repeated: the runs that it has cancelled still have their scores, so it decides the same again.
    """
    name, scores = ranking_score(runs[0].status().spec), {run: _scores_at(run, step) for run in runs}
    # A run that failed, or whose images were not finite, is the worst. One that only the scorer failed is spared.
    unscored = [run for run in runs if name not in measured(scores[run])]
    spared = [run for run in unscored if any(each.step == step for each in run.validations())]
    bases = {basis(each, name) for each in scores.values() if name in measured(each)}
    if len(bases) != 1:
        why = "they measured it on different images or prompts" if bases else "none has measured it"
        tell(f"No trial is stopped at step {step} for its {TITLES[name]}, since {why}.")
        return list(runs)
    ranked = sorted((run for run in runs if run not in spared), key=lambda run: cost(scores[run], name))
    weakest, best = ranked[math.ceil(len(ranked) / 2) :], measured(scores[ranked[0]])[name]
    for run in (run for run in weakest if not run.status().HasField("end_time")):
        run.cancel(reason=f"Its sweep was halved at step {step}.")
        own = "unknown, as its validation failed" if run in unscored else f"{measured(scores[run])[name]:.4f}"
        tell(f"Stopped {run.id} at step {step}: its {TITLES[name]} is {own}. The best is {best:.4f}.")
    return [run for run in runs if run not in weakest]


def schedule_cut(run: RunHandle, step: int) -> OperationHandle:
    """The request's id is always the same, so that a repeated sweep finds the pause that it asked for before."""
    key = f"{run.id} {run.status().create_time.ToNanoseconds()} {step}"
    return run.pause_at(step, request_id=f"sweep-{hashlib.sha256(key.encode()).hexdigest()[:16]}")


def resume_trials(runs: Sequence[RunHandle], waiting_at: Sequence[int]) -> None:
    """Resumes the paused runs, except those that wait at one of these steps for a decision."""
    for run in runs:
        if (status := run.status()).state == RUN_STATE_PAUSED and status.step not in waiting_at:
            run.resume()


def _scores_at(run: RunHandle, step: int) -> Scores:
    return next((each for each in run.history(max_points=1).scores if each.step == step), Scores())


def _parse_variation(variation: str) -> tuple[str, list[str]]:
    """Returns the key, and each value as the text of an override."""
    from tunerd.spec.parsing import parse  # Here, so that commands without a spec need not import YAML.

    key, _, text = variation.partition("=")
    if not dotted_key(key) or not text.strip():
        raise RefusedError(f"--vary {variation} must be KEY=A,B, such as --vary optimizer.learning_rate=1e-4,3e-4")
    values = [each.strip() for each in text.split(",")]
    if any(value.startswith(("[", "{", '"', "'")) for value in values):  # These may contain commas.
        values = [json.dumps(each, ensure_ascii=False) for each in parse(f"[{text}]", f"--vary {variation}")]
    if "" in values:
        raise RefusedError(f"--vary {variation} has an empty value. For the default, write null.")
    return dotted_key(key), values


def _existing_spec(client: Client, name: str, trial: Trial) -> RunSpec | None:
    """The trial's spec with its defaults, if the same command has created the trial before."""
    try:
        run: Run = (handle := client.run(trial.id)).status()
    except NotFoundError:
        return None
    if run.labels.get(LABEL) != name or handle.written_spec() != trial.spec:
        reason = f"There is already a run named {trial.id!r}, and it is not this trial."
        raise RefusedError(problems=[Problem(code="RUN_EXISTS", reason=reason, fix=_name_fix(name))])
    if summary := handle.compare_data().summary:
        reason = f"The sweep {name!r} exists, and its data has changed since: {summary}."
        raise RefusedError(problems=[Problem(code="RUN_EXISTS", reason=reason, fix=_name_fix(name))])
    return run.spec


def _name_fix(name: str) -> str:
    return f"Choose another --id, or remove the sweep with: tunerd delete --label {LABEL}={name}"


def _cut_problems(spec: RunSpec, cuts: Sequence[int]) -> Iterator[Problem]:
    validation = spec.validation
    if cuts and not (validation.scores or holds_out(spec)):
        reason, fix = "--halve-at needs a score to rank by.", "--set validation.scores=true, or hold out some images."
        yield Problem(code="NOTHING_HELD_OUT", reason=reason, fix=fix)
    for step in cuts:
        if not validation.every or step % validation.every:
            reason = f"--halve-at {step} needs a validation at that step, but validation.every is {validation.every}."
            yield Problem(code="OUT_OF_RANGE", reason=reason, fix=f"--set validation.every={math.gcd(*cuts)}")
        if 0 < spec.steps <= step:
            reason = f"--halve-at {step} is not before the end, at step {spec.steps}."
            yield Problem(code="OUT_OF_RANGE", reason=reason, fix="Choose an earlier step.")


def _naming(problem: Problem, affected: Sequence[Trial], total: int) -> Problem:
    if len(affected) < total:
        shared = {
            key: text for key, text in affected[0].values.items() if all(each.values[key] == text for each in affected)
        }
        problem.reason += (
            f" (In {', '.join(each.id for each in affected)}{f', with {_text(shared)}' if shared else ''}.)"
        )
    return problem


def _text(values: Mapping[str, str]) -> str:
    return " ".join(f"{key}={text}" for key, text in values.items())
