"""Finds and downloads the files of `validation.scorer`. Does not import torch."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.models.repositories import Repository, find_repository
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.allowed import AllowedPaths

KEY = "validation.scorer"
CONFIG, PROCESSOR_CONFIGS = "config.json", ("preprocessor_config.json", "processor_config.json")
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD = re.compile(r"model-\d+-of-(\d+)\.safetensors")
# With these keys, a config makes transformers run other code, or read other files.
FOREIGN_KEYS = re.compile(
    r'"(auto_map|quantization_config|transformers_weights|backbone|_?attn_implementation)": (?!null|"\w+")'
)


def unusable(path: str, why: str) -> ProblemError:
    fix = "Give a transformers image model with safetensors weights, such as facebook/dinov2-small."
    return refusal("SCORER_UNUSABLE", f"{path} cannot score images: {why}.", fix, field=KEY)


def fetch_scorer_configs(path: str, allowed: AllowedPaths) -> Path:
    """Checks that all of the scorer's files are there, and returns its folder. Downloads no weights."""
    repository = find_repository(path, KEY, allowed, offline=False)
    for name in _weight_files(repository):
        if repository.folder:
            replace(repository, file=name).header()
    return _fetch_configs(repository)


def fetch_scorer(path: str, allowed: AllowedPaths, reporter: Reporter) -> list[Path]:
    """Returns the weights' files. Contacts the Hub only if some file is not on disk."""
    with suppress(ProblemError):
        return _fetch_all(find_repository(path, KEY, allowed, offline=True), reporter)
    return _fetch_all(find_repository(path, KEY, allowed, offline=False), reporter)


def _fetch_all(repository: Repository, reporter: Reporter) -> list[Path]:
    names = _weight_files(repository)
    _fetch_configs(repository)
    return [repository.fetch(name, lambda done: reporter.idle()) for name in names]


def _weight_files(repository: Repository) -> list[str]:
    names = repository.sizes
    shards = sorted(name for name in names if SHARD.fullmatch(name))
    has_all_shards = INDEX in names and any(name.endswith(f"-of-{len(shards):05d}.safetensors") for name in shards)
    needs = {
        CONFIG: CONFIG in names,
        PROCESSOR_CONFIGS[0]: any(name in names for name in PROCESSOR_CONFIGS),
        WEIGHTS: WEIGHTS in names or has_all_shards,
    }
    if missing := [name for name, is_there in needs.items() if not is_there]:
        raise repository.outage or unusable(repository.path, f"it has no {' and no '.join(missing)}")
    return [WEIGHTS] if WEIGHTS in names else shards


def _fetch_configs(repository: Repository) -> Path:
    for name in (name for name in (CONFIG, *PROCESSOR_CONFIGS, INDEX) if name in repository.sizes):
        try:
            config = json.loads(repository.fetch(name).read_bytes())
            shards = config["weight_map"].values() if name == INDEX else ()
            names_other_files = not all(map(SHARD.fullmatch, shards))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise unusable(repository.path, f"its {name} is damaged") from error
        if names_other_files or FOREIGN_KEYS.search(json.dumps(config)):
            raise unusable(repository.path, f"its {name} refers to code or files outside the model")
    return repository.fetch(CONFIG).parent
