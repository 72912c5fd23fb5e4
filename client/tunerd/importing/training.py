"""Translates the precision, the optimizer, the schedule and the loss, where the trainers name them alike."""

from collections.abc import Mapping

from tunerd.importing.equivalents import FOR_BF16_WEIGHTS, PRECISIONS, fixed_options, nearest_optimizer
from tunerd.importing.translation import UNSUPPORTED, Settings


def put_precision(settings: Settings, name: str, key: str = "precision") -> None:
    settings.choose(name, key, PRECISIONS, "choose bf16, fp16 or fp32")


def put_gradient_checkpointing(settings: Settings, name: str = "gradient_checkpointing") -> None:
    if settings.flag(name):
        settings.put("gradient_checkpointing", "always", name, how="where `auto` may be faster")


def put_optimizer(settings: Settings, name: str, options: str, *, theirs: str = "", bf16_weights: str = "") -> str:
    """Returns tunerd's name for the optimizer in the setting `name`, or for `theirs` if that is given.

    Its arguments are the settings under `options`. `bf16_weights` is the setting that asks for those, if one does.
    """
    ours, decay, is_same = nearest_optimizer(theirs or settings.text(name) or "AdamW")
    if bf16_weights and ours in FOR_BF16_WEIGHTS:
        ours = FOR_BF16_WEIGHTS[ours]
        settings.put("precision", "pure-bf16", bf16_weights, how=f"with {ours}, which is made for bf16 weights")
    elif bf16_weights:
        settings.note(UNSUPPORTED, "the trained weights stay fp32", bf16_weights)
    settings.put("optimizer.name", ours, *([name] if is_same else []))
    if not is_same:
        settings.note(UNSUPPORTED, f"{ours} is used instead", name)
    settings.put("optimizer.weight_decay", decay)
    settings.copy({f"{options}.weight_decay": "optimizer.weight_decay"}, numbers=True)
    settings.fixed({f"{options}.{option}": value for option, value in fixed_options(ours).items()})
    return ours


def put_schedule(settings: Settings, name: str, schedules: Mapping[str, str]) -> None:
    settings.choose(name, "optimizer.schedule", schedules, "the rate is constant instead")


def put_warmup_share(settings: Settings, name: str, share: float, steps: int) -> None:
    """For a warm-up that is a share of the run's `steps`, which are 0 if they are not known."""
    if steps or not share:
        settings.put("optimizer.warmup_steps", int(share * steps), name)
    else:
        why = "the run's length depends on images that were not found; set optimizer.warmup_steps"
        settings.note(UNSUPPORTED, why, name)


def put_loss(settings: Settings) -> bool:
    """For kohya's flags, which SimpleTuner has too. Returns whether the loss is Huber's."""
    settings.choose("loss_type", "objective.loss", {"l2": "mse", "huber": "huber"}, "choose mse or huber")
    if is_huber := settings.text("loss_type") == "huber":
        settings.fixed({"huber_schedule": "constant"})
    return is_huber
