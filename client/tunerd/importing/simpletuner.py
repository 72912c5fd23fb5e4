"""Translates SimpleTuner's flags. A flag that is not given takes its default from SimpleTuner 1.1.5."""

from pathlib import Path

from tunerd.errors import RefusedError
from tunerd.importing import simpletuner_tables as tables
from tunerd.importing.simpletuner_data import SHARED, translate_datasets
from tunerd.importing.simpletuner_files import Config, parse_file, read_config
from tunerd.importing.translation import (
    LORA_SCALE_NOTE,
    NOT_NEEDED,
    TRACKERS,
    TRANSLATED,
    UNSUPPORTED,
    Settings,
    Translation,
)
from tunerd.spec.parsing import read_file, read_text


def import_simpletuner(path: Path) -> Translation:
    """`path` is a config.json, a config.toml or an env file; or a multidatabackend.json, for its datasets alone."""
    translation, text = Translation(), read_text(path)
    if isinstance(parsed := parse_file(path, text), list):
        translate_datasets(translation, Config(path.absolute().parent), parsed, {})
        return translation
    config = read_config(path, text, parsed)
    translation.notes += config.notes
    flags = Settings(translation, translation.values, config.flags, tables.DEFAULTS, config.labels)
    family = _model(flags, config)
    _method(flags, config, family)
    _run(flags)
    _optimizer(flags, family)
    _moments(flags, is_old=parsed is None)
    _schedule(flags)
    if family in tables.FLOW_FAMILIES:
        _flow_objective(flags, default_shift=1 if parsed is None else 3)  # Env-file versions had no shift.
    else:
        _diffusion_objective(flags)
    _validation(flags, config, family)
    _outputs(flags)
    backends = Path(config.locate(flags.text("data_backend_config") or "multidatabackend.json"))
    shared = {name: flags.get(name) for name in SHARED if flags.text(name)}
    backends = backends if backends.exists() else config.folder / backends.name
    translate_datasets(translation, config, read_file(backends), shared)
    flags.note(TRANSLATED, "datasets", "data_backend_config")
    flags.note(TRANSLATED, "datasets, where they have none of their own", *shared)
    flags.close(tables.NOT_NEEDED_REASONS, tables.UNSUPPORTED_REASONS)
    return translation


def _model(flags: Settings, config: Config) -> str:
    """Returns the family, under SimpleTuner's name."""
    switch = next(filter(flags.flag, ("sd3", "flux", "pixart_sigma", "legacy", "kolors", "aura_flow")), "")
    is_deepfloyd = "deepfloyd" in flags.text("model_type")
    family = "deepfloyd" if is_deepfloyd else flags.text("model_family").lower() or switch or "sdxl"
    if not (path := flags.text("pretrained_model_name_or_path")):
        raise RefusedError("The config names no model. Add pretrained_model_name_or_path, with its Hub id or folder.")
    flags.put("model.path", config.locate(path, may_be_on_hub=True), "pretrained_model_name_or_path")
    if family in tables.FAMILIES:
        flags.note(NOT_NEEDED, "the family is read from the model", "model_family", "model_flavour", switch)
    else:
        flags.note(UNSUPPORTED, "tunerd cannot train this family", "model_family", switch)
    if (vae := flags.text("pretrained_vae_model_name_or_path")) and vae != path:
        if family != "sdxl" and vae.endswith("sdxl-vae-fp16-fix"):
            flags.note(NOT_NEEDED, "this VAE is for SDXL only", "pretrained_vae_model_name_or_path")
        else:
            flags.put("model.vae", config.locate(vae, may_be_on_hub=True), "pretrained_vae_model_name_or_path")
    elif vae:
        flags.note(NOT_NEEDED, "this is the model's own VAE", "pretrained_vae_model_name_or_path")
    flags.copy({"revision": "model.revision"})
    flags.copy({"tokenizer_max_length": "model.max_text_tokens"}, numbers=True)
    flags.copy({"flux_guidance_value": "model.embedded_guidance"} if family == "flux" else {}, numbers=True)
    encoders = [(f"text_encoder_{number}_precision", "model.text_quantization") for number in "123"]
    for name, key in (("base_model_precision", "model.quantization"), *encoders):
        if flags.text(name) not in ("", "no_change"):
            flags.choose(name, key, tables.QUANTIZATIONS, f"choose one of {', '.join(tables.QUANTIZATIONS)}")
    return family


