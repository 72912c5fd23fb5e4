"""Assembles a spec's model from its sources: a pipeline, a single file, a VAE and a LoRA to start from."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from pathlib import Path

from tunerd_proto.internal import PinnedModel
from tunerd_proto.v1 import RunSpec
from tunerd_trainer.core.choices import PIPELINE_METHODS
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.models.family_facts import Shapes
from tunerd_trainer.models.layout import INDEX, LORA_ALIASES, LORA_FILES, SINGLE_FILE, Layout, trained_experts
from tunerd_trainer.models.pipeline_files import FULL_PRECISION_FIRST, Variants, is_weights, read_layout
from tunerd_trainer.models.repositories import PEFT_CONFIG, PEFT_WEIGHTS, PICKLES, Repository, find_repository
from tunerd_trainer.models.single_file import Contents, contents_of, keys_of
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.allowed import ANYWHERE, AllowedPaths

# Maps a file's name in the pipeline layout to its repository and its name there.
Files = dict[str, tuple[Repository, str]]
Find = Callable[[str, str], Repository]

# Two VAEs that differ in one of these have different latents. The values are diffusers' defaults.
LATENT_SPACE = {"latent_channels": 4, "z_dim": None, "scaling_factor": 0.18215, "shift_factor": None}


@dataclass(frozen=True)
class ModelSource:
    files: Files = field(repr=False)
    layout: Layout
    commit: str
    implied: RunSpec  # The settings that a single file's contents decide.
    denoiser_numbers: int
    has_unread_parts: bool  # The single file has parts that `model.pipeline` supplies instead.
    lora_shapes: Mapping[str, Shapes] = field(repr=False)  # The tensors of each LoRA file, by the spec's key.

    def fetch(self, name: str, on_bytes: Callable[[int], None] = lambda done: None) -> Path:
        repository, own_name = self.files[name]
        return repository.fetch(own_name, on_bytes)

    def bytes_to_fetch(self) -> int:
        """Counts each file once, though several parts may be stored in it."""
        places = (self.files[name] for name in self.layout.files)
        return sum({(repository.path, name): repository.bytes_to_fetch(name) for repository, name in places}.values())

    def bytes_of(self, *parts: str) -> int:
        """A single-file checkpoint counts in full if it contains any of `parts`."""
        places = (self.files[name] for name in self.layout.files_of(*parts))
        return sum({(repository.path, name): repository.sizes[name] for repository, name in places}.values())

    def pinned(self, fetched: Iterable[str], digests: Mapping[str, str]) -> PinnedModel:
        folder, paths = self.fetch(INDEX).parent, {name: self.fetch(name) for name in fetched}
        return PinnedModel(
            folder=str(folder),
            family=self.layout.family.name,
            files=digests,
            places={name: str(path) for name, path in paths.items() if path != folder / name},
            denoiser_numbers=self.denoiser_numbers,
            experts=self.layout.chosen_experts,
        )


def find_model(
    spec: RunSpec, allowed: AllowedPaths = ANYWHERE, *, offline: bool = False, chosen: Collection[str] = ()
) -> ModelSource:
    """Fetches configs and headers, but no weights. `chosen` lists a run's pinned files, to get the same variants."""
    found: list[Repository] = []

    def find(path: str, key: str) -> Repository:
        revision = spec.model.revision if key == "model.path" else ""
        found.append(find_repository(path, key, allowed, revision=revision, offline=offline))
        return found[-1]

    try:
        return _assemble(spec, find, chosen)
    except ProblemError as error:  # During an outage, a file that is not cached may still be on the Hub.
        outage = next((each.outage for each in found if each.outage), None)
        raise outage if outage and error.problems[0].code == "MODEL_INCOMPLETE" else error from None


def _assemble(spec: RunSpec, find: Find, chosen: Collection[str]) -> ModelSource:
    model, implied, numbers = spec.model, RunSpec(), 0
    pipeline = main = find(model.path, "model.path")
    if main.file:
        header = main.header()
        contents = contents_of(model.path, header.shapes, header.metadata, header.dtypes)
        if not (base := model.pipeline or contents.base):
            reason = f"{model.path} does not say which published model it was trained from."
            alike = (each for each in FAMILIES.values() if each.single_file == contents.family.single_file)
            examples = " or ".join(name for family in alike for name in family.published)
            fix = f"Set model.pipeline to its Hub id or folder, such as {examples}."
            raise refusal("REQUIRED", reason, fix, field="model.pipeline")
        pipeline, numbers, implied.model.pipeline = find(base, "model.pipeline"), contents.denoiser_numbers, base
        implied.objective.MergeFrom(contents.objective)
    files = _pipeline_files(pipeline)
    label = f"{implied.model.pipeline}, the base of {model.path}," if main.file else model.path
    if main.file:
        files |= {f"{part}/{SINGLE_FILE}": (main, main.file) for part in _parts_in_file(contents, files, model.experts)}
    if model.vae:
        files = _with_vae(files, find(model.vae, "model.vae"))
    lora_shapes = {}
    for key in LORA_FILES:
        if path := attrgetter(key)(spec):
            lora, lora_shapes[key] = _find_lora(path, key, find)
            files |= _lora_files(lora)
    names = [name for name in files if not chosen or name in chosen or not is_weights(name)]
    variants = _variants(spec) if pipeline.commit else FULL_PRECISION_FIRST
    layout = read_layout(label, names, lambda name: files[name][0].fetch(files[name][1]), variants, model.experts)
    for repository, name in (files[name] for name in layout.files):
        repository.refuse_lfs_pointer(name)
    if main.file and layout.family.single_file != contents.family.single_file:
        reason = f"{model.path} is in the {contents.family.name} family, but {base} is in {layout.family.name}."
        raise refusal("SHAPE_MISMATCH", reason, "Give a pipeline from the file's family.", field="model.pipeline")
    if model.vae:
        _require_same_latents(layout, pipeline, files)
    has_unread_parts = bool(main.file) and contents.has_unread_parts
    return ModelSource(files, layout, main.commit, implied, numbers, has_unread_parts, lora_shapes)


