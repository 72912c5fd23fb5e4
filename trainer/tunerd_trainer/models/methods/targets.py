"""Which layers get an adapter. A layer goes by its checkpoint name, as `Modules.trained_parameters` explains."""

from collections.abc import Collection

from torch import nn

from tunerd_proto.v1 import RunSpec
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.modules import SECOND_EXPERT, TEXT_ENCODER, Modules
from tunerd_trainer.problems import refusal

TEXT_TARGETS = ("q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2")  # CLIP's attention and MLPs, as in kohya's.

Layer = nn.Linear | nn.Conv2d


def layers_of(modules: Modules) -> dict[str, Layer]:
    """Only layers count. FLUX.2's `attn.to_out` is a layer in the single blocks, but a list in the double ones."""
    named = [*modules.denoiser.named_modules()]
    _, *others = (modules.denoisers | modules.text_encoders).items()
    named += (each for part, network in others for each in network.named_modules(prefix=part))
    return {name: layer for name, layer in named if isinstance(layer, Layer)}


def place_of(modules: Modules, name: str) -> tuple[nn.Module, str]:
    """The network that has the named layer, and the layer's name within it."""
    part, _, rest = name.partition(".")
    return (modules[part], rest) if is_text_layer(name) or part == SECOND_EXPERT else (modules.denoiser, name)


def is_text_layer(name: str) -> bool:
    return name.startswith(TEXT_ENCODER)


def is_targeted(name: str, targets: Collection[str]) -> bool:
    return f".{name}".endswith(tuple(f".{each}" for each in (TEXT_TARGETS if is_text_layer(name) else targets)))


def targeted_layers(modules: Modules, spec: RunSpec, model: BaseModel | None) -> list[str]:
    """The denoiser's come first, so that adapting the text encoders too leaves their initial values as they are."""
    layers, targets = layers_of(modules), tuple(spec.lora.targets)
    in_denoiser = [name for name in layers if not is_text_layer(name)]
    defaults = model.layout.family.lora_targets if model else ()
    # A small model may lack some of its family's default targets.
    required = targets[len(defaults) :] if targets[: len(defaults)] == defaults else targets
    if unmatched := [target for target in required if not any(is_targeted(name, [target]) for name in in_denoiser)]:
        choices = ", ".join(sorted(set(map(target_name, in_denoiser))))
        reason = f"In this model, {' or '.join(unmatched)} matches no linear or convolution layer."
        raise refusal("LORA_TARGET_UNMATCHED", reason, f"Choose from: {choices}.", field="lora.targets")
    return [name for name in layers if is_targeted(name, targets)]


def target_name(name: str) -> str:
    """A layer's name as a target, such as `to_q`, `to_out.0` or `net.0.proj`."""
    parts = name.split(".")
    is_in_sequence = len(parts) > 3 and parts[-2].isdigit() and parts[-3] == "net"
    return ".".join(parts[-3 if is_in_sequence else -2 if parts[-1].isdigit() else -1 :])
