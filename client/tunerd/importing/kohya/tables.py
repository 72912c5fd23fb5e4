"""kohya's defaults, and the reasons why its other settings are not translated."""

DEFAULTS = {
    "max_train_steps": 1600,
    "mixed_precision": "no",
    "learning_rate": 2e-6,
    "control_net_lr": 1e-4,
    "optimizer_type": "AdamW",
    "optimizer_args.relative_step": True,
    "optimizer_args.scale_parameter": True,
    "optimizer_args.use_bias_correction": False,
    "optimizer_args.safeguard_warmup": False,
    "lr_scheduler": "constant",
    "lr_scheduler_num_cycles": 1,
    "lr_scheduler_power": 1,
    "network_module": "networks.lora",
    "network_dim": 4,
    "network_alpha": 1,
    "network_args.algo": "lora",
    "network_args.preset": "full",
    "network_train_unet_only": False,
    "stop_text_encoder_training": 0,
    "guidance_scale": 3.5,
    "timestep_sampling": "sigma",
    "discrete_flow_shift": 3,
    "model_prediction_type": "sigma_scaled",
    "weighting_scheme": "uniform",
    "training_shift": 1,
    "huber_schedule": "snr",
    "huber_c": 0.1,
    "huber_scale": 1,
    "save_last_n_epochs": 0,
}
# For the flags that are left once the others are translated: a reason, and patterns of the flags it applies to.
NOT_NEEDED_REASONS = {
    "tunerd manages its own cache": (
        *(".*cache.*", "(vae|text_encoder)_batch_size", "skip_latents_validity_check", "use_latent_files"),
        *("create_(buckets|caption)", "generate_(caption_database|image_buckets)", ".*_metadata_filename", "full_path"),
    ),
    "threads, kernels and devices are chosen for you": (
        *(".*xformers", "sdpa", "mem_eff_(attn|save)", ".*data_loader.*", "(low|high)v?ram", ".*no_half_vae", "ddp_.*"),
        *("num_(cpu_threads_per_process|processes)", "multi_gpu", "gpu_ids", "main_process_port", "dynamo_.*"),
        *("t5xxl_(device|dtype)", "disable_mmap_load_safetensors", "network_args.(bypass_mode|verbose)"),
    ),
    "the family is read from the model": ("v2", "model_(type|list)"),
    "it comes from the model's own file, or else from model.pipeline": ("clip_[lg]", "t5xxl", "ae"),
    "give `tunerd train` an --output": ("output_(dir|name|config)", "(logging|train)_dir", "log_(prefix|config)"),
    "a checkpoint always has the whole state": ("save_(state|state_on_train_end|last_n_.*_state)",),
    "weights are always saved as safetensors": ("save_model_as", "use_safetensors"),
    "the base model is always validated first": ("sample_at_first",),
    "the daemon reads its own HF_TOKEN and WANDB_API_KEY": ("huggingface_token", "wandb_api_key"),
    "`tunerd inspect` and `tunerd logs` show this": ("console_log_.*", "debug_dataset"),
    "kohya takes the default layer with this value or family": ("clip_skip",),
    "no effect with these settings": (
        *("(train|reg|conditioning)_data_dir", "in_json", "learning_rate", "(t5xxl_)?max_token_length"),
        *("lr_(scheduler|warmup_steps|scheduler_(num_cycles|power))", "huber_.*", "logit_(mean|std)", "mode_scale"),
        *("discrete_flow_shift", "sigmoid_scale", "guidance_scale", "weighting_scheme", "multires_noise_discount"),
        *("dim_from_weights", "network_args.factor", "log_tracker_name", "wandb_run_name", "huggingface_repo_.*"),
    ),
}
UNSUPPORTED_REASONS = {
    "text encoders stay frozen in a full fine-tune": ("train_(text_encoder|t5xxl)", "learning_rate_te.?"),
    "the text encoders are trained until the end": ("stop_text_encoder_training",),
    "T5's padding is treated as the model's diffusers pipeline treats it": ("apply_t5_attn_mask",),
    "T5 is never trained": ("network_args.train_t5xxl", "t5xxl_lr"),
    "every block has the same rank, alpha and rate": ("block_lr", r"network_args\..*(_dims?|_alphas|_lr_weight|_lrs)"),
    "name the layers in lora.targets": (r"network_args\.(preset|train_.*_indices)",),
    "the denoiser and the text encoders share lora.plus_ratio": (r"network_args\.loraplus_.*",),
    "only a LoRA's or a DoRA's inputs can be dropped": ("network_dropout", r"network_args\..*dropout.*"),
    "the trained weights stay fp32": ("full_fp16",),
    "only an adapter's frozen base can be quantized or offloaded": ("fp8_base.*", ".*blocks_to_swap"),
    "it needs v_parameterization, since epsilon gives no signal at zero SNR": ("zero_terminal_snr",),
    "the only change to the noise is objective.noise_offset": (
        "multires_noise_.*",
        "ip_noise_.*",
        ".*noise_(scale|off.*)",
    ),
    "every timestep is trained; objective.timestep_bias favours some": ("min_timestep",),
    "give its weights as lora.init or model.path": ("resume.*",),
    "a ControlNet starts from the model's UNet": ("controlnet_model_name_or_path",),
    "the model's own sampler is used": ("sample_sampler",),
    "tunerd has one interval, in steps, for checkpoints and one for validation": (
        ".*_every_n_.*",
        "save_n_epoch_ratio",
    ),
    "edit the README.md in the export": ("metadata_.*", "training_comment"),
}

# The flags that are also keys of a dataset config.
DATASET_KEYS = (
    *("batch_size", "num_repeats", "resolution", "enable_bucket", "min_bucket_reso", "max_bucket_reso"),
    *("bucket_reso_steps", "bucket_no_upscale", "resize_interpolation", "prior_loss_weight", "alpha_mask"),
    *("color_aug", "flip_aug", "face_crop_aug_range", "random_crop", "validation_split", "validation_seed"),
    *("shuffle_caption", "keep_tokens", "keep_tokens_separator", "secondary_separator", "enable_wildcard"),
    *("caption_extension", "caption_separator", "caption_prefix", "caption_suffix", "caption_dropout_rate"),
    *("caption_dropout_every_n_epochs", "caption_tag_dropout_rate", "token_warmup_min", "token_warmup_step"),
)
DATASET_DEFAULTS = {"batch_size": 1, "num_repeats": 1, "caption_extension": ".caption", "prior_loss_weight": 1}
DATASET_NOT_NEEDED_REASONS = {
    "tunerd manages its own cache": ("cache_info",),
    "buckets follow the images, from 1:4 to 4:1": ("(min|max)_bucket_reso", "bucket_reso_steps"),
    "the run's seed chooses the held-out images": ("validation_seed",),
    "no effect on a subset with these settings": (
        *("caption_extension", "class_tokens", "keep_tokens", "prior_loss_weight", "conditioning_data_dir"),
        *("batch_size", "num_repeats", "enable_bucket", "validation_split", "caption_dropout_rate", "token_warmup_min"),
    ),
}
DATASET_UNSUPPORTED_REASONS = {
    "a small image is enlarged to its bucket; min_size skips it instead": ("bucket_no_upscale",),
    "the separator stays in the caption; keep_tags counts the tags that stay in place": (".*_separator",),
    "images are only cropped and flipped": ("color_aug", "face_crop_aug_range"),
    "caption_dropout drops captions at random": ("caption_dropout_every_n_epochs",),
    "add a dataset with prior_preservation and `prior_target: base`": ("custom_attributes.diff_output_preservation",),
}
