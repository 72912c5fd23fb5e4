"""Translates OneTrainer's base model, and what is trained on it."""

import re

from tunerd.errors import RefusedError
from tunerd.importing import layers
from tunerd.importing.onetrainer.tables import MODELS, QUANTIZATIONS, Model
from tunerd.importing.places import Places
from tunerd.importing.translation import NOT_NEEDED, TRANSLATED, UNSUPPORTED, Settings
from tunerd.importing.weights import NO_SUCH_ADAPTER, put_full_matrix, put_offload

WHOLE_BLOCKS = ("", "attentions", "transformer_block", "transformer_blocks", "layers")
TEXT_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3", "text_encoder_4")


def translate_model(config: Settings, places: Places) -> Model:
    if model := MODELS.get(config.text("model_type")):
        config.note(NOT_NEEDED, "the family is read from the model", "model_type")
    else:
        model = Model("transformer", ())
        config.lose("model_type", "this kind of model cannot be imported", "model.path")
    if config.text("transformer.model_name"):
        places.put_weights(config, "transformer.model_name", "model.path")
        places.put_weights(config, "base_model_name", "model.pipeline")
    else:
        places.put_weights(config, "base_model_name", "model.path")
    places.put_weights(config, "vae.model_name", "model.vae")
    if config.text("training_method") == "FINE_TUNE":
        config.put("method", "full", "training_method")
    elif config.text("training_method") == "LORA":
        _adapter(config, model, places)
    else:
        config.lose("training_method", "tunerd trains neither embeddings nor a VAE; a LoRA is the nearest", "method")
    if not config.flag(f"{model.denoiser}.train"):
        config.lose(f"{model.denoiser}.train", "tunerd cannot train the text encoders alone", "lora.text_encoders")
    config.note(TRANSLATED, "method", f"{model.denoiser}.train")
    _text_encoders(config, model)
    return model


def _adapter(config: Settings, model: Model, places: Places) -> None:
    if config.text("peft_type") == "LOKR":
        config.put("method", "lokr", "training_method", "peft_type")
        if config.flag("lokr_full_matrix"):
            put_full_matrix(config, "lokr_full_matrix")
        else:
            config.copy({"lokr_dim": "lora.rank", "lora_alpha": "lora.alpha"}, numbers=True)
        if config.number("lokr_decompose_factor") > 0:
            config.copy({"lokr_decompose_factor": "lora.factor"}, numbers=True)
        config.fixed(dict.fromkeys(("lokr_decompose_both", "lokr_use_tucker", "lokr_weight_decompose"), False))
    else:
        method = "dora" if config.flag("lora_decompose") else "lora"
        config.put("method", method, "training_method", "lora_decompose")
        config.copy({"lora_rank": "lora.rank", "lora_alpha": "lora.alpha"}, numbers=True)
        config.copy({"dropout_probability": "lora.dropout"}, numbers=True)
        config.fixed({"lora_decompose_output_axis": True} if method == "dora" else {})
        if config.text("peft_type") == "LORA":
            config.note(TRANSLATED, "method", "peft_type")
        else:
            config.lose("peft_type", NO_SUCH_ADAPTER, "method")
    places.put_weights(config, "lora_model_name", "lora.init")
    _targets(config, model)
    if quantization := QUANTIZATIONS.get(config.text(f"{model.denoiser}.weight_dtype")):
        config.put("model.quantization", quantization, f"{model.denoiser}.weight_dtype")
    put_offload(config, filter(config.number, (f"{model.denoiser}.offload_fraction", "layer_offload_fraction")))


def _targets(config: Settings, model: Model) -> None:
    """OneTrainer matches its filters against whole module names. Here they are matched against the names' ends."""
    filters = [each.strip() for each in config.text("layer_filter").split(",")]
    try:
        patterns = [re.compile(each if config.flag("layer_filter_regex") else re.escape(each)) for each in filters]
    except re.error as error:
        raise RefusedError(f"layer_filter is not a list of regular expressions: {error}.") from None
    names = {each: f"attn.{each}" if each.startswith(("to_", "add_")) else each for each in model.layers}
    if model.denoiser == "unet" and not set(filters) <= set(WHOLE_BLOCKS[1:]):
        names |= {each: f"resnets.{each}" for each in layers.UNET_RESNETS}
    matches = [
        [target for target, name in names.items() if text in WHOLE_BLOCKS or pattern.search(name)]
        for text, pattern in zip(filters, patterns, strict=True)
    ]
    if all(matches):
        targets = list(dict.fromkeys(target for each in matches for target in each))
        config.put("lora.targets", targets, "layer_filter", "layer_filter_regex", how="in every block, and only there")
    else:
        config.note(UNSUPPORTED, "the family's default layers are adapted; name others in lora.targets", "layer_filter")


def _text_encoders(config: Settings, model: Model) -> None:
    present, clips = TEXT_ENCODERS[: model.text_encoders], TEXT_ENCODERS[: model.clips]
    trained = [each for each in present if config.flag(f"{each}.train")]
    adapted = [each for each in trained if each in clips and config.text("training_method") == "LORA"]
    for each in present:
        if each in trained and each not in adapted:
            why = "only an adapter trains text encoders, and only CLIP"
            config.note(UNSUPPORTED, why, f"{each}.train", with_defaults=True)
        elif adapted and each in clips and each not in adapted:
            config.note(UNSUPPORTED, "the CLIP encoders are adapted together", f"{each}.train")
        elif adapted:
            config.put("lora.text_encoders", True, f"{each}.train")
        else:
            config.note(TRANSLATED, "the encoder stays frozen", f"{each}.train")
        config.fixed({f"{each}.include": True})
    for each in adapted:
        if config.text(f"{each}.stop_training_after_unit") != "NEVER":
            why = "the text encoders are trained until the end"
            config.note(UNSUPPORTED, why, f"{each}.stop_training_after", with_defaults=True)
    if not adapted and (quantization := QUANTIZATIONS.get(config.text(f"{present[-1]}.weight_dtype"))):
        config.put("model.text_quantization", quantization.replace("w8a8", "quanto"), f"{present[-1]}.weight_dtype")
    if model.last_clip_layer and (skip := config.number("text_encoder_layer_skip")):
        config.put("model.clip_skip", model.last_clip_layer + skip, "text_encoder_layer_skip")
    if config.number("text_encoder.dropout_probability"):
        config.copy({"text_encoder.dropout_probability": "caption_dropout"}, numbers=True)
    if model.length_setting:
        config.copy({model.length_setting: "model.max_text_tokens"}, numbers=True)
    if model.embeds_guidance and config.number("transformer.guidance_scale") not in (0, 1):
        config.copy({"transformer.guidance_scale": "model.embedded_guidance"}, numbers=True)
