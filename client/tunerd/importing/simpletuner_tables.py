"""SimpleTuner's defaults, and the tunerd equivalents of its names and values."""

FLOW_FAMILIES = ("sd3", "flux")
FAMILIES = (*FLOW_FAMILIES, "sdxl", "legacy", "sd1x", "sd2x", "pixart_sigma", "deepfloyd")

DEFAULTS = {
    "model_type": "full",
    "train_batch_size": 4,
    "mixed_precision": "bf16",
    "learning_rate": 4e-7,
    "lr_scheduler": "sine",
    "lr_warmup_steps": 500,
    "lr_power": 0.8,
    "lr_end": 4e-7,
    "max_grad_norm": 2,
    "lora_rank": 16,
    "flux_lora_target": "all",
    "ema_decay": 0.995,
    "noise_offset": 0.1,
    "noise_offset_probability": 0.25,
    "timestep_bias_multiplier": 1,
    "timestep_bias_begin": 0,
    "timestep_bias_end": 1000,
    "huber_schedule": "snr",
    "checkpointing_steps": 500,
    "checkpoints_total_limit": 0,
    "validation_steps": 100,
    "validation_guidance": 7.5,
    "validation_num_inference_steps": 30,
    "validation_negative_prompt": "blurry, cropped, ugly",
    "inference_scheduler_timestep_spacing": "trailing",
}

# For each SimpleTuner optimizer: tunerd's name for it, and SimpleTuner's default weight decay.
OPTIMIZERS = {
    "adamw": ("adamw", 0.01),
    "torch-adamw": ("adamw", 0.01),
    "bnb-adamw": ("adamw", 0.01),
    "adamw_bf16": ("adamw-bf16", 0.01),
    "optimi-adamw": ("adamw-bf16", 0),
    "optimi-lion": ("lion", 0),
    "bnb-lion": ("lion", 0),
    "ao-adamw8bit": ("adamw8bit-torchao", 0.01),
    "ao-adamw4bit": ("adamw4bit-torchao", 0.01),
    "adamw8bit": ("adamw8bit-bnb", 0.01),
    "bnb-adamw8bit": ("adamw8bit-bnb", 0.01),
    "bnb-adam8bit": ("adamw8bit-bnb", 0),
    "adafactor": ("adafactor", 0.01),
    "prodigy": ("prodigy", 0),
}
QUANTIZATIONS = {
    name: name for name in ("int8-quanto", "int4-quanto", "fp8-quanto", "int8-torchao", "fp8-torchao", "nf4-bnb")
}

IMAGE = ["to_q", "to_k", "to_v", "to_out.0"]
TEXT = ["add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
TEXT_MLP = ["ff_context.net.0.proj", "ff_context.net.2"]
MLPS = ["ff.net.0.proj", "ff.net.2", *TEXT_MLP, "proj_mlp", "proj_out"]
FLUX_TARGETS = {
    "mmdit": IMAGE,
    "context": TEXT,
    "context+ffs": TEXT + TEXT_MLP,
    "all": IMAGE + TEXT,
    "all+ffs": IMAGE + TEXT + MLPS,
    "ai-toolkit": [*IMAGE, *TEXT, *MLPS, "norm.linear", "norm1.linear", "norm1_context.linear"],
    "tiny": ["single_transformer_blocks.7.proj_out", "single_transformer_blocks.20.proj_out"],
    "nano": ["single_transformer_blocks.7.proj_out"],
}

# For the flags that are left once the others are translated: a reason, and patterns of the flags it applies to.
NOT_NEEDED_REASONS = {
    "tunerd manages its own cache": (
        *(".*cache.*", "override_dataset_config", "skip_file_discovery", "metadata_update_interval"),
        *("vae_(batch_size|dtype|enable_tiling|enable_slicing)", "(read|write|image_processing)_batch_size"),
        *("keep_vae_loaded", "fully_unload_text_encoder", "offload_during_startup", "ignore_missing_files"),
    ),
    "threads, kernels and devices are chosen for you": (
        *("max_workers", "enable_multiprocessing", "torch_num_threads", "dataloader_prefetch.*", "multi_gpu"),
        *("aws_max_pool_connections", "aspect_bucket_worker_count", ".*xformers.*", "set_grads_to_none", "allow_tf32"),
        *("validation_torch_compile.*", "quantize_via", "base_model_default_dtype", "unet_attention_slice", "variant"),
        *("local_rank", "num_(processes|machines)", "tokenizers_parallelism", "gradient_precision", "fuse_optimizer"),
        *("ema_(device|cpu_only|foreach_disable)", "seed_for_each_device", "validation_seed_source"),
    ),
    "buckets are chosen for you, and no image is dropped": ("aspect_bucket_.*", "disable_bucket_pruning"),
    "an image is always scaled to cover its bucket": ("maximum_image_size", "target_downsample_size"),
    "your files are never written to": ("delete_.*_images",),
    "give `tunerd train` an --output": ("output_dir", "logging_dir"),
    "a run resumes by itself": ("resume_from_checkpoint",),
    "the base model is always validated first": (".*benchmark.*", "validation_on_startup"),
    "training uses every timestep": ("training_scheduler_timestep_spacing", "disable_segmented_timestep_sampling"),
    "`tunerd inspect` and `tunerd logs` show this": ("print_.*", "debug_.*", ".*log_level", "i_know_what_i_am_doing"),
    "a run always has a seed, 42 by default": ("seed",),
    "the empty prompt is generated only if you list it": ("validation_disable_unconditional",),
    "no effect with these settings": (
        *("lora_(rank|alpha|dropout|type|init_type)", "use_dora", "use_bitfit", "flux_(lora_target|guidance_value)"),
        *("ema_decay", "noise_offset.*", "timestep_bias_.*", "huber_.*", "grad_clip_method", "hub_model_id"),
        *("lr_(end|power|num_cycles|warmup_steps|scale)", "adam_(beta.|weight_decay|epsilon)", "tracker_.*"),
        *("flow_(schedule_.*|sigmoid_scale)", "inference_scheduler_timestep_spacing", "lycoris_config"),
        *("validation_(negative_prompt|guidance_real|no_cfg_until_timestep)", "(freeze|text)_encoder_(limit|[bas].*)"),
    ),
}
UNSUPPORTED_REASONS = {
    "text encoders are never trained": ("train_text_encoder", "text_encoder_lr"),
    "only the result is pushed; `tunerd download --step` pushes a checkpoint": ("push_checkpoints_to_hub",),
    "give your own prompts as validation.prompt_library": ("validation_prompt_library",),
    "the model's own sampler is used": ("validation_noise_scheduler", "validation_guidance_skip_.*"),
    "follow the run with `tunerd watch --json`": ("webhook_.*",),
    "give the whole pipeline, or a single file, as model.path": ("pretrained_(transformer|unet|t5)_.*",),
    "a ControlNet starts from the model's UNet": ("controlnet_model_name_or_path",),
    "edit the README.md in the export": ("model_card_.*",),
}
