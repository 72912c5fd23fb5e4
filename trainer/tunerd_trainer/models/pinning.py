"""Pins a base model: downloads its files and records their SHA-256 digests."""

from collections.abc import Collection
from copy import deepcopy
from functools import partial
from pathlib import Path

from tunerd_proto.internal import PinnedModel, Recipe
from tunerd_proto.v1 import RunSpec
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.models.digests import bytes_to_hash, digests_of
from tunerd_trainer.models.layout import LORA_FILES, Layout
from tunerd_trainer.models.pipeline_files import read_layout, require_own_shards
from tunerd_trainer.models.repositories import remove_abandoned_downloads
from tunerd_trainer.models.sources import ModelSource, find_model
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.allowed import ANYWHERE, AllowedPaths

QUICKLY_HASHED_BYTES = 2**28


def pin_model(
    spec: RunSpec,
    cache: Path,
    reporter: Reporter,
    earlier: PinnedModel | None = None,
    allowed: AllowedPaths = ANYWHERE,
) -> PinnedModel:
    """Downloads the missing files. A model pinned `earlier` must still have the same bytes."""
    if earlier and all(path_in(earlier, name).is_file() for name in earlier.files):
        model, layout = deepcopy(earlier), layout_of(earlier)
    else:
        source = find_model(spec, allowed, chosen=earlier.files if earlier else ())
        _download(source, reporter)
        model, layout = source.pinned(source.layout.files, {}), source.layout
    require_own_shards(spec.model.path, partial(path_in, model), layout)
    digests = digests_of((path_in(model, name) for name in layout.files), cache, reporter)
    model.files.update({name: digests[path_in(model, name)] for name in layout.files})
    if earlier and (changed := [name for name in earlier.files if model.files.get(name) != earlier.files[name]]):
        raise _changed(spec, earlier, changed)
    return model


def require_unchanged(recipe: Recipe, names: Collection[str], cache: Path, reporter: Reporter) -> None:
    """Raises MODEL_CHANGED if any of these model files differs from when the run began."""
    model = recipe.model
    digests = digests_of(filter(Path.is_file, (path_in(model, name) for name in names)), cache, reporter)
    if changed := [name for name in names if digests.get(path_in(model, name)) != model.files[name]]:
        raise _changed(recipe.spec, model, changed)


def is_quick_to_pin(recipe: Recipe, cache: Path, allowed: AllowedPaths) -> bool:
    """True if there is nothing to download and little to hash. Does not contact the Hub."""
    try:
        if recipe.model.files:
            paths = [path_in(recipe.model, name) for name in recipe.model.files]
        else:
            source = find_model(recipe.spec, allowed, offline=True)
            paths = [source.fetch(name) for name in source.layout.files]
        return bytes_to_hash(paths, cache) <= QUICKLY_HASHED_BYTES
    except (ProblemError, OSError):
        return False


def path_in(model: PinnedModel, name: str) -> Path:
    return Path(model.places.get(name) or Path(model.folder, name))


def has_configs(model: PinnedModel) -> bool:
    """False before the model is pinned, and once the Hub's cache has lost it, as on the machine of a restore."""
    return bool(model.files) and all(path_in(model, name).is_file() for name in model.files if name.endswith(".json"))


def layout_of(model: PinnedModel) -> Layout:
    return read_layout(model.folder, model.files, partial(path_in, model), experts=model.experts)


def _changed(spec: RunSpec, model: PinnedModel, names: list[str]) -> ProblemError:
    files = ", ".join(dict.fromkeys(model.places.get(name, name) for name in sorted(names)))
    key = next((key for key, aliases in LORA_FILES.items() if set(names) <= set(aliases)), "model.path")
    reason = f"These files of {spec.model.path if key == 'model.path' else key} changed since the run began: {files}."
    return refusal("MODEL_CHANGED", reason, "Put the original files back, or start a new run.", field=key)


def _download(source: ModelSource, reporter: Reporter) -> None:
    places = (source.files[name] for name in source.layout.files)
    remote = {(repository.path, name): repository for repository, name in places if not repository.folder}
    total, done, shown = sum(repository.sizes[name] for (_, name), repository in remote.items()), 0, 0

    def on_bytes(file_bytes: int) -> None:
        nonlocal shown
        shown = min(max(shown, done + file_bytes), total)  # Some transfers have two counters, one behind the other.
        if total:
            reporter.progress("download", shown, total)

    for (_, name), repository in remote.items():
        remove_abandoned_downloads(repository)
        repository.fetch(name, on_bytes)
        done += repository.sizes[name]
    on_bytes(0)
