"""Translates SimpleTuner's length, batch, validation and outputs."""

from tunerd.importing.outputs import put_hub_export, put_kept_checkpoints, put_trackers
from tunerd.importing.simpletuner.files import Config
from tunerd.importing.simpletuner.model import Model
from tunerd.importing.training import put_gradient_checkpointing
from tunerd.importing.translation import NOT_NEEDED, UNSUPPORTED, Settings


def translate_run(flags: Settings) -> None:
    if steps := flags.number("max_train_steps"):
        flags.put("steps", steps, "max_train_steps")
        flags.note(NOT_NEEDED, "the length is in steps", "num_train_epochs")
    else:
        flags.put("epochs", flags.number("num_train_epochs") or 1, "num_train_epochs")
    how = "the product of the batch, the accumulation steps and the processes"
    flags.put("batch_size", batch_size(flags), "train_batch_size", "gradient_accumulation_steps", how=how)
    if flags.number("num_processes") > 1:
        flags.put("processes", flags.number("num_processes"), "num_processes")
    if flags.number("num_machines") > 1:
        flags.note(UNSUPPORTED, "the daemon's PET_NNODES gives the number of machines", "num_machines")
    if flags.number("seed") > 0:
        flags.put("seed", flags.number("seed"), "seed")
    flags.copy({"caption_dropout_probability": "caption_dropout"}, numbers=True)
    put_gradient_checkpointing(flags)
    if flags.flag("disable_tf32"):
        flags.put("tf32", False, "disable_tf32")
    flags.choose("dynamo_backend", "compile", {"no": "never", "inductor": "always"}, "only inductor compiles")
    if flags.flag("use_ema"):
        flags.put("ema.decay", flags.number("ema_decay"), "use_ema", "ema_decay")
        if flags.text("ema_device") == "cpu":
            flags.note(UNSUPPORTED, "the EMA weights stay on the device", "ema_device")


def batch_size(flags: Settings) -> float:
    size = flags.number("train_batch_size") * (flags.number("gradient_accumulation_steps") or 1)
    return size * (flags.number("num_processes") or 1)


def translate_validation(flags: Settings, config: Config, model: Model) -> None:
    flags.copy({"validation_prompt": "validation.prompts", "validation_resolution": "validation.resolution"})
    if (library := config.find_config(flags.text("user_prompt_library"))).is_file():
        flags.put("validation.prompt_library", str(library), "user_prompt_library")
    elif flags.text("user_prompt_library"):
        flags.note(UNSUPPORTED, "there is no such file", "user_prompt_library")
    numbers = {"steps": "every", "num_inference_steps": "inference_steps", "guidance": "guidance", "seed": "seed"}
    numbers |= {"guidance_rescale": "guidance_rescale"} if flags.number("validation_guidance_rescale") else {}
    flags.copy({f"validation_{theirs}": f"validation.{ours}" for theirs, ours in numbers.items()}, numbers=True)
    flags.copy({"num_validation_images": "validation.images_per_prompt"}, numbers=True)
    if flags.flag("validation_disable"):
        flags.put("validation.every", 0, "validation_disable")
    if model.takes_negative_prompt:
        flags.copy({"validation_negative_prompt": "validation.negative_prompt"})
    elif flags.number("validation_guidance_real") > 1:
        flags.note(UNSUPPORTED, "Flux generates with its embedded guidance only", "validation_guidance_real")
    if model.name == "sdxl":
        flags.copy({"inference_scheduler_timestep_spacing": "validation.timestep_spacing"})


def translate_outputs(flags: Settings) -> None:
    flags.copy({"checkpointing_steps": "checkpoint.every"}, numbers=True)
    put_kept_checkpoints(flags, "checkpoints_total_limit")
    if flags.text("resume_from_checkpoint") not in ("", "latest"):
        flags.note(UNSUPPORTED, "give its weights as lora.init or model.path", "resume_from_checkpoint")
    if flags.flag("push_to_hub"):
        put_hub_export(flags, "hub_model_id", "push_to_hub")
    if flags.text("report_to") != "none":
        put_trackers(flags, "report_to", "tracker_project_name", "tracker_run_name")
