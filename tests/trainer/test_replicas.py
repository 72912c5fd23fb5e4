"""Two real processes sum their gradients in chunks while the backward pass still runs."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
from torch import distributed, nn

from tunerd_trainer.core.buckets import Shape
from tunerd_trainer.engine import passes, replicas
from tunerd_trainer.engine.passes import BackwardError, DoesNotFitError
from tunerd_trainer.engine.ranks import Ranks
from tunerd_trainer.models.modules import Modules

SHARES = ([1.0, 2.0, 3.0], [4.0])
FAULTS = (None, DoesNotFitError(Shape(8, 8, 5), 2), BackwardError("not aligned"), None)


def layers():
    """Each weight fills a chunk. The last layer is never used."""
    torch.manual_seed(0)
    return Modules({"transformer": nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(7)))})


def backward(modules, values, midway=lambda gradient: None):
    for value in values:
        hidden = modules.denoiser[:2](torch.full((1, 4), value))
        hidden.register_hook(midway)
        modules.denoiser[2:6](hidden).square().sum().backward()
    return torch.tensor(float(sum(values)))


def steps_of(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), 2, rank)
    with patch.object(replicas, "CHUNK_BYTES", 64):
        distribution = replicas.Replicas(modules := layers(), Ranks(rank, 2))
    outcomes = []
    for fault in FAULTS:
        modules.zero_grad()
        sent_midway = []

        def midway(gradient, fault=fault, sent_midway=sent_midway):
            sent_midway.append(all_reduce.call_count)
            if fault and rank == 1:
                raise fault

        with patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as all_reduce:
            try:
                loss = distribution.gradient(lambda values: backward(modules, values, midway), SHARES[rank])
                outcomes.append((loss.item(), sent_midway, [each.tolist() for each in distribution.gradients()]))
            except (DoesNotFitError, BackwardError) as error:
                outcomes.append(type(error))
    return outcomes


@pytest.mark.slow
def test_chunks_leave_during_the_last_backward_pass_and_a_fault_in_one_process_reaches_both(tmp_path):
    backward(alone := layers(), [*SHARES[0], *SHARES[1]])
    expected = [each.grad for each in alone.parameters()][:6]

    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(steps_of, (0, 1), [tmp_path / "store"] * 2))

    for (first, *faults, last), sent in zip(results, ([0, 0, 5], [5]), strict=True):
        assert faults == [DoesNotFitError, BackwardError]
        assert first == last
        assert first[:2] == (10, sent)
        torch.testing.assert_close(list(map(torch.tensor, first[2])), expected)


@pytest.mark.parametrize(
    "error", [distributed.DistBackendError("a peer is gone"), torch.AcceleratorError("illegal access")]
)
def test_a_lost_peer_or_device_is_not_taken_for_a_fault_of_compiled_code(error):
    def fail(gradient):
        raise error

    (loss := torch.ones((), requires_grad=True).sin()).register_hook(fail)

    with pytest.raises(type(error)):
        passes._backward(loss)
