"""The handshake's first stage. It reads configs and lists folders, but opens no weight or image."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunerd_proto.internal.job_pb2 import PinnedModel, Recipe
from tunerd_proto.v1.capabilities_pb2 import Device, Machine
from tunerd_proto.v1.run_pb2 import Problem
from tunerd_proto.v1.spec_pb2 import DatasetSpec, RunSpec
from tunerd_trainer.data.sources import Entry, is_small, list_entries
from tunerd_trainer.handshake.defaults import device_for, fill_datasets, with_defaults
from tunerd_trainer.handshake.rules import rule_problems
from tunerd_trainer.handshake.values import dataset_problems, doubtful_settings, value_problems
from tunerd_trainer.models.layout import INDEX, Layout
from tunerd_trainer.models.pinning import layout_of
from tunerd_trainer.models.sources import find_model
from tunerd_trainer.problems import ProblemError, mendable, refusal


@dataclass(frozen=True)
class Checked:
    """A spec that breaks no rule."""

    recipe: Recipe  # The spec with its defaults, and a model of which only the configs need be on disk.
    layout: Layout
    device: Device
    entries: list[Entry]
    warnings: list[Problem]
    skipped: list[str]


def check_rules(given: RunSpec, machine: Machine, *, data_may_be_elsewhere: bool = False) -> Checked:
    """Raises with every problem. Once a refusal is sure, nothing slow is asked: no Hub, no large folder."""
    doomed = bool(_setting_problems(with_defaults(given, machine, None), machine, None))
    problems: list[Problem] = []
    source = layout = None
    try:
        if not given.model.path:
            raise refusal("REQUIRED", "There is no base model.", "Give a Hub id or a folder.", field="model.path")
        source = find_model(given.model, offline=doomed)
        layout = source.layout()
    except ProblemError as error:
        problems += [] if doomed and error.transient else error.problems
    spec = with_defaults(given, machine, layout)
    problems += _setting_problems(spec, machine, layout)
    entries = _list_datasets(spec.datasets, layout, problems, only_small=doomed)
    entries += _list_datasets(spec.validation.datasets, layout, problems, "validation.datasets", only_small=doomed)
    absent = [problem for problem in problems if data_may_be_elsewhere and problem.code == "DATASET_NOT_FOUND"]
    device = device_for(spec, machine)
    if len(problems) > len(absent) or not (source and layout and device):
        raise ProblemError(problem for problem in problems if problem not in absent)
    warnings = list(doubtful_settings(spec, layout))
    if not source.commit and given.model.revision not in ("", "main"):
        warnings.append(Problem(code="NO_EFFECT", field="model.revision", reason="It has no effect on a folder."))
    spec.model.revision = source.commit
    model = PinnedModel(
        folder=str(source.fetch(INDEX).parent), family=layout.family.name, files=dict.fromkeys(layout.files, "")
    )
    skipped = [f"{problem.field} was not checked: {problem.reason}" for problem in absent]
    return Checked(Recipe(spec=spec, model=model), layout, device, entries, warnings, skipped)


def check_swap(datasets: Sequence[DatasetSpec], recipe: Recipe) -> None:
    """Fills in the defaults of datasets that are to replace those of a run, or raises with every problem."""
    fill_datasets(datasets, recipe.spec.datasets[0].resolution)
    layout = layout_for(recipe)
    problems: list[Problem] = []
    _list_datasets(datasets, layout, problems)
    if problems:
        raise ProblemError(problems)


def layout_for(recipe: Recipe) -> Layout:
    return layout_of(recipe.model) if recipe.model.files else find_model(recipe.spec.model).layout()


def _setting_problems(spec: RunSpec, machine: Machine, layout: Layout | None) -> list[Problem]:
    problems = list(value_problems(spec, layout))
    if device := device_for(spec, machine):
        return [*problems, *rule_problems(spec, device, machine)]
    kinds = ", ".join(dict.fromkeys(device.kind for device in machine.devices))
    return [
        *problems,
        mendable("DEVICE_ABSENT", "device", f"There is no {spec.device} device, only {kinds}.", ["device=auto"]),
    ]


def _list_datasets(
    datasets: Sequence[DatasetSpec],
    layout: Layout | None,
    problems: list[Problem],
    key: str = "datasets",
    *,
    only_small: bool = False,
) -> list[Entry]:
    """Adds to `problems`, and returns the captioned images."""
    problems += dataset_problems(datasets, layout.canvas if layout else None, key)
    entries: list[Entry] = []
    for index, dataset in enumerate(datasets):
        try:
            if not only_small or is_small(dataset):
                entries += (entry for entry in list_entries(dataset, f"{key}[{index}]") if entry.caption is not None)
        except ProblemError as error:
            problems += error.problems
    return entries