def _method(flags: Settings, config: Config, family: str) -> None:
    is_lora = "lora" in flags.text("model_type")
    if "stage2" in flags.text("model_type"):
        flags.note(UNSUPPORTED, "only DeepFloyd's first stage can be trained", "model_type")
    if flags.flag("controlnet") and is_lora:
        flags.put("method", "controlnet", "controlnet")
        flags.note(UNSUPPORTED, "the whole ControlNet is trained", "model_type")
    elif flags.flag("controlnet"):
        flags.put("method", "controlnet", "controlnet", "model_type")
    elif not is_lora:
        is_bitfit = flags.flag("use_bitfit") or flags.text("layer_freeze_strategy") == "bitfit"
        names = ("use_bitfit", "layer_freeze_strategy") if is_bitfit else ()
        flags.put("method", "bitfit" if is_bitfit else "full", "model_type", *names)
    else:
        is_dora = flags.flag("use_dora")
        flags.put("method", "dora" if is_dora else "lora", "model_type", *(["use_dora"] if is_dora else []))
        _adapter(flags, config, family)


def _adapter(flags: Settings, config: Config, family: str) -> None:
    flags.copy({"lora_rank": "lora.rank", "lora_alpha": "lora.alpha"}, numbers=True)
    if flags.text("lora_dropout"):
        flags.put("lora.dropout", flags.number("lora_dropout"), "lora_dropout")
    elif family in ("sdxl", "legacy", "deepfloyd"):  # SimpleTuner's default applies to UNets only.
        flags.put("lora.dropout", 0.1, "model_type", how="SimpleTuner's default")
    if flags.text("lora_type").lower() not in ("", "standard"):
        flags.note(UNSUPPORTED, "a plain LoRA is trained instead", "lora_type")
    if flags.text("lora_init_type") not in ("", "default"):
        flags.note(UNSUPPORTED, "the adapter starts as PEFT's does by default", "lora_init_type")
    if first := flags.text("init_lora"):
        flags.put("lora.init", config.locate(first, may_be_on_hub=True), "init_lora")
        if flags.number("lora_alpha") not in (0, flags.number("lora_rank")):
            flags.note(UNSUPPORTED, LORA_SCALE_NOTE, "init_lora")
    if isinstance(targets := flags.get("peft_lora_target_modules"), list):
        flags.put("lora.targets", targets, "peft_lora_target_modules")
    elif family == "flux":
        flags.choose("flux_lora_target", "lora.targets", tables.FLUX_TARGETS, "list the layers in lora.targets")
    elif family == "sd3":
        flags.put("lora.targets", tables.IMAGE, "model_type", how="SimpleTuner's default")


def _run(flags: Settings) -> None:
    if steps := flags.number("max_train_steps"):
        flags.put("steps", steps, "max_train_steps")
        flags.note(NOT_NEEDED, "the length is in steps", "num_train_epochs")
    else:
        flags.put("epochs", flags.number("num_train_epochs") or 1, "num_train_epochs")
    how = "the product of the batch, the accumulation steps and the processes"
    flags.put("batch_size", _batch_size(flags), "train_batch_size", "gradient_accumulation_steps", how=how)
    if flags.number("num_processes") > 1:
        flags.put("processes", flags.number("num_processes"), "num_processes")
    if flags.number("num_machines") > 1:
        flags.note(UNSUPPORTED, "the daemon's PET_NNODES gives the number of machines", "num_machines")
    if flags.number("seed") > 0:
        flags.put("seed", flags.number("seed"), "seed")
    flags.copy({"caption_dropout_probability": "caption_dropout"}, numbers=True)
    flags.gradient_checkpointing()
    if flags.flag("disable_tf32"):
        flags.put("tf32", False, "disable_tf32")
    flags.choose("dynamo_backend", "compile", {"no": "never", "inductor": "always"}, "only inductor compiles")
    if flags.flag("use_ema"):
        flags.put("ema.decay", flags.number("ema_decay"), "use_ema", "ema_decay")
        if flags.text("ema_device") == "cpu":
            flags.note(UNSUPPORTED, "the EMA weights stay on the device", "ema_device")


def _batch_size(flags: Settings) -> float:
    size = flags.number("train_batch_size") * (flags.number("gradient_accumulation_steps") or 1)
    return size * (flags.number("num_processes") or 1)


