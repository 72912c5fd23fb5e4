"""The handshake's first stage. It reads configs and lists folders, but opens no weight or image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tunerd_proto.internal.job_pb2 import PinnedModel, Recipe, Survey
from tunerd_proto.v1.capabilities_pb2 import Device, Machine
from tunerd_proto.v1.run_pb2 import Problem
from tunerd_proto.v1.spec_pb2 import DatasetSpec, ModelSpec, RunSpec
from tunerd_trainer.handshake.dataset_values import dataset_problems, export_problems
from tunerd_trainer.handshake.defaults import device_for, fill_datasets, with_defaults
from tunerd_trainer.handshake.rules import rule_problems
from tunerd_trainer.handshake.survey import quick_survey
from tunerd_trainer.handshake.values import doubtful_settings, value_problems
from tunerd_trainer.models.layout import INDEX, Layout
from tunerd_trainer.models.pinning import layout_of
from tunerd_trainer.models.sources import ModelSource, find_model
from tunerd_trainer.problems import ProblemError, mendable, refusal
from tunerd_trainer.storage.allowed import ANYWHERE, AllowedPaths
from tunerd_trainer.topology import MOST_PROCESSES, possible_processes, slots

# These may be true of this machine alone.
OUT_OF_REACH = ("DATASET_NOT_FOUND", "STORAGE_REFUSED", "STORAGE_UNREACHABLE", "UPLOAD_GONE", "EXTRA_MISSING")
INSPECTED_KEYS = ("batch_size", "model.max_text_tokens", "validation.split")


@dataclass(frozen=True)
class Checked:
    """A spec that breaks no rule. If its survey is partial, `with_survey` completes the check."""

    recipe: Recipe  # The spec with its defaults, and a model of which only the configs need be on disk.
    layout: Layout
    machine: Machine
    device: Device
    survey: Survey
    warnings: list[Problem]
    data_may_be_elsewhere: bool

    def with_survey(self, survey: Survey) -> "Checked":
        if problems := _refusing(survey, self.data_may_be_elsewhere):
            raise ProblemError(problems)
        return replace(self, survey=survey)


def check_rules(
    given: RunSpec, machine: Machine, allowed: AllowedPaths = ANYWHERE, *, data_may_be_elsewhere: bool = False
) -> Checked:
    """Raises with every problem. Once a refusal is sure, the Hub is not asked."""
    doomed = bool(_setting_problems(with_defaults(given, machine, None), machine, None))
    problems: list[Problem] = []
    source = layout = None
    try:
        source = _find_model(given.model, allowed, offline=doomed)
        layout = source.layout()
    except ProblemError as error:
        problems += [] if doomed and error.transient else error.problems
    spec = with_defaults(given, machine, layout)
    survey, device = quick_survey(spec, allowed), device_for(spec, machine)
    problems += [*_setting_problems(spec, machine, layout), *_data_problems(spec, layout)]
    problems += [*export_problems(spec.export.path, "export.path"), *_refusing(survey, data_may_be_elsewhere)]
    if problems or not (source and layout and device):
        raise ProblemError(problems)
    warnings = list(doubtful_settings(spec, layout))
    if not source.commit and given.model.revision not in ("", "main"):
        warnings.append(Problem(code="NO_EFFECT", field="model.revision", reason="It has no effect on a folder."))
    return Checked(_unpinned(spec, source, layout), layout, machine, device, survey, warnings, data_may_be_elsewhere)


def check_for_inspection(given: RunSpec, machine: Machine, allowed: AllowedPaths) -> Recipe:
    """Checks only what decides the data, and fetches the model's tokenizers."""
    source = _find_model(given.model, allowed)
    spec = with_defaults(given, machine, layout := source.layout())
    problems = [problem for problem in value_problems(spec, layout) if problem.field in INSPECTED_KEYS]
    if problems := problems + _data_problems(spec, layout):
        raise ProblemError(problems)
    for name in layout.files_of(*layout.family.tokenizers):
        source.fetch(name)
    return _unpinned(spec, source, layout)


def check_swap(datasets: Sequence[DatasetSpec], recipe: Recipe, allowed: AllowedPaths) -> Survey:
    """Fills in the defaults of datasets that are to replace those of a run, or raises with every problem."""
    fill_datasets(datasets, recipe.spec.datasets[0].resolution)
    survey = quick_survey(RunSpec(datasets=datasets), allowed)
    if problems := [*dataset_problems(datasets, layout_for(recipe).canvas), *survey.problems]:
        raise ProblemError(problems)
    return survey


def layout_for(recipe: Recipe) -> Layout:
    return layout_of(recipe.model) if recipe.model.files else find_model(recipe.spec.model).layout()


def _setting_problems(spec: RunSpec, machine: Machine, layout: Layout | None) -> list[Problem]:
    problems = list(value_problems(spec, layout))
    if device := device_for(spec, machine):
        return [*problems, *rule_problems(spec, device, machine), *process_problems(spec, machine)]
    kinds = ", ".join(dict.fromkeys(device.kind for device in machine.devices))
    return [
        *problems,
        mendable("DEVICE_ABSENT", "device", f"There is no {spec.device} device, only {kinds}.", ["device=auto"]),
    ]


def process_problems(spec: RunSpec, machine: Machine) -> list[Problem]:
    possible = possible_processes(machine, spec.device)
    if spec.processes in possible or not 1 <= spec.processes <= MOST_PROCESSES:
        return []
    where = (
        f"each of {machine.nodes} nodes, and a run takes part of one or whole ones"
        if machine.nodes > 1
        else "this machine"
    )
    reason = f"There is room for {slots(machine, spec.device)} on {spec.device} on {where}."
    fewer = max(count for count in possible if count < spec.processes) if possible else 1
    return [mendable("TOO_FEW_DEVICES", "processes", reason, [f"processes={fewer}"])]


def _data_problems(spec: RunSpec, layout: Layout | None) -> list[Problem]:
    canvas = layout.canvas if layout else None
    held_out = dataset_problems(spec.validation.datasets, canvas, "validation.datasets")
    return [*dataset_problems(spec.datasets, canvas), *held_out]


def _refusing(survey: Survey, data_may_be_elsewhere: bool) -> list[Problem]:
    return [each for each in survey.problems if not (data_may_be_elsewhere and each.code in OUT_OF_REACH)]


def _find_model(model: ModelSpec, allowed: AllowedPaths, *, offline: bool = False) -> ModelSource:
    if not model.path:
        raise refusal("REQUIRED", "There is no base model.", "Give a Hub id or a folder.", field="model.path")
    return find_model(model, allowed, offline=offline)


def _unpinned(spec: RunSpec, source: ModelSource, layout: Layout) -> Recipe:
    spec.model.revision, folder = source.commit, str(source.fetch(INDEX).parent)
    return Recipe(
        spec=spec, model=PinnedModel(folder=folder, family=layout.family.name, files=dict.fromkeys(layout.files, ""))
    )
