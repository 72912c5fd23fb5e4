"""Translates ai-toolkit's `network` section, which says what is trained."""

from tunerd.importing import layers
from tunerd.importing.ai_toolkit.architectures import Architecture
from tunerd.importing.ai_toolkit.job_file import Job
from tunerd.importing.translation import NOT_NEEDED, TRANSLATED, UNSUPPORTED, Settings
from tunerd.importing.trees import as_list
from tunerd.importing.weights import LYCORIS_METHODS, NO_SUCH_ADAPTER, put_full_matrix

METHODS = LYCORIS_METHODS | {"lycoris": "lora", "dora": "dora"}
OTHER_TRAINED_PARTS = ("adapter", "embedding", "decorator")
ONLY, IGNORE = "network.network_kwargs.only_if_contains", "network.network_kwargs.ignore_if_contains"


def translate_network(settings: Settings, job: Job, architecture: Architecture) -> None:
    for section in filter(job.names_under, OTHER_TRAINED_PARTS):
        settings.lose(section, "tunerd has no method that trains this", "method")
    if not settings.flag("train.train_unet"):
        settings.lose("train.train_unet", "the denoiser is always trained", "method")
    if not job.names_under("network"):
        settings.put("method", "full")
    elif method := METHODS.get(settings.text("network.type").lower()):
        settings.put("method", method, "network.type")
        _shape(settings, method, architecture)
        _targets(settings, method, architecture)
        job.places.put_weights(settings, "network.pretrained_lora_path", "lora.init")
    else:
        settings.lose("network.type", NO_SUCH_ADAPTER, "method")
    if settings.flag(name := "train.train_text_encoder") and job.names_under("network") and architecture.has_clip:
        settings.put("lora.text_encoders", True, name, how="for CLIP only")
        settings.copy({"train.text_encoder_lr": "lora.text_learning_rate"}, numbers=True)
        if settings.text("train.unet_lr") and not settings.text("train.text_encoder_lr"):
            settings.put("lora.text_learning_rate", settings.number("train.lr"), "train.lr")


def _shape(settings: Settings, method: str, architecture: Architecture) -> None:
    rank = "network.rank" if settings.text("network.rank") else "network.linear"
    alpha = "network.linear_alpha" if settings.text("network.linear_alpha") else "network.alpha"
    if method == "lokr" and settings.number("network.lokr_factor") > 0:
        settings.copy({"network.lokr_factor": "lora.factor"}, numbers=True)
    if method == "lokr" and settings.flag("network.lokr_full_rank"):
        put_full_matrix(settings, "network.lokr_full_rank")
    else:
        settings.copy({rank: "lora.rank"}, numbers=True)
        if architecture.shift:
            settings.note(NOT_NEEDED, "for this model ai-toolkit ignores it, and alpha is the rank", alpha)
        else:
            settings.copy({alpha: "lora.alpha"}, numbers=True)
    if settings.number("network.dropout") and method != "lokr":
        settings.put("lora.dropout", settings.number("network.dropout"), "network.dropout")


def _targets(settings: Settings, method: str, architecture: Architecture) -> None:
    targets = list(architecture.layers.all)
    if architecture.layers is layers.UNET and (
        settings.number("network.conv") or (method == "lokr" and settings.flag("network.lokr_full_rank"))
    ):
        targets += layers.UNET_RESNETS
        settings.note(TRANSLATED, "lora.targets, where convolutions have lora.rank and lora.alpha too", "network.conv")
    only, ignore = (list(map(str, as_list(settings.get(name)))) for name in (ONLY, IGNORE))
    if filters := [name for name, words in ((ONLY, only), (IGNORE, ignore)) if words]:
        if chosen := _filtered(architecture, only, ignore):
            settings.put("lora.targets", chosen, *filters)
            return
        why = "it leaves no layer" if architecture.blocks else "it cannot be matched with this model's layer names"
        settings.lose(filters[0], why, "lora.targets")
    if targets:
        settings.put("lora.targets", targets, "network.transformer_only", how="the layers in the model's blocks")
    if not settings.flag("network.transformer_only"):
        settings.note(UNSUPPORTED, "add the layers outside the blocks to lora.targets", "network.transformer_only")


def _filtered(architecture: Architecture, only: list[str], ignore: list[str]) -> list[str]:
    """ai-toolkit looks for the words anywhere in a layer's name, but a target is the end of a name."""

    def is_chosen(name: str) -> bool:
        name = f"transformer.{name}"
        return (not only or any(word in name for word in only)) and not any(word in name for word in ignore)

    names_by_layer: dict[str, list[str]] = {}
    for blocks, (count, in_block) in architecture.blocks.items():
        for layer in in_block:
            names_by_layer.setdefault(layer, []).extend(f"{blocks}.{index}.{layer}" for index in range(count))
    targets: list[str] = []
    for layer, names in names_by_layer.items():
        targets += [layer] if all(map(is_chosen, names)) else filter(is_chosen, names)
    return targets
