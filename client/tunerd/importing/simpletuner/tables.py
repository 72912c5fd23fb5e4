"""Why the SimpleTuner flags that are left after the translation are not in the spec."""

# tunerd has no key for these, and always acts as if they had these values.
FIXED = {
    "validation_adapter_strength": 1,
    "validation_lycoris_strength": 1,
    "assistant_lora_strength": 1,
    "masked_loss_probability": 1,
    "ema_update_interval": 1,
}
# A reason, and patterns of the flags that it applies to.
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
        *("fused?_qkv_projections", "attention_mechanism", "dynamo_.*", "sdnq_.*", "gradient_checkpointing.*"),
        *("group_offload_.*", "ramtorch_.*", "musubi_block_swap_device", "text_encoder_batch_size"),
        *("offload_during_save", "validation_multigpu", "main_process_.*", "machine_rank", "same_network"),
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
    "the family is read from the model": ("model_family", "model_flavour"),
    "the empty prompt is generated only if you list it": ("validation_disable_unconditional",),
    "no effect with these settings": (
        *("lora_(rank|alpha|dropout|type|init_type)", "use_dora", "use_bitfit", "flux_(lora_target|guidance_value)"),
        *("ema_decay", "noise_offset.*", "timestep_bias_.*", "huber_.*", "grad_clip_method", "hub_model_id"),
        *("lr_(end|power|num_cycles|warmup_steps|scale.*)", "adam_(beta.|weight_decay|epsilon)", "tracker_.*"),
        *("flow_(schedule_.*|sigmoid_scale)", "inference_scheduler_timestep_spacing", "lycoris_config"),
        *("validation_(negative_prompt|guidance_real|no_cfg_until_timestep)", "(freeze|text)_encoder_(limit|[bas].*)"),
        *("text_encoder_lr", "assistant_lora_weight_name", "disable_assistant_lora", "num_eval_images"),
        *("strict_epoch_limit", "peft_lora_(target_modules|mode)"),
    ),
}
UNSUPPORTED_REASONS = {
    "only CLIP text encoders are trained, and only by an adapter": ("train_text_encoder",),
    "every token goes through every block": (r"tread_config.*",),
    "only the result is pushed; `tunerd download --step` pushes a checkpoint": ("push_checkpoints_to_hub",),
    "give your own prompts as validation.prompt_library": ("validation_prompt_library",),
    "the model's own sampler is used": ("validation_noise_scheduler", "validation_guidance_skip_.*"),
    "follow the run with `tunerd watch --json`": ("webhook_.*",),
    "give the whole pipeline, or a single file, as model.path": ("pretrained_(transformer|unet|t5)_.*",),
    "give the prompt and its images as validation.edits": ("validation_input.*", "validation_using_datasets"),
    "a ControlNet starts from the model's UNet": ("controlnet_model_name_or_path",),
    "edit the README.md in the export": ("model_card_.*",),
}
