"""Translates what the trainers keep, push and log in the same way."""

from tunerd.importing.translation import UNSUPPORTED, Settings

TRACKERS = {"wandb": ["wandb"], "tensorboard": ["tensorboard"], "all": ["tensorboard", "wandb"]}


def put_kept_checkpoints(settings: Settings, name: str) -> None:
    if settings.number(name):
        settings.put("checkpoint.keep", settings.number(name), name)
    else:
        settings.note(UNSUPPORTED, "the newest 3 are kept, not all; raise checkpoint.keep", name, with_defaults=True)


def put_hub_export(settings: Settings, name: str, *switches: str) -> bool:
    """The setting `name` has the repository, and `switches` turned the push on. Returns whether there is a push."""
    if has_owner := "/" in settings.text(name):
        settings.put("export.path", f"hf://{settings.text(name)}", *switches, name)
    else:
        settings.note(UNSUPPORTED, "no owner is named; set export.path to hf://OWNER/REPO", *switches, name)
    return has_owner


def put_trackers(settings: Settings, name: str, project: str, run_name: str) -> None:
    """`name` is accelerate's choice of trackers. The other two are the settings that name the run in W&B."""
    settings.choose(name, "tracking.trackers", TRACKERS, "choose tensorboard or wandb")
    if settings.text(name) in ("wandb", "all"):
        settings.copy({project: "tracking.project", run_name: "tracking.name"})
