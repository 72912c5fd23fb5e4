"""Says where the images of one entry of SimpleTuner's multidatabackend.json are."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tunerd.importing.simpletuner.files import Config
from tunerd.importing.translation import TRANSLATED, Settings

LOCATION_KEYS = ("instance_data_dir", "aws_bucket_name", "aws_data_prefix")
REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Backend:
    id: str
    names: list[str]  # Those of the settings that it gives.
    settings: Settings
    dataset: dict[str, Any]  # What `settings` has translated so far.

    @property
    def is_disabled(self) -> bool:
        return self.settings.flag("disabled") or self.settings.flag("disable")


def put_location(backend: Backend, config: Config, key: str) -> str:
    """Returns the folder or the URL, or nothing if tunerd cannot read the backend. `key` is its spec key."""
    settings, place = backend.settings, ""
    kind = settings.text("type").lower() or "local"
    if kind == "aws" and (bucket := settings.text("aws_bucket_name")):
        place = f"s3://{bucket}/{settings.text('aws_data_prefix')}".rstrip("/")
    elif kind == "local" and (folder := settings.text("instance_data_dir")):
        place = config.locate(folder)
    elif kind == "huggingface" and settings.text(_hub_key(settings, "dataset_name")):
        place = _hub_folder(settings, config, key)
    elif kind in ("aws", "local", "huggingface"):
        settings.lose("instance_data_dir" if kind == "local" else "type", "the dataset names no images", key)
    else:
        settings.lose("type", "only a folder, a bucket on S3 or a dataset from the Hub can be read", key)
    if place:
        settings.put("path", place)
        settings.note(TRANSLATED, key, *LOCATION_KEYS)
    return place


def _hub_key(settings: Settings, name: str) -> str:
    """A Hub dataset's settings may also stand in a `huggingface` table."""
    return name if settings.text(name) else f"huggingface.{name}"


def _hub_folder(settings: Settings, config: Config, key: str) -> str:
    """SimpleTuner takes either a repository's name or a folder that has a copy of one."""
    source, revision, split = (_hub_key(settings, name) for name in ("dataset_name", "revision", "split"))
    name = settings.text(source)
    if Path(folder := config.locate(name)).is_dir():
        settings.note(TRANSLATED, f"{key}, the dataset's local copy", source, revision)
    elif REPOSITORY.fullmatch(name):
        folder = f"hf://datasets/{name}@{quote(settings.text(revision), safe='')}".removesuffix("@")
        settings.note(TRANSLATED, key, source, revision)
    else:
        settings.lose(source, "it is neither a folder nor OWNER/NAME on the Hub", key)
        settings.note(TRANSLATED, key, revision)
    if settings.text(split) in ("", "train"):
        settings.note(TRANSLATED, "the split that tunerd reads", split)
    else:
        settings.lose(split, f"only the train split is found by itself, so name this split's files in {folder}", key)
    if settings.text(column := _hub_key(settings, "image_column")) == "image":
        settings.note(TRANSLATED, "the column that tunerd finds by itself", column)
    else:
        settings.copy({column: "image_column"})
    return folder
