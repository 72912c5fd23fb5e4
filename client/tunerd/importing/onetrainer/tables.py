"""OneTrainer's defaults, the tunerd equivalents of its names, and the reasons why other settings are not translated."""

from typing import NamedTuple

from tunerd.importing import layers
from tunerd.importing.layers import ATTENTION, MLP


class Model(NamedTuple):
    denoiser: str
    layers: tuple[str, ...]  # Those in its transformer blocks.
    text_encoders: int = 1
    clips: int = 0  # The first encoders are CLIP's.
    last_clip_layer: int = 0  # The clip_skip that a layer skip of 0 means, if the family has one.
    is_flow: bool = True
    embeds_guidance: bool = False
    length_setting: str = ""


BOTH_ATTENTIONS = tuple(f"{block}.{layer}" for block in ("attn1", "attn2") for layer in ATTENTION)
SD = Model("unet", (*BOTH_ATTENTIONS, *MLP, "proj_in", "proj_out"), clips=1, last_clip_layer=1, is_flow=False)
SD3 = Model("transformer", layers.SD3.all, text_encoders=3, clips=2, last_clip_layer=2)
FLUX = Model("transformer", layers.FLUX.all, text_encoders=2, clips=1)
Z_IMAGE_LAYERS = (*(f"attention.{layer}" for layer in ATTENTION), *layers.Z_IMAGE.feed_forward)
MODELS = {
    **{f"STABLE_DIFFUSION_{version}": SD for version in ("15", "20", "20_BASE", "21", "21_BASE")},
    "STABLE_DIFFUSION_XL_10_BASE": SD._replace(text_encoders=2, clips=2, last_clip_layer=2),
    "STABLE_DIFFUSION_3": SD3,
    "STABLE_DIFFUSION_35": SD3,
    "PIXART_SIGMA": Model("transformer", (*BOTH_ATTENTIONS, *MLP), is_flow=False),
    "FLUX_DEV_1": FLUX._replace(embeds_guidance=True, length_setting="text_encoder_2_sequence_length"),
    "FLUX_2": Model(
        "transformer", layers.FLUX2.all, embeds_guidance=True, length_setting="text_encoder_sequence_length"
    ),
    "CHROMA_1": Model("transformer", layers.CHROMA.all),
    "QWEN": Model("transformer", layers.QWEN.all),
    "KREA_2": Model("transformer", layers.KREA2.all),
    "Z_IMAGE": Model("transformer", Z_IMAGE_LAYERS),
}
QUANTIZATIONS = {"FLOAT_8": "fp8-quanto", "INT_8": "int8-quanto", "NFLOAT_4": "nf4-bnb"}
QUANTIZATIONS |= {"INT_W8A8": "int8-w8a8", "FLOAT_W8A8": "fp8-w8a8"}
SCHEDULES = {name: name for name in ("constant", "linear", "cosine")}
SCHEDULES |= {"cosine_with_restarts": "sine", "cosine_with_hard_restarts": "cosine-with-restarts"}
LISTS = ("concepts", "samples", "additional_embeddings", "scheduler_params")  # Each is one setting.
OLD_NAMES = {"lora_layers": "layer_filter", "save_after": "save_every", "save_after_unit": "save_every_unit"}

ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3")
DEFAULTS = {
    "model_type": "STABLE_DIFFUSION_15",
    "base_model_name": "stable-diffusion-v1-5/stable-diffusion-v1-5",
    "training_method": "FINE_TUNE",
    "peft_type": "LORA",
    "lora_rank": 16,
    "lokr_dim": 16,
    "lora_alpha": 1,
    "lora_decompose_output_axis": False,
    **{f"{part}.train": True for part in ("unet", "transformer", *ENCODERS)},
    **{f"{part}.stop_training_after": 30 for part in ENCODERS},
    "text_encoder_sequence_length": 512,
    "text_encoder_2_sequence_length": 77,
    "concept_file_name": "training_concepts/concepts.json",
    "sample_definition_file_name": "training_samples/samples.json",
    "resolution": "512",
    "aspect_ratio_bucketing": True,
    "unmasked_weight": 0.1,
    "unmasked_probability": 0.1,
    "epochs": 100,
    "batch_size": 1,
    "gradient_accumulation_steps": 1,
    "train_dtype": "FLOAT_16",
    "optimizer.optimizer": "ADAMW",
    "learning_rate": 3e-6,
    "learning_rate_scheduler": "CONSTANT",
    "learning_rate_warmup_steps": 200,
    "learning_rate_cycles": 1,
    "clip_grad_norm": 1,
    "mse_strength": 1,
    "huber_delta": 1,
    "loss_weight_strength": 5,
    "timestep_distribution": "UNIFORM",
    "timestep_shift": 1,
    "ema": "OFF",
    "ema_decay": 0.999,
    "ema_update_step_interval": 5,
    "save_every_unit": "NEVER",
    "rolling_backup_count": 3,
    "tensorboard": True,
}
# For the settings that are left once the others are translated: a reason, and patterns of the settings it applies to.
NOT_NEEDED_REASONS = {
    "only OneTrainer's interface uses it": (
        *("(.*\\.)?__version", r"optimizer_defaults(\..*)?", ".*(layer|filter)_preset", "debug_.*", "tensorboard_.*"),
    ),
    "the daemon runs where you start it, with its own credentials": (r"(cloud|secrets)(\..*)?", "offline_mode"),
    "tunerd manages its own cache": (".*cach(e|ing).*",),
    "threads, kernels, devices and memory are chosen for you": (
        *("dataloader_threads", "(train|temp)_device", "device_indexes", "compile", "attention_mechanism"),
        *(".*gradient_(checkpointing|reduce.*)", ".*offloading", r"text_encoder.*\.offload_fraction"),
        *("fallback_train_dtype", ".*weight_dtype", r"quantization\..*", "lokr_vec_trick"),
        r"optimizer\.(foreach|fused.*|stochastic_rounding|is_paged|min_8bit_size|block_wise|optim_bits)",
    ),
    "give `tunerd train` an --output": ("workspace_dir", "output_model_destination", "save_filename_prefix"),
    "an export has the keys that diffusers and ComfyUI load; see export.format": ("output_model_format",),
    "a run resumes by itself": ("continue_last_backup", "backup_before_save", "prevent_overwrites"),
    "no effect with these settings": (
        r"(prior|unconditional_transformer|effnet_encoder|decoder.*|vae|embedding|text_encoder_4)\..*",
        r"(unet|transformer|text_encoder(_\d)?)\.(train.*|include|learning_rate|stop_training_.*|guidance_scale)",
        *(
            "(lora|lokr|oft)_.*",
            "peft_type",
            "layer_filter_regex",
            "bundle_additional_embeddings",
            ".*_sequence_length",
        ),
        *("learning_rate(_cycles|_min_factor|_scheduler)?", "ema.*", "unmasked_.*", "huber_delta", "frames"),
        *("(vb_loss|loss_weight)_strength", "validat(e_after.*|ion)", "(sample|backup)_after.*", "save_every.*"),
        *("rolling_backup_count", "sample_.*_format", "samples_to_tensorboard", "non_ema_sampling", "resolution"),
    ),
}
UNSUPPORTED_REASONS = {
    "the model's own sampler is used": ("noise_scheduler",),
    "there is no such file, so no image is generated": ("sample_definition_file_name",),
    "a full fine-tune trains every layer": ("layer_filter",),
    "only an adapter's frozen base can be offloaded": (".*offload_fraction",),
    "tunerd does not train embeddings": ("additional_embeddings",),
    "the loss is either mse or huber": ("(mae|log_cosh|huber)_strength",),
    "caption_dropout applies to all the encoders together": (r".*\.dropout_probability",),
}

CONCEPT_DEFAULTS = {
    "enabled": True,
    "include_subdirectories": False,
    "text.prompt_source": "sample",
    "balancing": 1,
    "loss_weight": 1,
    "image.enable_crop_jitter": True,
    "image.resolution_override": "512",
    "text.keep_tags_count": 1,
    "text.tag_dropout_mode": "FULL",
}
CONCEPT_NOT_NEEDED_REASONS = {
    "only names or describes the concept": ("name", "(.*\\.)?__version", r"concept_stats(\..*)?"),
    "the run's seed chooses crops, flips and tags each time an image is used": ("seed", "(image|text)_variations"),
    "no effect with these settings": (
        *(r"image\.(random_.*|resolution_override)", r"text\.(prompt_.*|tag_delimiter|keep_tags_count)"),
        *(r"text\.tag_dropout_.*", r"text\.caps_randomize_(mode|probability)"),
    ),
}
CONCEPT_UNSUPPORTED_REASONS = {"images are only cropped and flipped at random": (r"image\..*",)}
