"""Fills the cache with all of node 0's processes. The other nodes may be unable to read the datasets."""

import math
import os
import shutil
import time
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import torch
from torch import distributed

from tunerd_proto.internal import CacheOwner, Encode, Job, PlanWindow, Prune, RankCommand, Window
from tunerd_trainer.core.journal import spans, texts_in, total_steps
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.core.windows import (
    UNLIMITED,
    WINDOWS_IN_CACHE,
    free_bytes,
    is_encoded,
    is_windowed,
    max_window_steps,
    next_to_encode,
    step_too_large,
)
from tunerd_trainer.data.cache_use import encoding_bytes, shard_copies_folder
from tunerd_trainer.engine.ranks import Ranks
from tunerd_trainer.hardware.machine import claim_device
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.run import stages
from tunerd_trainer.run.pruning import prune
from tunerd_trainer.run.window_planning import missing_entries


def encode_ahead(job: Job, step: int, cache_limit: float, reporter: Reporter, ranks: Ranks) -> None:
    """Encodes the prompts, and every sample from `step` on if they fit. Otherwise it leaves them to windows."""
    journal = job.recipe.journal
    for change, steps in spans(journal, step, total_steps(job.recipe)) if cache_limit < math.inf else ():
        if steps and not is_windowed(journal, change.revision):
            request = PlanWindow(from_step=steps.start, until_step=steps.stop, room_bytes=int(cache_limit))
            missing = (found := missing_entries(job, request, reporter)).image_bytes + found.text_bytes
            if missing > cache_limit or _make_room(job, step, cache_limit, missing, reporter) < missing:
                journal.windows[change.revision.number].Clear()
    _encode_on_main(job, Encode(from_step=step, prompts=texts_in(job.recipe.spec.validation)), reporter, ranks)


def encode_window(job: Job, step: int, earlier: int, cache_limit: float, reporter: Reporter, ranks: Ranks) -> None:
    """Encodes the window from `step` on, if that step needs one. `earlier` counts the windows before it."""
    journal = job.recipe.journal
    if is_encoded(journal, step) or not (found := next_to_encode(job.recipe, step)):
        return
    change, steps = found[0], found[1][: max_window_steps(job.recipe.spec, earlier)]
    stop = _plan(job, steps, cache_limit, reporter)
    _encode_on_main(job, Encode(from_step=step, until_step=stop, drop_first=True), reporter, ranks)
    window = Window(start=step - change.step, stop=stop - change.step, ready=stop - change.step)
    journal.windows[change.revision.number].CopyFrom(window)
    journal.hands_over = True


def encode_on_follower(job: Job, ranks: Ranks, device: str) -> None:
    job.device, job.encode.share = device, ranks.rank
    if job.encode.share < job.encode.shares:
        claim_device(torch.device(device), job.recipe.spec)
        with suppress(ProblemError):
            stages.encode(job, job.encode, Reporter())
    distributed.barrier(ranks.commands)


def _encode_on_main(job: Job, wanted: Encode, reporter: Reporter, ranks: Ranks) -> None:
    """Ends with a pass over all shares. It redoes what another rank failed at, so rank 0 raises every problem."""
    if ranks.world_size > 1:
        shared = deepcopy(job)
        shared.encode.CopyFrom(wanted)
        shared.encode.shares = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        ranks.broadcast_command(RankCommand(encode=shared))
        stages.encode(job, shared.encode, reporter)
        distributed.barrier(ranks.commands)
    stages.encode(job, wanted, reporter)


def _plan(job: Job, steps: range, limit: float, reporter: Reporter) -> int:
    """Returns the step after the window's last. If no step fits beside the copies of past shards, those go."""
    request = PlanWindow(from_step=steps.start, until_step=steps.stop, room_bytes=UNLIMITED)
    for share in ((WINDOWS_IN_CACHE - 1) / WINDOWS_IN_CACHE, 1):
        if limit < math.inf:
            request.room_bytes = _make_room(job, steps.start, limit, int(share * limit), reporter)
        if not (planned := stages.plan_window(job, request, reporter)).needed_bytes:
            return planned.until_step
        shutil.rmtree(shard_copies_folder(Path(job.cache_folder), job.run_folder), ignore_errors=True)
    raise ProblemError([step_too_large(planned.needed_bytes)])


def _make_room(job: Job, step: int, limit: float, wanted: int, reporter: Reporter) -> int:
    """Prunes what this run does not need. Returns how much of `wanted` is then free."""
    now = time.time_ns()
    owner = CacheOwner(cache_folder=job.cache_folder, runs_folder=os.devnull, spare_after=now, uploading_since=now)
    owner.users.add(recipe=job.recipe, run_folder=job.run_folder, from_step=step, training_step=step)
    (usage,) = prune(Prune(owners=[owner], target_bytes=int(limit) - wanted), reporter).usages
    entries = encoding_bytes(usage.parts)
    return int(min(wanted, free_bytes(limit, entries, sum(part.size_bytes for part in usage.parts) - entries)))
