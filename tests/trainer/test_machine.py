import pytest
import torch

from tests.support.problems import problem_of
from tunerd_proto.v1.spec_pb2 import RunSpec
from tunerd_trainer.hardware.machine import claim_device, describe_machine, is_out_of_memory


def test_a_driver_that_is_too_old_is_named(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", init)

    problem = problem_of(describe_machine)

    assert (problem.code, "too old" in problem.reason, "older CUDA" in problem.fix) == ("CUDA_BROKEN", True, True)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", True),
        ("GET was unable to find an engine to execute this computation", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_cudnns_ways_to_run_out_of_memory_are_known(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected


@pytest.mark.parametrize(
    ("variable", "expands"), [("", True), ("PYTORCH_ALLOC_CONF", False), ("PYTORCH_CUDA_ALLOC_CONF", False)]
)
def test_a_cards_segments_expand_unless_the_user_has_set_the_allocator_up(variable, expands, monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setenv(variable or "ANOTHER", "max_split_size_mb:512")
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")

    claim_device(torch.device("cuda:0"), RunSpec())

    assert torch._C._accelerator_getAllocatorSettings() == f"expandable_segments:{expands}"
