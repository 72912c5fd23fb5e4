"""Estimates from their configs how much memory the text encoders need to encode one caption."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from tunerd_trainer.core.buckets import Size
from tunerd_trainer.core.choices import TextEncoders
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.quantization import count_weights, quantizable_layers

TEMPLATE_TOKENS = 128  # At most this many tokens go before the caption, and are dropped from the result.
MLP_COPIES = 4  # A gated MLP has this many of its widest activations at once.


def count_text_encoders(model: BaseModel, references: Sequence[Size]) -> TextEncoders:
    """Text encoders that are trained count among the step's modules instead."""
    frozen = model.family.frozen_text_parts
    encoders = [model.skeleton(part) for part in model.layout.family.text_encoders if part in frozen]
    tokens = model.family.spec.max_text_tokens + model.family.added_text_tokens(references) + TEMPLATE_TOKENS
    layers = (encoder.get_parameter(f"{name}.weight") for encoder in encoders for name in quantizable_layers(encoder))
    mask = tokens  # A row of the attention mask.
    activations = max((tokens * (_values_per_token(encoder) + mask) for encoder in encoders), default=0)
    return TextEncoders(count_weights(*encoders), activations, max((each.numel() for each in layers), default=0))


def _values_per_token(encoder: Any) -> int:
    """Every layer's output, keys and values, which the pipelines have kept, and then the logits or one MLP."""
    config = encoder.config.get_text_config()
    kept = (
        config.hidden_size
        + 2 * getattr(config, "num_key_value_heads", 0) * config.hidden_size // config.num_attention_heads
    )
    widths = {name: layer.out_features for name, layer in encoder.named_modules() if isinstance(layer, nn.Linear)}
    logits = widths.pop("lm_head", 0)
    return int((config.num_hidden_layers + 2) * kept + max(logits, MLP_COPIES * max(widths.values())))
