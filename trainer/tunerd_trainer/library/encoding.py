"""Fills the cache with all of node 0's processes. The other nodes may be unable to read the datasets."""

import os
from contextlib import suppress
from copy import deepcopy

import torch
from torch import distributed

from tunerd_proto.internal import Encode, Job, RankCommand
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.engine.ranks import Ranks
from tunerd_trainer.hardware.machine import claim_device
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.run import stages


def encode_on_main(job: Job, wanted: Encode, reporter: Reporter, ranks: Ranks) -> None:
    """Ends with a pass over all shares. It redoes what another rank failed at, so rank 0 raises every problem."""
    if ranks.world_size > 1:
        shared = deepcopy(job)
        shared.encode.CopyFrom(wanted)
        shared.encode.shares = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        ranks.broadcast_command(RankCommand(encode=shared))
        stages.encode(job, shared.encode, reporter)
        distributed.barrier(ranks.commands)
    stages.encode(job, wanted, reporter)


def encode_on_follower(ranks: Ranks, device: str) -> None:
    job = ranks.receive_command().encode
    job.device, job.encode.share = device, ranks.rank
    if job.encode.share < job.encode.shares:
        claim_device(torch.device(device), job.recipe.spec)
        with suppress(ProblemError):
            stages.encode(job, job.encode, Reporter())
    distributed.barrier(ranks.commands)
