"""Measures the cache, and removes the entries that no run needs."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tunerd_proto.dataset_files import paths_of
from tunerd_proto.internal import CacheUser, Prune
from tunerd_proto.v1 import CachePart, CacheUsage
from tunerd_trainer.core.files import PARTIAL_SUFFIX
from tunerd_trainer.core.journal import prompts_of
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.cache import Cache, has_control
from tunerd_trainer.data.cache_use import GRACE_NANOSECONDS, LATENTS, SCANS, TEXTS, cache_lock
from tunerd_trainer.models.pinning import layout_of
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.revisions import remaining_views
from tunerd_trainer.run.validation.inputs import PromptImages
from tunerd_trainer.storage import uploads
from tunerd_trainer.storage.paths import Storage

KINDS, OTHER = (LATENTS, TEXTS, uploads.KIND, SCANS), "other"
# Matches a cache entry, complete or being written. Any other file is not ours, and is never removed.
ENTRY = re.compile(
    rf"(?P<kind>{'|'.join(KINDS)})/(?P<start>[0-9a-f]{{2}})/\.?(?P=start)[0-9a-f]{{62}}(\.\w{{8}}\.partial)?"
)


class CachedFile(NamedTuple):
    used: int
    size: int
    kind: str
    path: str


def prune(request: Prune, cache: Path, reporter: Reporter) -> CacheUsage:
    """Removes the least recently used files first. Skips finding the needed ones if the target is already met."""
    files = sorted(_cached_files(cache, reporter))
    excess = sum(file.size for file in files) - request.target_bytes if request.HasField("target_bytes") else 0
    users = request.users if excess > 0 or not request.HasField("target_bytes") else ()
    usage, needed = CacheUsage(), set[str]()
    for user in users:
        try:
            needed.update(path.name for path in _needed_paths(user, cache, reporter))
        except ProblemError as error:
            run_id = Path(user.run_folder).name
            reason = f"No latents or embeddings are pruned. Run {run_id} cannot be read: {error.problems[0].reason}"
            fix = f"Restore the run's files, or delete the run with: tunerd delete {run_id}"
            usage.warnings.add(code="CACHE_IN_DOUBT", reason=reason, fix=fix)
    kept_kinds = (OTHER, LATENTS, TEXTS) if usage.warnings else (OTHER,)
    grace = request.uploading_since - GRACE_NANOSECONDS
    parts = {kind: CachePart(kind=kind) for kind in (*KINDS, OTHER)}
    for file in reporter.track("prune", files):
        has_grace = file.kind == uploads.KIND or file.path.endswith(PARTIAL_SUFFIX)
        spare_after = min(request.spare_after, grace) if has_grace else request.spare_after
        stays = file.kind in kept_kinds or file.used >= spare_after or file.path.rpartition("/")[2] in needed
        if not stays and usage.removed_bytes < excess and _remove_unless_used(file, cache):
            usage.removed_bytes += file.size
        else:
            parts[file.kind].files += 1
            parts[file.kind].size_bytes += file.size
            parts[file.kind].needed_bytes += file.size if stays else 0
    usage.parts.extend(parts.values())
    return usage


def _cached_files(cache: Path, reporter: Reporter) -> Iterator[CachedFile]:
    for folder, _, names in os.walk(cache):
        reporter.idle()
        within = Path(folder).relative_to(cache).as_posix()
        for name in names:
            with suppress(FileNotFoundError):
                stat, entry = os.lstat(path := f"{folder}/{name}"), ENTRY.fullmatch(f"{within}/{name}")
                yield CachedFile(stat.st_mtime_ns, stat.st_size, entry["kind"] if entry else OTHER, path)


def _needed_paths(user: CacheUser, cache: Path, reporter: Reporter) -> Iterator[Path]:
    recipe = user.recipe
    scanned = (dataset for change in recipe.journal.changes for dataset in change.revision.datasets)
    datasets = (*recipe.spec.datasets, *recipe.spec.validation.datasets, *scanned, *user.coming)
    edited = (path for edit in recipe.spec.validation.edits for path in edit.references)
    for path in {*(path for dataset in datasets for path in paths_of(dataset).values()), *edited}:
        if path.startswith(uploads.SCHEME):
            with suppress(ProblemError):  # The upload was already removed.
                yield from uploads.Uploads(cache).stored_for(path)
    if not recipe.model.files:
        return
    entries, folder = Cache.of(cache, recipe), RunFolder(Path(user.run_folder))
    for prompt in PromptImages(recipe, folder, layout_of(recipe.model), Storage(cache)).to_encode(prompts_of(recipe)):
        yield from (entries.text(*prompt), entries.prompt(*prompt))
    for view in remaining_views(recipe, folder, user.from_step):
        yield from (*map(entries.image, view.crops()), *(entries.text(*each) for each in entries.prompts_for(view)))
        if has_control(view):
            yield entries.format_1_entry(view)
    reporter.idle()


def _remove_unless_used(file: CachedFile, cache: Path) -> bool:
    with cache_lock(cache, to_remove=True), suppress(FileNotFoundError):
        if (path := Path(file.path)).lstat().st_mtime_ns != file.used:
            return False
        path.unlink()
    return True
