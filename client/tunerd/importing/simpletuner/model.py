"""Finds the model that SimpleTuner's flags name, and translates how it is loaded."""

from dataclasses import dataclass
from pathlib import Path

from tunerd.importing.simpletuner.families import FAMILIES, SPELLINGS, UNKNOWN, Family
from tunerd.importing.simpletuner.files import Config
from tunerd.importing.simpletuner.versions import NEW, Version
from tunerd.importing.translation import NOT_NEEDED, Settings
from tunerd.importing.weights import put_offload, quantize

PATH, VAE = "pretrained_model_name_or_path", "pretrained_vae_model_name_or_path"
SWITCHES = ("sd3", "flux", "pixart_sigma", "legacy", "kolors", "aura_flow")  # What came before `model_family`.
QUANTIZATIONS = {
    name: name for name in ("int8-quanto", "int4-quanto", "fp8-quanto", "int8-torchao", "fp8-torchao", "nf4-bnb")
}
SD3_TEXT_TOKENS = 154


@dataclass(frozen=True)
class Model:
    name: str  # The family's, in SimpleTuner.
    family: Family
    flavour: str  # Empty if the config has a path and no flavour.

    @property
    def edits(self) -> bool:
        return self.flavour in self.family.edit_flavours

    @property
    def takes_negative_prompt(self) -> bool:
        return self.name != "flux" and (self.name, self.flavour) != ("flux2", "dev")


def translate_model(flags: Settings, config: Config, version: Version) -> Model:
    switch = next(filter(flags.flag, SWITCHES), "")
    name = "deepfloyd" if "deepfloyd" in flags.text("model_type") else flags.text("model_family").lower() or switch
    family = FAMILIES.get(name := SPELLINGS.get(name, name or "sdxl"), UNKNOWN)
    path, flavour = flags.text(PATH), flags.text("model_flavour")
    published = (each for each, hub_id in family.flavours.items() if not path or hub_id.lower() == path.lower())
    model = Model(name, family, flavour or next(published, ""))
    if family is UNKNOWN:
        flags.lose("model_family" if flags.text("model_family") else switch, "it cannot be imported", "model.path")
    elif "stage2" in flags.text("model_type"):
        flags.lose("model_type", "only DeepFloyd's first stage can be trained", "model.path")
    _files(flags, config, model)
    flags.note(NOT_NEEDED, "the family is read from the model", switch)
    if version is NEW:
        _assistant(flags, config, model)
    flags.copy({"revision": "model.revision"})
    flags.copy({"tokenizer_max_length": "model.max_text_tokens"}, numbers=True)
    if name == "sd3" and version is NEW and not flags.text("tokenizer_max_length"):
        flags.put("model.max_text_tokens", SD3_TEXT_TOKENS, "model_family", how="SimpleTuner's default")
    flags.copy({"flux_guidance_value": "model.embedded_guidance"} if name == "flux" else {}, numbers=True)
    _memory(flags)
    return model


def _files(flags: Settings, config: Config, model: Model) -> None:
    path, published = flags.text(PATH), model.family.flavours.get(model.flavour)
    if path:
        flags.put("model.path", config.locate(path, may_be_on_hub=True), PATH)
        if published and path.endswith(".safetensors"):  # The weights alone do not tell Kontext from plain Flux.
            flags.put("model.pipeline", published, "model_flavour")
    elif published and flags.text("model_family"):
        flags.put("model.path", published, "model_family", "model_flavour", how=f"for the flavour {model.flavour}")
    elif flags.text("model_flavour") and model.family is not UNKNOWN:
        flags.lose("model_flavour", f"tunerd knows only {', '.join(model.family.flavours)}", "model.path")
    elif model.family is not UNKNOWN:
        flags.lose(PATH, "the config names no model", "model.path")
    for name in (f"pretrained_{part}_model_name_or_path" for part in ("transformer", "unet")):
        if flags.text(name) not in ("", path):
            flags.lose(name, "the denoiser must come in a whole pipeline, or as a single file", "model.path")
    if (vae := flags.text(VAE)) and vae != path:
        if model.name != "sdxl" and vae.endswith("sdxl-vae-fp16-fix"):
            flags.note(NOT_NEEDED, "this VAE is for SDXL only", VAE)
        else:
            flags.put("model.vae", config.locate(vae, may_be_on_hub=True), VAE)
    elif vae:
        flags.note(NOT_NEEDED, "this is the model's own VAE", VAE)


def _assistant(flags: Settings, config: Config, model: Model) -> None:
    if flags.flag("disable_assistant_lora") or "lora" not in flags.text("model_type"):
        return
    default, name = model.family.assistants.get(model.flavour, ""), flags.text("assistant_lora_weight_name")
    if given := flags.text("assistant_lora_path").removesuffix("None") or default.rpartition("/")[0]:
        file = Path(config.locate(given, may_be_on_hub=True))
        if file.suffix != ".safetensors":
            file /= name or Path(default).name or "pytorch_lora_weights.safetensors"
        sources = ("assistant_lora_path", "assistant_lora_weight_name", *(["model_family"] if default else []))
        flags.put("model.assistant_lora", str(file), *sources)


def _memory(flags: Settings) -> None:
    encoders = [(f"text_encoder_{number}_precision", "model.text_quantization") for number in "123"]
    for name, key in (("base_model_precision", "model.quantization"), *encoders):
        if (value := flags.text(name).lower()) not in ("", "no_change"):
            quantize(flags, name, key, value, QUANTIZATIONS)
    put_offload(flags, filter(flags.flag, ("enable_group_offload", "ramtorch")))
    put_offload(flags, filter(flags.number, ["musubi_blocks_to_swap"]))