def _parts_in_file(contents: Contents, files: Files, experts: str) -> list[str]:
    """A file does not say which of two experts it is, so it is taken for the one that is trained."""
    family, index = contents.family, {}
    with suppress(KeyError, OSError, ValueError, TypeError):  # `read_layout` says what is wrong with it.
        index = dict(json.loads(files[INDEX][0].fetch(INDEX).read_bytes()))
    trained = trained_experts(family, index, experts)
    return [trained[0].part if trained and part == family.denoiser else part for part in contents.parts]


def _pipeline_files(pipeline: Repository) -> Files:
    """The earliest pipelines, such as Google's DDPMs, keep their UNet and scheduler at the top, with no folders."""
    files: Files = {name: (pipeline, name) for name in pipeline.sizes if name not in LORA_ALIASES}
    if "scheduler_config.json" in files and "unet/config.json" not in files:
        files["scheduler/scheduler_config.json"] = files["scheduler_config.json"]
        unet = [name for name in files if "/" not in name and (name == "config.json" or is_weights(name))]
        files |= {f"unet/{name}": files[name] for name in unet}
    return files


def _variants(spec: RunSpec) -> Variants:
    """Prefers half-precision files for frozen weights, and full precision if a whole pipeline will be exported."""
    if spec.precision == "fp32" or spec.method in PIPELINE_METHODS:
        return FULL_PRECISION_FIRST
    return ("fp16", None, "bf16") if spec.precision == "fp16" else ("bf16", "fp16", None)


def _find_lora(path: str, key: str, find: Find) -> tuple[Repository, Shapes]:
    try:
        if (lora := find(path, key)).file:
            return lora, lora.header().shapes
    except ProblemError as error:
        if not path.endswith(PICKLES) or error.problems[0].code not in ("MODEL_NOT_FOUND", "MODEL_DAMAGED"):
            raise
        code = "safetensors.torch.save_file(torch.load(FILE, 'cpu', weights_only=True), 'lora.safetensors')"
        fix = f"Give a .safetensors file. To convert a pickle, run {code}."
        raise refusal("MODEL_NOT_FOUND", error.problems[0].reason, fix, field=key) from error
    fix = f"Set {key} to the LoRA's .safetensors file, on disk or as OWNER/REPO/FILE on the Hub."
    raise refusal("MODEL_NOT_FOUND", f"{lora.path} is not a file.", fix, field=key)


def _lora_files(lora: Repository) -> Files:
    weights_alias, config_alias = LORA_FILES[lora.key]
    if Path(lora.file).name != PEFT_WEIGHTS:
        return {weights_alias: (lora, lora.file)}
    if (config := str(Path(lora.file).with_name(PEFT_CONFIG))) not in lora.sizes:
        reason = f"{lora.path} has no {config}, which gives the adapter's scale."
        raise refusal("MODEL_INCOMPLETE", reason, f"Put {PEFT_CONFIG} beside the weights.", field=lora.key)
    return {weights_alias: (lora, lora.file), config_alias: (lora, config)}


def _with_vae(files: Files, vae: Repository) -> Files:
    if vae.file:
        return files | {f"vae/{SINGLE_FILE}": (vae, vae.file)}
    prefix = "vae/" if INDEX in vae.sizes else ""
    own = {f"vae/{name.removeprefix(prefix)}": (vae, name) for name in vae.sizes if name.startswith(prefix)}
    if "vae/config.json" not in own or not any(name.endswith(".safetensors") for name in own):
        reason = f"{vae.path} has no VAE with a config.json and .safetensors weights."
        raise refusal("MODEL_INCOMPLETE", reason, "Give a diffusers VAE, or a single VAE file.", field="model.vae")
    return {name: place for name, place in files.items() if not name.startswith("vae/")} | own


def _require_same_latents(layout: Layout, pipeline: Repository, files: Files) -> None:
    mismatch = partial(refusal, "SHAPE_MISMATCH", fix="Give a VAE of this model's family, or none.", field="model.vae")
    if "vae" not in layout.family.parts:
        raise mismatch("The model trains on pixels, and has no VAE.")
    if single := files.get(f"vae/{SINGLE_FILE}"):
        if layout.family.single_file and not layout.family.single_file.reads_vae:
            raise mismatch(f"diffusers cannot read a VAE for {layout.family.name} from a single file; give its folder.")
        shapes = single[0].header().shapes
        conv_ins = [key for key in keys_of(layout.family, "vae", shapes) if key.endswith("decoder.conv_in.weight")]
        if [shapes[key][1:2] for key in conv_ins] != [[layout.latents.channels]]:
            raise mismatch(f"{single[1]} is not a VAE with {layout.latents.channels} latent channels.")
    elif "vae/config.json" in pipeline.sizes:
        given, original = layout.configs["vae"], json.loads(pipeline.fetch("vae/config.json").read_bytes())
        for key, default in (LATENT_SPACE | {"_class_name": None}).items():
            if (given.get(key) or default) != (original.get(key) or default):
                raise mismatch(f"model.vae has {key} {given.get(key, default)}, not {original.get(key, default)}.")
