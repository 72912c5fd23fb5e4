"""The order of copies and compute on a GPU's two streams, which a CPU can only record."""

from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.support.steps import prepare_run
from tunerd_trainer.core.choices import pinned_bytes
from tunerd_trainer.engine import passes
from tunerd_trainer.engine.setup import set_up
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.library.recipe_file import saved_recipe
from tunerd_trainer.models.modules import blocks_of

BLOCKS, WIDTH = 8, 32


class Stream:
    """An event is a vector clock: how many operations of each stream are sure to have ended by then."""

    def __init__(self):
        self.clock = {self: 0}

    def record_event(self):
        return dict(self.clock)

    def wait_event(self, event):
        self.clock |= {stream: max(count, self.clock.get(stream, 0)) for stream, count in event.items()}

    def wait_stream(self, other):
        self.wait_event(other.clock)


class TwoStreams(TorchDispatchMode):
    """Fails if a copy and a product could touch the same memory at once, and counts the products beside each copy."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.compute = self.current = Stream()
        self.last_use, self.copies = {}, []
        monkeypatch.setattr(torch.cpu, "Stream", lambda device: Stream())
        monkeypatch.setattr(torch.cpu, "current_stream", lambda device: self.current)
        monkeypatch.setattr(torch.cpu, "stream", self.on)

    @contextmanager
    def on(self, stream):
        self.current = stream
        yield
        self.current = self.compute

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        stream, is_copy = self.current, self.current is not self.compute
        if is_copy or operation.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            memory = args[0 if is_copy else -1].untyped_storage().data_ptr()
            other, count = self.last_use.get(memory, (stream, 0))
            assert stream.clock.get(other, 0) >= count, f"{operation} races with the other stream"
            stream.clock[stream] += 1
            self.last_use[memory] = (stream, stream.clock[stream])
            if is_copy:
                self.copies.append({"stream": stream, "number": stream.clock[stream], "beside": 0})
            for copy in () if is_copy else self.copies:
                copy["beside"] += stream.clock.get(copy["stream"], 0) < copy["number"]
        return operation(*args, **(kwargs or {}))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_q, self.to_out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens, first):
        """Like F Lite's blocks, it may hand an input on unchanged."""
        inner = self.to_q(tokens).tanh()
        first = inner if first is None else first
        return tokens + self.to_out(inner + first), first


def blocks_with(make_spec, *overrides):
    torch.manual_seed(0)
    model = nn.ModuleDict({"transformer_blocks": nn.ModuleList(Block() for _ in range(BLOCKS))}).requires_grad_(False)
    spec = make_spec("method=lora", "lora={rank: 4, alpha: 4, targets: [to_q]}", *overrides)
    return set_up(lambda *place: model, spec, Placement.of(spec, "cpu"), None).denoiser.transformer_blocks


def gradient_of(blocks, order, recomputed):
    inputs = torch.linspace(-9, 9, 5 * WIDTH).sin().view(5, WIDTH).requires_grad_()
    state = (inputs, None)
    for index in order:
        state = checkpoint(blocks[index], *state, use_reentrant=False) if index < recomputed else blocks[index](*state)
    return torch.autograd.grad(state[0].square().sum(), inputs)[0]


@pytest.mark.parametrize("recomputed", [0, 3, BLOCKS])
@pytest.mark.parametrize("offloaded", [3, 5, BLOCKS])
def test_each_block_is_copied_once_a_pass_while_another_computes(offloaded, recomputed, make_spec, monkeypatch):
    expected, streams = gradient_of(blocks_with(make_spec), range(BLOCKS), 0), TwoStreams(monkeypatch)
    blocks = blocks_with(make_spec, "model.offload=true", f"model.offloaded_blocks={offloaded}")

    with streams:
        gradient_of(blocks, range(BLOCKS), recomputed)
        streams.copies.clear()
        gradient = gradient_of(blocks, range(BLOCKS), recomputed)

    assert torch.equal(gradient, expected)
    assert len(streams.copies) == 2 * 2 * (
        offloaded - 2
    )  # Two passes and two layers. Each pass begins with two blocks.
    assert min(copy["beside"] for copy in streams.copies) >= 2
    on_device = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in blocks.buffers()}
    assert sum(on_device.values()) == (BLOCKS - offloaded + 2) * 2 * 4 * WIDTH**2


@pytest.mark.parametrize("order", [(0, 1, 2, 7, 3, 4, 5, 6), (6, 4, 2, 0), (3, 5, 3, 1, 3)])
def test_blocks_may_run_in_any_order(order, make_spec, monkeypatch):
    expected, streams = gradient_of(blocks_with(make_spec), order, 0), TwoStreams(monkeypatch)
    blocks = blocks_with(make_spec, "model.offload=true")

    with streams:
        assert all(torch.equal(gradient_of(blocks, order, 4), expected) for _ in range(2))


def test_a_run_that_still_does_not_fit_offloads_what_the_host_can_take_and_keeps_to_it(
    make_spec, tmp_path, monkeypatch
):
    spec = make_spec("microbatch_size=1", "model.quantization=nf4-bnb", family="chroma")
    events, weighted_loss, offloaded = [], passes.weighted_loss, []
    plain, tight = prepare_run(spec, tmp_path / "plain"), prepare_run(spec, tmp_path / "tight", events.append)
    plain.train()
    tight.spec.model.offload, tight.spec.model.offloaded_blocks = True, 1
    blocks = blocks_of(plain.load_state().modules, plain.model.layout.family.transformer_blocks)
    room = pinned_bytes(sum(each.nbytes for block in blocks for each in block.buffers())) - 1

    def with_less_memory_after_two_steps(modules, *arguments):
        loss = weighted_loss(modules, *arguments)
        offloaded.append(modules.offloader.count)
        if modules.offloader.count == 1 and any(event.step == 2 for event in events):
            raise torch.OutOfMemoryError
        return loss

    monkeypatch.setattr(passes, "weighted_loss", with_less_memory_after_two_steps)
    monkeypatch.setattr("tunerd_trainer.engine.oom_recovery.pinnable_bytes", lambda processes: room)
    tight.train()

    assert offloaded[-1] == len(blocks) - 1 > 1
    reliefs = [change.relief for change in saved_recipe(tight.folder).journal.changes if change.HasField("relief")]
    assert [each.offloaded_blocks for each in reliefs] == [0, offloaded[-1]]
    ours, theirs = (load_file(run.folder.checkpoint(4) / "weights.safetensors") for run in (tight, plain))
    assert all(map(torch.equal, ours.values(), theirs.values()))