def _optimizer(flags: Settings, family: str) -> None:
    name = flags.text("optimizer").lower() or "adamw_bf16"
    ours, decay = tables.OPTIMIZERS.get(name, ("adamw", 0.01))
    how = "whose second beta is 0.99 by default" if ours == "adamw-bf16" else ""
    if name in tables.OPTIMIZERS:
        flags.put("optimizer.name", ours, "optimizer", how=how)
    else:
        flags.put("optimizer.name", ours)
        flags.note(UNSUPPORTED, "adamw is used instead", "optimizer")
    is_bf16 = flags.text("mixed_precision") == "bf16" and ours == "adamw-bf16"
    is_pure = is_bf16 and (name == "adamw_bf16" or flags.flag("pure_bf16"))
    precisions = {"bf16": "pure-bf16" if is_pure else "bf16", "fp16": "fp16", "no": "fp32", "false": "fp32"}
    flags.choose("mixed_precision", "precision", precisions, "choose bf16, fp16 or fp32")
    kind, text = (TRANSLATED, "precision") if is_pure else (NOT_NEEDED, "the trained weights stay fp32")
    flags.note(kind, text, "pure_bf16")
    scale = _batch_size(flags) if flags.flag("lr_scale") else 1
    sources = ("learning_rate", "lr_scale") if scale > 1 else ("learning_rate",)
    flags.put("optimizer.learning_rate", flags.number("learning_rate") * scale, *sources)
    if family in ("sd3", "pixart_sigma") and not flags.flag("i_know_what_i_am_doing"):
        flags.put("optimizer.max_grad_norm", 0.01, "max_grad_norm", how="which SimpleTuner forces to 0.01 here")
    else:
        flags.copy({"max_grad_norm": "optimizer.max_grad_norm"}, numbers=True)
    if flags.text("grad_clip_method") == "value":
        flags.note(UNSUPPORTED, "the gradient's norm is clipped, not each of its values", "grad_clip_method")
    options = dict(each.strip().partition("=")[::2] for each in flags.text("optimizer_config").split(",") if each)
    if decay != 0.01 or "weight_decay" in options:
        source = "optimizer_config" if "weight_decay" in options else "optimizer"
        flags.put("optimizer.weight_decay", options.pop("weight_decay", decay), source)
    if options:
        flags.note(UNSUPPORTED, f"{', '.join(options)} cannot be set", "optimizer_config")


def _moments(flags: Settings, *, is_old: bool) -> None:
    """Older SimpleTuner versions, which use an env file, read the adam_ flags."""
    betas = ("adam_beta1", "adam_beta2") if is_old else ("optimizer_beta1", "optimizer_beta2")
    if any(map(flags.text, betas)):
        flags.put("optimizer.betas", [flags.number(betas[0]) or 0.9, flags.number(betas[1]) or 0.999], *betas)
    if is_old:
        flags.copy({"adam_weight_decay": "optimizer.weight_decay"}, numbers=True)
        flags.note(UNSUPPORTED, "epsilon is always 1e-8", "adam_epsilon")


def _schedule(flags: Settings) -> None:
    name, warmup, steps = flags.text("lr_scheduler"), flags.number("lr_warmup_steps"), flags.number("max_train_steps")
    if name in ("sine", "cosine", "cosine_with_restarts", "polynomial"):
        if flags.number("lr_end") < flags.number("learning_rate"):
            flags.put("optimizer.min_learning_rate", flags.number("lr_end"), "lr_end")
        else:
            why = "lr_end is not below the learning rate, so the rate falls to 0"
            flags.note(UNSUPPORTED, why, "lr_end", with_defaults=True)
    if name in ("sine", "cosine", "cosine_with_restarts"):  # These use lr_warmup_steps as their period.
        restarts = name == "cosine_with_restarts"
        how = "the same wave, a quarter of a period later" if name == "cosine" else ""
        flags.put("optimizer.schedule", "cosine-with-restarts" if restarts else "sine", "lr_scheduler", how=how)
        if steps and warmup:
            cycles = max(1, round(steps / warmup / (1 if restarts else 2)))
            flags.put("optimizer.cycles", cycles, "lr_warmup_steps", how="since it sets this schedule's period")
        else:
            why = "SimpleTuner uses it as this schedule's period; set optimizer.cycles to the run's number of periods"
            flags.note(UNSUPPORTED, why, "lr_warmup_steps", with_defaults=True)
        return
    names = {"constant_with_warmup": "constant"} | {each: each for each in ("constant", "linear", "polynomial")}
    flags.choose("lr_scheduler", "optimizer.schedule", names, "the rate is constant instead")
    flags.copy({"lr_warmup_steps": "optimizer.warmup_steps"} if name != "constant" else {}, numbers=True)
    flags.copy({"lr_power": "optimizer.power"} if name == "polynomial" else {}, numbers=True)


