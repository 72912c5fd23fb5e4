"""Runs the handshake's checks. They read configs and list folders, but open no weight or image."""

from collections.abc import Sequence

from tunerd_proto.internal.job_pb2 import Recipe
from tunerd_proto.v1.capabilities_pb2 import Machine
from tunerd_proto.v1.run_pb2 import Problem
from tunerd_proto.v1.service_pb2 import CheckSpecResponse
from tunerd_proto.v1.spec_pb2 import DatasetSpec, RunSpec
from tunerd_trainer.data.sources import list_entries
from tunerd_trainer.handshake.defaults import fill_datasets, with_defaults
from tunerd_trainer.handshake.rules import dataset_problems, spec_problems, unused_settings
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.models.pinning import layout_of
from tunerd_trainer.models.sources import find_model
from tunerd_trainer.problems import ProblemError, refusal


def check_spec(given: RunSpec, machine: Machine) -> CheckSpecResponse:
    """Returns the spec with its defaults, or raises with every problem."""
    problems: list[Problem] = []
    layout, commit = None, ""
    try:
        if not given.model.path:
            raise refusal("REQUIRED", "There is no base model.", "Give a Hub id or a folder.", field="model.path")
        source = find_model(given.model)
        layout, commit = source.layout(), source.commit
    except ProblemError as error:
        problems += error.problems
    spec = with_defaults(given, machine, layout)
    spec.model.revision = commit
    problems += spec_problems(spec, machine, layout)
    images = _check_datasets(spec.datasets, layout, problems)
    if problems or not layout:
        raise ProblemError(problems)
    warnings = list(unused_settings(spec, layout))
    if not commit and given.model.revision not in ("", "main"):
        warnings.append(Problem(code="NO_EFFECT", field="model.revision", reason="It has no effect on a folder."))
    return CheckSpecResponse(spec=spec, family=layout.family.name, images=images, warnings=warnings)


def check_swap(datasets: Sequence[DatasetSpec], recipe: Recipe) -> None:
    """Fills in the defaults of datasets that are to replace those of a run, or raises with every problem."""
    spec = recipe.spec
    layout = layout_of(recipe.model) if recipe.model.files else find_model(spec.model).layout()
    fill_datasets(datasets, spec.datasets[0].resolution)
    problems: list[Problem] = []
    _check_datasets(datasets, layout, problems)
    if problems:
        raise ProblemError(problems)


def _check_datasets(datasets: Sequence[DatasetSpec], layout: Layout | None, problems: list[Problem]) -> int:
    """Adds to `problems`, and returns the number of captioned images."""
    problems += dataset_problems(datasets, layout.canvas if layout else None)
    images = 0
    for index, dataset in enumerate(datasets):
        try:
            images += sum(entry.caption is not None for entry in list_entries(dataset, f"datasets[{index}]"))
        except ProblemError as error:
            problems += error.problems
    return images
