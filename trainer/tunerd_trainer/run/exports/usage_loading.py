"""The lines of a model card's program that load the base model, from wherever the run did."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from tunerd_proto.v1 import RunSpec
from tunerd_trainer.core.choices import PIPELINE_METHODS
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.single_file import (
    DENOISER_PREFIXES,
    NOT_WEIGHTS,
    SCALE,
    stock_diffusers_reads,
    without_prefix,
)
from tunerd_trainer.models.stored_weights import RENAMED_NORM


def loading_code(model: BaseModel, spec: RunSpec, pipeline: str, method_parts: Mapping[str, str]) -> Iterator[str]:
    if spec.method in PIPELINE_METHODS:
        yield f"pipeline = {pipeline}.from_pretrained(folder, dtype=dtype)"
        return
    layout, denoiser = model.layout, model.layout.family.denoiser
    is_whole = _stock_reads_whole_file(model)
    parts = dict(method_parts) | dict(_separate_parts(model, spec, is_whole))
    if layout.is_in_single_file(denoiser) and not is_whole:
        yield from _denoiser_weights(model, spec)
        loader = layout.family.part_classes.get(denoiser, ":".join(layout.index[denoiser])).replace(":", ".")
        parts[denoiser] = (
            f"{loader}.from_single_file(weights, config={spec.model.pipeline!r}, subfolder={denoiser!r}, dtype=dtype)"
        )
    yield from (f"{name} = {loader}" for name, loader in parts.items())
    given = "".join(f", {name}={name}" for name in parts)
    given += "".join(f", {part}=None" for part in FAMILIES[layout.family.name].parts if part not in layout.configs)
    yield f"pipeline = {pipeline}.{_base_loader(layout, spec, is_whole)}{given}, dtype=dtype)"


def _stock_reads_whole_file(model: BaseModel) -> bool:
    """True for a single file with text encoders in it, which only a pipeline's `from_single_file` can load."""
    layout, denoiser = model.layout, model.layout.family.denoiser
    if not any(map(layout.is_in_single_file, layout.family.text_encoders)):
        return False
    return model.family.spec.path.endswith(".safetensors") and stock_diffusers_reads(model.stored_keys(denoiser))


def _denoiser_weights(model: BaseModel, spec: RunSpec) -> Iterator[str]:
    """Code that reads a single file's denoiser into `weights`, in the form that diffusers' converters expect."""
    denoiser = model.layout.family.denoiser
    keys = model.stored_keys(denoiser)
    yield f"weights = safetensors.torch.load_file({_file(spec.model.path, _revision(spec))})"
    if scale := next(filter(None, map(SCALE.search, keys)), None):
        yield "# diffusers would ignore the scales of the fp8 weights."
        yield f"for key in [key for key in weights if key.endswith({scale[0]!r})]:"
        yield f'    name = key.replace({scale[0]!r}, ".weight")'
        yield "    weights[name] = (weights[name].float() * weights.pop(key)).to(dtype)"
    stored = keys[0].removesuffix(without_prefix(keys[0]))
    has_own_names = set(map(without_prefix, keys)) >= model.skeleton(denoiser).state_dict().keys()
    wanted = DENOISER_PREFIXES[0] if denoiser == "unet" and not has_own_names else ""
    name, conditions = "key", [f"key.startswith({stored!r})"] if stored else []
    if stored != wanted:
        name = (f"{wanted!r} + " if wanted else "") + f"key.removeprefix({stored!r})"
    if not has_own_names and any(map(RENAMED_NORM.search, map(without_prefix, keys))):
        name = f're.sub(r"{RENAMED_NORM.pattern}", r"\\1.scale", {name})'
    if any(map(NOT_WEIGHTS.search, keys)):
        conditions.append(f'not re.search(r"{NOT_WEIGHTS.pattern}", key)')
    if name != "key" or conditions:
        selection = f" if {' and '.join(conditions)}" if conditions else ""
        yield f"weights = {{{name}: each for key, each in weights.items(){selection}}}"


def _revision(spec: RunSpec) -> str:
    return f", revision={spec.model.revision!r}" if spec.model.revision else ""


def _base_loader(layout: Layout, spec: RunSpec, is_whole_file: bool) -> str:
    """The call that loads the base model, without its closing parenthesis so that arguments can be added."""
    model = spec.model
    if is_whole_file:
        return f"from_single_file({_file(model.path, _revision(spec))}, config={model.pipeline!r}"
    base = (
        repr(model.pipeline) if layout.is_in_single_file(layout.family.denoiser) else f"{model.path!r}{_revision(spec)}"
    )
    own_parts = (part for part in layout.family.parts if part != "vae" or not model.vae)
    return f"from_pretrained({base}{_variant(layout, *own_parts)}"


def _separate_parts(model: BaseModel, spec: RunSpec, is_whole_file: bool) -> Iterator[tuple[str, str]]:
    """The parts that do not come with the base model's folder or file, and the call that loads each."""
    layout, base, vae = model.layout, spec.model.pipeline or spec.model.path, spec.model.vae
    for part in ("vae", *layout.family.text_encoders):
        remark = ""
        is_in_file = layout.is_in_single_file(part)
        if part == "vae" and is_in_file and (vae or not is_whole_file):
            file = _file(vae) if vae else _file(spec.model.path, _revision(spec))
            call = f'from_single_file(safetensors.torch.load_file({file}), config={base!r}, subfolder="vae"'
        elif part == "vae" and vae:
            folder = model.path("vae/config.json").parent
            subfolder = ', subfolder="vae"' if folder.name == "vae" and folder != Path(vae).absolute() else ""
            call = f"from_pretrained({vae!r}{subfolder}{_variant(layout, part)}"
        elif is_whole_file and not is_in_file:
            call = f"from_pretrained({base!r}, subfolder={part!r}{_variant(layout, part)}"
        elif is_in_file and not (is_whole_file and stock_diffusers_reads(model.stored_keys(part))):
            call, remark = f"from_pretrained({base!r}, subfolder={part!r}", "  # diffusers can't read the file's copy."
        else:
            continue
        yield part, f"{'.'.join(layout.index[part])}.{call}, dtype=dtype){remark}"


def _file(path: str, revision: str = "") -> str:
    """Code that gives the file's local path. `from_single_file` would apply the revision to the configs' repo too."""
    if Path(path).is_absolute() or Path(path).exists():
        return repr(path)
    owner, name, file = path.split("/", 2)
    return f"huggingface_hub.hf_hub_download({f'{owner}/{name}'!r}, {file!r}{revision})"


def _variant(layout: Layout, *parts: str) -> str:
    variant = next(filter(None, map(layout.variant_of, parts)), None)
    return f", variant={variant!r}" if variant else ""
