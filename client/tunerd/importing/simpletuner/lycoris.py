"""Translates the lycoris_config.json that SimpleTuner's `lora_type: lycoris` names."""

from collections.abc import Mapping

from tunerd.errors import RefusedError
from tunerd.importing.layers import BlockLayers
from tunerd.importing.simpletuner.files import Config
from tunerd.importing.translation import TRANSLATED, UNSUPPORTED, Settings, Translation
from tunerd.importing.trees import as_list, leaves
from tunerd.importing.weights import FULL_MATRIX_RANK, LYCORIS_METHODS, NO_SUCH_ADAPTER, put_full_matrix
from tunerd.spec.parsing import read_file

DEFAULTS = {"algo": "lora", "linear_dim": 4, "linear_alpha": 1}
CLASSES = "apply_preset.target_module"
NOT_NEEDED_REASONS = {
    "it only chooses how the same adapter is computed": ("bypass_mode",),
    "no effect with these settings": ("linear_(dim|alpha)", "factor", "full_matrix"),
}


def translate_lycoris(translation: Translation, flags: Settings, config: Config, layers: BlockLayers) -> None:
    file = config.find_config(flags.text("lycoris_config") or "config/lycoris_config.json")
    if not file.exists():
        flags.lose("lycoris_config", f"{file} does not exist, so the adapter's shape is not known", "method")
        return
    if not isinstance(parsed := read_file(file), Mapping):
        raise RefusedError(f"{file} is not a LyCORIS config: it must contain a table of settings.")
    given = leaves(parsed)
    labels = {name: f"lycoris.{name}" for name in (*given, *DEFAULTS)}
    settings = Settings(translation, translation.values, given, DEFAULTS, labels)
    flags.note(TRANSLATED, "method and lora", "model_type", "lora_type", "lycoris_config")
    if method := LYCORIS_METHODS.get(settings.text("algo").lower()):
        settings.put("method", method, "algo")
    else:
        settings.lose("algo", NO_SUCH_ADAPTER, "method")
    if method == "lokr" and (settings.flag("full_matrix") or settings.number("linear_dim") >= FULL_MATRIX_RANK):
        put_full_matrix(settings, "full_matrix" if settings.flag("full_matrix") else "linear_dim")
    else:
        settings.copy({"linear_dim": "lora.rank", "linear_alpha": "lora.alpha"}, numbers=True)
    classes = list(map(str, as_list(settings.get(CLASSES))))
    _targets(settings, classes, layers)
    if method == "lokr":
        _factor(settings, classes, given)
    settings.fixed({"multiplier": 1})
    settings.close(NOT_NEEDED_REASONS, {})


def _targets(settings: Settings, classes: list[str], layers: BlockLayers) -> None:
    """LyCORIS adapts every layer inside the modules of the named classes."""
    by_ending = {
        "ParallelSelfAttention": layers.others,
        "Attention": layers.attention,
        "FeedForward": layers.feed_forward,
        "Block": layers.all,
    }
    found = [next((each for ending, each in by_ending.items() if name.endswith(ending)), ()) for name in classes]
    targets = list(dict.fromkeys(target for each in found for target in each) or layers.all)
    settings.put("lora.targets", targets, CLASSES)
    if unknown := [name for name, each in zip(classes, found, strict=True) if not each]:
        settings.lose(CLASSES, f"the layers of {', '.join(unknown)} are not known", "lora.targets")


def _factor(settings: Settings, classes: list[str], given: Mapping[str, object]) -> None:
    """A class may have a factor of its own. The smallest factor gives the adapter that can learn the most."""
    own = (f"apply_preset.module_algo_map.{name}.factor" for name in classes)
    factors = {name: settings.number(name) for name in (each if each in given else "factor" for each in own)}
    factors = {name: each for name, each in (factors or {"factor": settings.number("factor")}).items() if each > 0}
    smallest = min(factors.values(), default=0)
    for name, factor in factors.items():
        if factor == smallest:
            settings.put("lora.factor", factor, name)
        else:
            settings.note(UNSUPPORTED, f"all layers have one factor, {smallest}", name)
