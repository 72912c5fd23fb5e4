"""Measures the tenants' caches and runs, and removes the cache entries that no run needs."""

import heapq
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CachedRepoInfo, scan_cache_dir

from tunerd_proto.internal import CacheOwner, CacheUser, Prune, Pruned
from tunerd_proto.v1 import CachePart, CacheUsage
from tunerd_trainer.core.files import PARTIAL_SUFFIX
from tunerd_trainer.core.journal import prompts_of
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.cache import Cache, has_control
from tunerd_trainer.data.cache_use import (
    GRACE_NANOSECONDS,
    LATENTS,
    MODELS,
    SCANS,
    SHARDS,
    TENANT_PREFIX,
    TEXTS,
    cache_lock,
    shard_copies_folder,
    uploads_of,
)
from tunerd_trainer.models.pinning import layout_of
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.revisions import remaining_views, window_views
from tunerd_trainer.run.validation.inputs import PromptImages
from tunerd_trainer.storage import uploads
from tunerd_trainer.storage.paths import Storage

KINDS, OTHER = (LATENTS, TEXTS, uploads.KIND, SCANS), "other"
# Matches a cache entry, complete or being written. Any other file is not ours, and is never removed.
ENTRY = re.compile(
    rf"(?P<kind>{'|'.join(KINDS)})/(?P<start>[0-9a-f]{{2}})/\.?(?P=start)[0-9a-f]{{62}}(\.\w{{8}}\.partial)?"
)
SHARD_COPY = re.compile(rf"(?P<kind>{SHARDS})/[0-9a-f]{{16}}/\d+/\.?[0-9a-f]{{64}}(\.\w{{8}}\.partial)?")


class CachedFile(NamedTuple):
    """A model from the Hub counts as one file, whose path is its repository's id."""

    used: int
    size: int
    kind: str
    path: str

    @property
    def name(self) -> str:
        if self.kind == SHARDS:  # A run needs all of its copies, or none.
            return self.path.split("/")[-3]
        return self.path.casefold() if self.kind == MODELS else self.path.rpartition("/")[2]


def prune(request: Prune, reporter: Reporter) -> Pruned:
    """Removes the least recently used files first, whichever tenant they belong to."""
    caches = [_MeasuredCache(owner, reporter) for owner in request.owners]
    target = request.target_bytes if request.HasField("target_bytes") else math.inf
    excess = sum(cache.size for cache in caches) - target
    for cache in caches:
        if request.find_needed or excess > 0 or cache.excess > 0:
            cache.find_needed(reporter)
    oldest_first = heapq.merge(*(zip(cache.files, repeat(cache)) for cache in caches), key=lambda each: each[0])
    for file, cache in oldest_first:
        reporter.idle()
        excess -= cache.count_or_remove(file, daemon_needs_room=excess > 0)
    return Pruned(usages=[cache.usage() for cache in caches])


class _MeasuredCache:
    def __init__(self, owner: CacheOwner, reporter: Reporter) -> None:
        self._owner, self._folder = owner, Path(owner.cache_folder)
        self.files = sorted([*_cached_files(self._folder, reporter), *_cached_models(self._folder)])
        self._run_sizes = _run_sizes(Path(owner.runs_folder), reporter)
        self.size = sum(file.size for file in self.files)
        limit = owner.max_bytes if owner.HasField("max_bytes") else math.inf
        self.excess = self.size + sum(self._run_sizes.values()) - limit
        self._needed = {"/".join(path.casefold().split("/")[:2]) for path in owner.models}
        self._needed_bytes: dict[str, int] = {}
        self._usage, self._parts = CacheUsage(), {kind: CachePart(kind=kind) for kind in (*KINDS, OTHER)}

    def find_needed(self, reporter: Reporter) -> None:
        sizes = Counter[str]()
        for file in self.files:
            sizes[file.name] += file.size
        for user in self._owner.users:
            run_id = Path(user.run_folder).name
            try:
                names = {path.name for path in _needed_paths(user, self._folder, reporter)}
            except ProblemError as error:
                reason = f"No latents or embeddings are pruned. Run {run_id} cannot be read: {error.problems[0].reason}"
                fix = f"Restore the run's files, or delete the run with: tunerd delete {user.full_id}"
                self._usage.warnings.add(code="CACHE_IN_DOUBT", reason=reason, fix=fix)
            else:
                self._needed |= names
                self._needed_bytes[run_id] = sum(sizes.get(name, 0) for name in names)

    def count_or_remove(self, file: CachedFile, *, daemon_needs_room: bool) -> int:
        """Returns the bytes that were freed."""
        stays, needs_room = self._keeps(file), daemon_needs_room or self._usage.removed_bytes < self.excess
        if needs_room and not stays and _remove_unless_used(file, self._folder):
            self._usage.removed_bytes += file.size
            return file.size
        if file.kind not in self._parts:
            self._parts[file.kind] = CachePart(kind=file.kind)
        part = self._parts[file.kind]
        part.files += 1
        part.size_bytes += file.size
        part.needed_bytes += file.size if stays else 0
        return 0

    def usage(self) -> CacheUsage:
        self._usage.parts.extend(self._parts.values())
        for run_id, size in self._run_sizes.items():
            self._usage.runs.add(run_id=run_id, size_bytes=size, needed_cache_bytes=self._needed_bytes.get(run_id, 0))
        return self._usage

    def _keeps(self, file: CachedFile) -> bool:
        kept_kinds = (OTHER, LATENTS, TEXTS) if self._usage.warnings else (OTHER,)
        spare_after = self._owner.spare_after
        if file.kind in (uploads.KIND, MODELS) or (file.path.endswith(PARTIAL_SUFFIX) and file.kind != SHARDS):
            spare_after = min(spare_after, self._owner.uploading_since - GRACE_NANOSECONDS)
        return file.kind in kept_kinds or file.used >= spare_after or file.name in self._needed


