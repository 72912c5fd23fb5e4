"""The handshake's first stage. Reads configs and lists folders, but opens no weight or image."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from tunerd_proto.dataset_files import reference_count
from tunerd_proto.internal import DatasetListing, Recipe
from tunerd_proto.v1 import DatasetSpec, Device, Machine, ModelDescription, ModelSpec, Problem, RunSpec
from tunerd_trainer.core.choices import PIPELINE_METHODS
from tunerd_trainer.handshake.dataset_listing import quick_listing
from tunerd_trainer.hardware.topology import MAX_PROCESSES, possible_processes, slots
from tunerd_trainer.models.layout import LORA_ALIASES, Layout
from tunerd_trainer.models.pinning import has_configs, layout_of
from tunerd_trainer.models.scorer_files import fetch_scorer_configs
from tunerd_trainer.models.sources import ModelSource, find_model
from tunerd_trainer.problems import ProblemError, fixable, refusal
from tunerd_trainer.spec.compatibility import compatibility_problems
from tunerd_trainer.spec.datasets import control_problems, dataset_problems, new_tag_problems
from tunerd_trainer.spec.defaults import device_for, fill_datasets, with_defaults
from tunerd_trainer.spec.exports import export_options, option_problems
from tunerd_trainer.spec.lora_init import unread_lora_warnings, with_init_defaults
from tunerd_trainer.spec.references import edit_problems, reference_problems
from tunerd_trainer.spec.rules import rule_problems
from tunerd_trainer.spec.values import value_problems
from tunerd_trainer.spec.video import clip_problems, fill_clips, video_problems
from tunerd_trainer.spec.warnings import dataset_warnings, setting_warnings
from tunerd_trainer.storage.allowed import ANYWHERE, AllowedPaths

# Problems that may not occur on the machine that will run the spec.
MACHINE_SPECIFIC_CODES = (
    "DATASET_NOT_FOUND",
    "STORAGE_REFUSED",
    "STORAGE_UNREACHABLE",
    "HUB_UNREACHABLE",
    "PUSH_FAILED",
    "UPLOAD_GONE",
    "EXTRA_MISSING",
)
INSPECTED_KEYS = ("batch_size", "model.max_text_tokens", "validation.split")


@dataclass(frozen=True)
class Checked:
    """A spec that breaks no rule. If its listing is partial, `with_listing` completes the check."""

    recipe: Recipe  # The spec with its defaults, and the model. Only its configs have to be on disk.
    layout: Layout
    machine: Machine
    device: Device
    listing: DatasetListing
    warnings: list[Problem]
    download_bytes: int
    copied_bytes: int  # The size of the base model's files that an exported pipeline copies.
    data_may_be_elsewhere: bool
    hub_cache: str | None  # None for this process's own.

    def with_listing(self, listing: DatasetListing) -> "Checked":
        if problems := _blocking_problems(listing, self.data_may_be_elsewhere):
            raise ProblemError(problems)
        return replace(self, listing=listing)


def check_rules(
    given: RunSpec, machine: Machine, allowed: AllowedPaths = ANYWHERE, *, data_may_be_elsewhere: bool = False
) -> Checked:
    """Raises with every problem found. Does not contact the Hub if the settings alone are invalid."""
    without_model = with_defaults(given, machine, None)
    is_invalid = bool(_setting_problems(without_model, machine, None))
    problems: list[Problem] = []
    source = layout = None
    try:
        source = _find_model(without_model, allowed, offline=is_invalid)
        given, layout = _with_implied(given, source), source.layout
    except ProblemError as error:
        problems += [] if is_invalid and error.retryable else error.problems
    spec = with_defaults(given, machine, layout)
    listing, device = quick_listing(spec, allowed), device_for(spec, machine)
    if not layout:  # Whether captions are needed depends on the model.
        listing = DatasetListing(problems=[each for each in listing.problems if each.code != "CAPTIONS_MISSING"])
    problems += [*_setting_problems(spec, machine, layout), *_data_problems(spec, layout)]
    problems += option_problems(export_options(spec, spec.export), spec, layout.family if layout else None)
    problems += _blocking_problems(listing, data_may_be_elsewhere)
    problems += [] if is_invalid else _scorer_problems(spec, allowed)
    if problems or not (source and layout and device):
        raise ProblemError(problems)
    warnings = list(setting_warnings(spec, layout, machine))
    if not source.commit and given.model.revision not in ("", "main"):
        reason = "model.revision has no effect, since the model is not from the Hub."
        warnings.append(Problem(code="NO_EFFECT", field="model.revision", reason=reason))
    warnings += _unread_weight_warnings(spec, source)
    recipe = _unpinned(spec, source)
    copied = [part for part in layout.family.parts if part not in layout.denoisers or spec.method != "full"]
    sizes = (source.bytes_to_fetch(), source.bytes_of(*copied) if spec.method in PIPELINE_METHODS else 0)
    return Checked(
        recipe, layout, machine, device, listing, warnings, *sizes, data_may_be_elsewhere, allowed.hub.cache_dir
    )


def check_for_inspection(given: RunSpec, machine: Machine, allowed: AllowedPaths) -> Recipe:
    """Checks only the settings that affect the data, and fetches the model's tokenizers."""
    source = _find_model(given, allowed)
    spec = with_defaults(given, machine, layout := source.layout)
    problems = [problem for problem in value_problems(spec, layout) if problem.field in INSPECTED_KEYS]
    problems += (each for each in video_problems(spec, layout, machine) if each.code == "EXTRA_MISSING")
    if problems := [*problems, *_data_problems(spec, layout)]:
        raise ProblemError(problems)
    for name in layout.files_of(*layout.family.tokenizers):
        source.fetch(name)
    return _unpinned(spec, source)


