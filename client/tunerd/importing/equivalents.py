"""The tunerd equivalents of names that several trainers take from torch, bitsandbytes and diffusers."""

import re

# For each optimizer class, in lower case without separators: tunerd's nearest, and the class's own weight decay.
OPTIMIZERS = {
    "adam": ("adamw", 0),
    "adamw": ("adamw", 0.01),
    "adam8": ("adamw8bit-bnb", 0),
    "adamw8": ("adamw8bit-bnb", 0.01),
    "adam8bit": ("adamw8bit-bnb", 0),
    "adamw8bit": ("adamw8bit-bnb", 0.01),
    "pagedadamw": ("adamw", 0.01),
    "pagedadamw32bit": ("adamw", 0.01),
    "pagedadamw8bit": ("adamw8bit-bnb", 0.01),
    "lion": ("lion", 0),
    "lion8bit": ("lion", 0),
    "pagedlion8bit": ("lion", 0),
    "adafactor": ("adafactor", 0),
    "prodigy": ("prodigy", 0),
    "adamwschedulefree": ("adamw-schedule-free", 0),
    "schedulefreeadamw": ("adamw-schedule-free", 0),
}
# The optimizers that can update bf16 weights without losing small steps, by the one that each stands in for.
FOR_BF16_WEIGHTS = {"adamw": "adamw-bf16", "adamw8bit-bnb": "adamw8bit-torchao", "lion": "lion"}
# diffusers' and transformers' names for learning-rate schedules.
SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_restarts": "cosine-with-restarts",
    "polynomial": "polynomial",
}
PRECISIONS = {
    **dict.fromkeys(("bf16", "bfloat16", "bfloat_16"), "bf16"),
    **dict.fromkeys(("fp16", "float16", "float_16", "half"), "fp16"),
    **dict.fromkeys(("fp32", "float32", "float_32", "tfloat_32", "float", "single", "no"), "fp32"),
}


def nearest_optimizer(name: str) -> tuple[str, float, bool]:
    """Returns tunerd's optimizer for a name such as `AdamW8bit`, its weight decay, and whether it is the same method.

    One that finds its own step size is given a learning rate near 1, at which AdamW would diverge, so it gets Prodigy.
    """
    key = re.sub("[^a-z0-9]", "", name.rpartition(".")[2].lower())
    if key in OPTIMIZERS:
        return *OPTIMIZERS[key], True
    if key.startswith(("dadapt", "prodigy")):
        return "prodigy", 0, False
    return ("lion", 0, False) if key.startswith("lion") else ("adamw", 0.01, False)


def fixed_options(optimizer: str) -> dict[str, object]:
    """The options of one of tunerd's optimizers that a spec cannot change, with their values."""
    if optimizer == "prodigy":
        return {"decouple": True, "use_bias_correction": True, "safeguard_warmup": True, "d_coef": 1, "d0": 1e-6}
    if optimizer == "adafactor":
        relative = dict.fromkeys(("relative_step", "scale_parameter", "warmup_init"), False)
        return {**relative, "clip_threshold": 1, "decay_rate": -0.8}
    return {"eps": 1e-8}