def _cached_files(cache: Path, reporter: Reporter) -> Iterator[CachedFile]:
    for folder, subfolders, names in os.walk(cache):
        reporter.idle()
        if (within := Path(folder).relative_to(cache).as_posix()) == ".":
            subfolders[:] = [
                name for name in subfolders if not name.startswith(TENANT_PREFIX) and cache / name != _models_in(cache)
            ]
        for name in names:
            with suppress(FileNotFoundError):
                stat = os.lstat(path := f"{folder}/{name}")
                entry = ENTRY.fullmatch(f"{within}/{name}") or SHARD_COPY.fullmatch(f"{within}/{name}")
                yield CachedFile(stat.st_mtime_ns, stat.st_size, entry["kind"] if entry else OTHER, path)


def _models_in(cache: Path) -> Path | None:
    """The admin's models are in HF_HOME, which other programs share, so tunerd leaves them alone."""
    return cache / MODELS if cache.name.startswith(TENANT_PREFIX) and (cache / MODELS).is_dir() else None


def _cached_models(cache: Path) -> Iterator[CachedFile]:
    for repo in scan_cache_dir(folder).repos if (folder := _models_in(cache)) else ():
        yield CachedFile(_last_use(repo), repo.size_on_disk, MODELS, repo.repo_id)


def _last_use(repo: CachedRepoInfo) -> int:
    """Each check of a spec that names the repository marks its folder."""
    return max(int(repo.last_modified * 1e9), repo.repo_path.stat().st_mtime_ns)


def _run_sizes(runs: Path, reporter: Reporter) -> dict[str, int]:
    """A checkpoint that a run shares with its parent through hard links counts once."""
    sizes, seen = {}, set[int]()
    for run in sorted(run for run in runs.glob("*/") if not run.name.startswith((".", TENANT_PREFIX))):
        sizes[run.name] = 0
        for folder, _, names in os.walk(run):
            reporter.idle()
            for name in names:
                with suppress(FileNotFoundError):
                    if (stat := os.lstat(f"{folder}/{name}")).st_ino not in seen:
                        seen.add(stat.st_ino)
                        sizes[run.name] += stat.st_size
    return sizes


def _needed_paths(user: CacheUser, cache: Path, reporter: Reporter) -> Iterator[Path]:
    recipe = user.recipe
    yield from uploads_of(recipe, user.coming, cache)
    if user.only_uploads or not recipe.model.files:
        return
    entries, folder = Cache.of(cache, recipe), RunFolder(Path(user.run_folder))
    for prompt in PromptImages(recipe, folder, layout_of(recipe.model), Storage(cache)).to_encode(prompts_of(recipe)):
        yield from (entries.text(*prompt), entries.prompt(*prompt))
    views = remaining_views(recipe, folder, user.from_step, Reporter())
    if user.HasField("training_step"):
        yield shard_copies_folder(cache, user.run_folder)
        # The step before, since the final weights are checked on one of its images.
        views = chain(views, window_views(recipe, folder, max(user.training_step - 1, recipe.first_step)))
    for view in views:
        reporter.idle()
        yield from (*map(entries.image, view.crops()), *(entries.text(*each) for each in entries.prompts_for(view)))
        if has_control(view):
            yield entries.format_1_entry(view)


def _remove_unless_used(file: CachedFile, cache: Path) -> bool:
    if file.kind == MODELS:
        return _remove_model(file, cache)
    with cache_lock(cache, to_remove=True), suppress(FileNotFoundError):
        if (path := Path(file.path)).lstat().st_mtime_ns != file.used:
            return False
        path.unlink()
    return True


def _remove_model(model: CachedFile, cache: Path) -> bool:
    found = scan_cache_dir(cache / MODELS)
    unused = (repo for repo in found.repos if (repo.repo_id, _last_use(repo)) == (model.path, model.used))
    only = replace(found, repos=frozenset(unused))
    only.delete_revisions(*(revision.commit_hash for repo in only.repos for revision in repo.revisions)).execute()
    return bool(only.repos)