def describe_model(model: ModelSpec, allowed: AllowedPaths) -> ModelDescription:
    family = _find_model(RunSpec(model=model), allowed).layout.family
    return ModelDescription(family=family.name, takes_video=bool(family.video))


def check_swap(
    datasets: Sequence[DatasetSpec], recipe: Recipe, allowed: AllowedPaths
) -> tuple[DatasetListing, list[Problem]]:
    """Fills in the defaults of the datasets of a swap. Returns their listing and warnings, or raises."""
    layout = layout_for(recipe, allowed)
    for dataset in datasets:
        if reference_count(dataset) and not dataset.HasField("reference_resolution"):
            dataset.reference_resolution = layout.edit_side(recipe.spec)
    fill_datasets(datasets, recipe.spec.datasets[0].resolution, layout)
    fill_clips(datasets, recipe.spec.datasets, layout)
    listing = quick_listing(RunSpec(datasets=datasets), allowed)
    problems = [*dataset_problems(datasets, layout.canvas), *control_problems(datasets, recipe.spec.method)]
    problems += [*reference_problems(datasets, layout), *new_tag_problems(datasets, recipe.spec)]
    problems += clip_problems(datasets, layout)
    if problems := [*problems, *listing.problems]:
        raise ProblemError(problems)
    return listing, list(dataset_warnings(datasets, layout))


def layout_for(recipe: Recipe, allowed: AllowedPaths) -> Layout:
    return layout_of(recipe.model) if has_configs(recipe.model) else find_model(recipe.spec, allowed).layout


def _unread_weight_warnings(spec: RunSpec, source: ModelSource) -> Iterator[Problem]:
    yield from unread_lora_warnings(spec, source)
    if source.has_unread_parts:
        reason = "The file has a text encoder or a VAE that diffusers cannot read, so model.pipeline's is used instead."
        yield Problem(code="NO_EFFECT", field="model.path", reason=reason)


def _setting_problems(spec: RunSpec, machine: Machine, layout: Layout | None) -> list[Problem]:
    problems = [*value_problems(spec, layout), *compatibility_problems(spec, layout)]
    problems += video_problems(spec, layout, machine) if layout else ()
    if device := device_for(spec, machine):
        return [*problems, *rule_problems(spec, device, machine), *process_problems(spec, machine)]
    kinds = ", ".join(dict.fromkeys(device.kind for device in machine.devices))
    reason = f"The machine has no {spec.device} device, only {kinds}."
    return [*problems, fixable("DEVICE_ABSENT", "device", reason, ["device=auto"])]


def process_problems(spec: RunSpec, machine: Machine) -> list[Problem]:
    possible = possible_processes(machine, spec.device)
    if spec.processes in possible or not 1 <= spec.processes <= MAX_PROCESSES:
        return []
    room = slots(machine, spec.device)
    where = f"each of {machine.nodes} nodes (a run uses whole nodes)" if machine.nodes > 1 else "this machine"
    reason = f"The spec asks for {spec.processes} processes, but only {room} can run on {spec.device} on {where}."
    fewer = max(count for count in possible if count < spec.processes) if possible else 1
    return [fixable("TOO_FEW_DEVICES", "processes", reason, [f"processes={fewer}"])]


def _data_problems(spec: RunSpec, layout: Layout | None) -> Iterator[Problem]:
    for key, datasets in (("datasets", spec.datasets), ("validation.datasets", spec.validation.datasets)):
        yield from dataset_problems(datasets, layout.canvas if layout else None, key)
        yield from control_problems(datasets, spec.method, key)
        yield from (*reference_problems(datasets, layout, key), *clip_problems(datasets, layout, key)) if layout else ()
    yield from edit_problems(spec, layout) if layout else ()


def _scorer_problems(spec: RunSpec, allowed: AllowedPaths) -> Sequence[Problem]:
    try:
        if spec.validation.scores:
            fetch_scorer_configs(spec.validation.scorer, allowed)
    except ProblemError as error:
        return error.problems
    return ()


def _blocking_problems(listing: DatasetListing, data_may_be_elsewhere: bool) -> list[Problem]:
    return [each for each in listing.problems if not (data_may_be_elsewhere and each.code in MACHINE_SPECIFIC_CODES)]


def _find_model(spec: RunSpec, allowed: AllowedPaths, *, offline: bool = False) -> ModelSource:
    if not spec.model.path:
        raise refusal("REQUIRED", "The spec names no base model.", "Give a Hub id or a folder.", field="model.path")
    return find_model(spec, allowed, offline=offline)


def _with_implied(given: RunSpec, source: ModelSource) -> RunSpec:
    spec = deepcopy(source.implied)
    spec.MergeFrom(given)
    return with_init_defaults(spec, source)


def _unpinned(spec: RunSpec, source: ModelSource) -> Recipe:
    """A recipe without checksums. Fetches the configs, but no weights except the LoRAs'."""
    layout, spec.model.revision = source.layout, source.commit
    fetched = [*map(layout.config_name, layout.family.parts), *layout.files_of(*LORA_ALIASES)]
    return Recipe(spec=spec, model=source.pinned(fetched, dict.fromkeys(layout.files, "")))
