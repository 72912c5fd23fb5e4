"""Checks the settings that an update changes in a run, or that a fork changes from its parent."""

import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from operator import attrgetter

from tunerd_proto.internal import Change
from tunerd_proto.v1 import DatasetSpec, GatesSpec, Machine, Problem, RunSpec, ValidationSpec
from tunerd_trainer.core.choices import ADAPTERS, OPTIMIZERS
from tunerd_trainer.core.journal import apply_change
from tunerd_trainer.core.text_settings import trains_text_encoders
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.problems import ProblemError, fixable, refusal
from tunerd_trainer.spec.datasets import dataset_problems
from tunerd_trainer.spec.defaults import with_defaults
from tunerd_trainer.spec.optimizer import REWARM, TEXT_RATE, optimizer_problems
from tunerd_trainer.spec.scores import SCORE_KEYS
from tunerd_trainer.spec.values import is_given, value_problems
from tunerd_trainer.spec.video import validation_length_problems

LENGTH = ("steps", "epochs")
RATES = ("optimizer.learning_rate", "optimizer.min_learning_rate", TEXT_RATE)
GATES = tuple(f"gates.{name}" for name in GatesSpec.DESCRIPTOR.fields_by_name)
PROMPT_KEYS = {f"validation.{name}" for name in ("prompts", "prompt_library", "negative_prompt")}
CHANGEABLE = (
    *RATES,
    *LENGTH,
    REWARM,
    *(
        f"validation.{name}"
        for name in ValidationSpec.DESCRIPTOR.fields_by_name
        if name not in ("datasets", "split", "edits", *SCORE_KEYS)
    ),
    "checkpoint.every",
    "checkpoint.keep",
    "checkpoint.weights_budget",
    *GATES,
    "early_stopping.patience",
    "early_stopping.min_improvement",
)
MIXING_KEY = re.compile(r"datasets\.(\d{1,6})\.(weight|repeats)")
# A fork must keep these, because the checkpoint's weights depend on them.
INHERITED = (
    *(f"model.{name}" for name in ("path", "revision", "pipeline", "vae", "assistant_lora", "experts")),
    "method",
    *(f"lora.{name}" for name in ("rank", "alpha", "targets", "init", "text_encoders", "rslora", "factor")),
)


def check_update(current: RunSpec, values: RunSpec, keys: Sequence[str], machine: Machine, layout: Layout) -> Change:
    """Returns the journal change, with defaults for the keys that were cleared. Raises with every problem."""
    if not keys:
        raise refusal("REQUIRED", "The update changes nothing.", "Give --set KEY=VALUE.", field="update_mask")
    if frozen := [key for key in keys if key not in CHANGEABLE and not MIXING_KEY.fullmatch(key)]:
        raise ProblemError(map(_cannot_change, frozen))
    # Setting steps clears epochs, and the reverse.
    own = {key for key in keys if key in CHANGEABLE} | set(LENGTH if set(keys) & set(LENGTH) else ())
    updated = deepcopy(current)
    apply_change(updated, Change(settings=values, keys=own))
    cleared = [key for key in sorted(own) if not is_given(updated, key)]
    updated = with_defaults(updated, machine, layout)
    if updated.validation.scores and not current.validation.scores:
        reason = "The run does not score its images, so it cannot have a gate on likeness, drift or copying."
        raise refusal("CANNOT_CHANGE", reason, "Add the gate with `tunerd start --from`.", field="gates")
    if is_given(values, TEXT_RATE) and TEXT_RATE in own:
        _require_own_text_rate(current)
    if problems := [
        *value_problems(updated, layout),
        *optimizer_problems(updated),
        *validation_length_problems(updated, layout),
    ]:
        raise ProblemError(problems)
    reweighted(current.datasets, values, keys)
    del updated.datasets[:]
    return Change(settings=updated, keys=sorted(own), cleared_keys=cleared, may_rewarm=True)


def reweighted(datasets: Sequence[DatasetSpec], values: RunSpec, keys: Sequence[str]) -> list[DatasetSpec]:
    """Copies of `datasets`, with the update's weights and repeats. Empty if it has none."""
    copies = RunSpec(datasets=datasets).datasets
    matches = [match for key in keys if (match := MIXING_KEY.fullmatch(key))]
    for match in matches:
        index, name = int(match[1]), match[2]
        if index >= len(copies):
            raise refusal("OUT_OF_RANGE", f"The run's last dataset is datasets[{len(copies) - 1}].", field=match[0])
        given = values.datasets[index] if index < len(values.datasets) else DatasetSpec()
        if name == "repeats":
            copies[index].repeats = given.repeats if given.HasField("repeats") else 1
        elif given.HasField("weight"):
            copies[index].weight = given.weight
        else:
            copies[index].ClearField("weight")
    if problems := list(dataset_problems(copies, None)):
        raise ProblemError(problems)
    return list(copies) if matches else []


def inheritance_problems(parent: RunSpec, child: RunSpec) -> Iterator[Problem]:
    for key in INHERITED:
        theirs, ours = attrgetter(key)(parent), attrgetter(key)(child)
        if theirs != ours and (parent.method == child.method in ADAPTERS or not key.startswith("lora.")):
            reason = f"{key} is {ours}, but the checkpoint was trained with {theirs}."
            yield Problem(code="CANNOT_CHANGE", field=key, reason=reason, fix="Keep it, or start from the base model.")
    if child.export.path and not child.export.force and child.export.path.rstrip("/") == parent.export.path.rstrip("/"):
        reason = "The new run would overwrite its parent run's export."
        yield fixable("EXPORT_TAKEN", "export.path", reason, [f"export.path={child.export.path.rstrip('/')}/fork"])


def _require_own_text_rate(spec: RunSpec) -> None:
    if not trains_text_encoders(spec):
        reason = "The run does not train its text encoders, so they have no learning rate."
    elif not OPTIMIZERS[spec.optimizer.name].has_group_rates:
        reason = f"{spec.optimizer.name} finds one learning rate for all the weights, the text encoders' included."
    else:
        return
    raise refusal("CANNOT_CHANGE", reason, f"Leave out {TEXT_RATE}.", field=TEXT_RATE)


def _cannot_change(key: str) -> Problem:
    command = "For other data, use `tunerd swap`." if key.startswith("datasets") else "Use `tunerd start --from`."
    fix = f"{command} An update can change only: {', '.join(CHANGEABLE)}, datasets[N].weight and datasets[N].repeats."
    return Problem(code="CANNOT_CHANGE", field=key, reason=f"{key} cannot change in an existing run.", fix=fix)