def _flow_objective(flags: Settings, default_shift: int) -> None:
    ignored = ("snr_gamma", "prediction_type", "rescale_betas_zero_snr", "offset_noise", "timestep_bias_strategy")
    flags.note(NOT_NEEDED, "SimpleTuner ignores it for flow matching", *ignored)
    is_automatic = flags.flag("flow_schedule_auto_shift") and not flags.number("flow_schedule_shift")
    fixed = flags.number("flow_schedule_shift") or 1 if flags.text("flow_schedule_shift") else default_shift
    shift = "resolution" if is_automatic else fixed
    flags.put("objective.shift", shift, "flow_schedule_shift", "flow_schedule_auto_shift")
    if flags.flag("flow_use_uniform_schedule"):
        flags.put("objective.time_sampling", "uniform", "flow_use_uniform_schedule")
    else:
        flags.copy({"flow_sigmoid_scale": "objective.logit_std"}, numbers=True)
    _loss(flags)


def _diffusion_objective(flags: Settings) -> None:
    predictions = {"epsilon": "epsilon", "v_prediction": "v", "sample": "sample"}
    flags.choose("prediction_type", "objective.prediction", predictions, "choose epsilon, v or sample")
    if flags.flag("rescale_betas_zero_snr"):
        flags.put("objective.zero_terminal_snr", True, "rescale_betas_zero_snr")
    flags.copy({"snr_gamma": "objective.min_snr_gamma"} if flags.number("snr_gamma") else {}, numbers=True)
    if flags.flag("offset_noise"):
        flags.put("objective.noise_offset", flags.number("noise_offset"), "offset_noise", "noise_offset")
        flags.copy({"noise_offset_probability": "objective.noise_offset_probability"}, numbers=True)
    if (strategy := flags.text("timestep_bias_strategy")) not in ("", "none"):
        flags.put("objective.timestep_bias.strategy", strategy, "timestep_bias_strategy")
        names = ("multiplier", "begin", "end") if strategy == "range" else ("multiplier", "portion")
        flags.copy({f"timestep_bias_{name}": f"objective.timestep_bias.{name}" for name in names}, numbers=True)
    _loss(flags)


def _loss(flags: Settings) -> None:
    flags.choose("loss_type", "objective.loss", {"l2": "mse", "huber": "huber"}, "choose mse or huber")
    if flags.text("loss_type") == "huber":
        flags.copy({"huber_c": "objective.huber_delta"}, numbers=True)
        if flags.text("huber_schedule") != "constant":
            flags.note(UNSUPPORTED, "the same delta is used at every timestep", "huber_schedule", with_defaults=True)


def _validation(flags: Settings, config: Config, family: str) -> None:
    flags.copy({"validation_prompt": "validation.prompts", "validation_resolution": "validation.resolution"})
    if Path(library := config.locate(flags.text("user_prompt_library"))).is_file():
        flags.put("validation.prompt_library", library, "user_prompt_library")
    elif flags.text("user_prompt_library"):
        flags.note(UNSUPPORTED, "there is no such file", "user_prompt_library")
    numbers = {"steps": "every", "num_inference_steps": "inference_steps", "guidance": "guidance", "seed": "seed"}
    numbers |= {"guidance_rescale": "guidance_rescale"} if flags.number("validation_guidance_rescale") else {}
    flags.copy({f"validation_{theirs}": f"validation.{ours}" for theirs, ours in numbers.items()}, numbers=True)
    flags.copy({"num_validation_images": "validation.images_per_prompt"}, numbers=True)
    if family != "flux":
        flags.copy({"validation_negative_prompt": "validation.negative_prompt"})
    elif flags.number("validation_guidance_real") > 1:
        flags.note(UNSUPPORTED, "Flux generates with its embedded guidance only", "validation_guidance_real")
    if family == "sdxl":
        flags.copy({"inference_scheduler_timestep_spacing": "validation.timestep_spacing"})


def _outputs(flags: Settings) -> None:
    flags.copy({"checkpointing_steps": "checkpoint.every"}, numbers=True)
    flags.keep_checkpoints("checkpoints_total_limit")
    if flags.text("resume_from_checkpoint") not in ("", "latest"):
        flags.note(UNSUPPORTED, "give its weights as lora.init or model.path", "resume_from_checkpoint")
    if flags.flag("push_to_hub") and "/" in flags.text("hub_model_id"):
        flags.put("export.path", f"hf://{flags.text('hub_model_id')}", "push_to_hub", "hub_model_id")
    elif flags.flag("push_to_hub"):
        flags.note(UNSUPPORTED, "no owner is named; set export.path to hf://OWNER/REPO", "push_to_hub", "hub_model_id")
    if flags.text("report_to") != "none":
        flags.choose("report_to", "tracking.trackers", TRACKERS, "choose tensorboard or wandb")
    if flags.text("report_to") in ("wandb", "all"):
        flags.copy({"tracker_project_name": "tracking.project", "tracker_run_name": "tracking.name"})
