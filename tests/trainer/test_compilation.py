import gc
import itertools
import shutil
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from tests.support.daemon import Daemon
from tests.support.data import write_images
from tests.support.steps import prepare_run
from tunerd_trainer.core.choices import QUANTIZATIONS
from tunerd_trainer.engine.ranks import SINGLE_PROCESS
from tunerd_trainer.engine.setup import set_up
from tunerd_trainer.engine.step import compute_gradient
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.library import train
from tunerd_trainer.models.compilation import CompiledBlocks
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.models.methods.assistant import add_assistant
from tunerd_trainer.models.methods.lora_files import Factors
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.run.training import load_step_runner

SHAPES = [(64, 64), (32, 128), (128, 32), (48, 84), (84, 48), (56, 72), (72, 56), (40, 104), (104, 40)]


@pytest.fixture(autouse=True)
def no_graphs():
    torch.compiler.reset()
    counters.clear()


@pytest.fixture
def fresh_daemon(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)  # torch sets it in this process.
    with closing(Daemon(tmp_path)) as daemon:
        yield daemon


def graphs():
    return counters["stats"]["unique_graphs"]


def gradient(state, batch):
    compute_gradient(state, batch)
    weights = state.parameters.values()  # Nothing reads the text that Qwen-Image's last block puts out.
    return torch.cat([(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in weights])


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "flux" else pytest.mark.full)
        for name, facts in FAMILIES.items()
        if facts.transformer_blocks
    ],
)
def test_compiled_blocks_give_the_same_gradient_and_no_bucket_needs_a_new_graph(family, make_spec, tmp_path):
    data = write_images(tmp_path / "data", SHAPES * 3)
    settings = (f"datasets=[{{path: {data}, resolution: 64}}]", "steps=14", "tf32=false", "gradient_checkpointing=1")
    prepared = prepare_run(make_spec(*settings, family=family), tmp_path)
    plain, shapes = prepared.load_state(), set()
    prepared.spec.compile = "always"
    with closing(
        load_step_runner(prepared.job, prepared.model, prepared.encoder, prepared.reporter, SINGLE_PROCESS)
    ) as steps:
        steps.warm_up()
    compiled, warm = steps.state, graphs()

    for step in range(14):
        batch = prepared.batch(step)
        shapes |= {each.targets.shape for each in batch}
        ours, theirs = gradient(compiled, batch), gradient(plain, batch)
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()

    print(f"{family}: {warm} graphs for {len(shapes)} shapes")
    assert len(shapes) >= (5 if family == "qwen-image-2.1" else 12)  # Its sides are multiples of 32.
    assert 0 < graphs() == warm <= 6


@pytest.mark.slow
def test_an_assistant_lora_on_only_a_later_block_is_not_lost_to_the_graph_of_an_earlier_one():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def forward(self, inputs):
            return self.layer(inputs)

    blocks, inputs = torch.nn.Sequential(Block(), Block()), torch.randn(3, 4)
    factors = Factors(down=torch.ones(1, 4), up=torch.ones(4, 1), magnitude=None)
    add_assistant(blocks, {"1.layer": factors}, torch.device("cpu"), torch.float32)
    expected = blocks(inputs)

    CompiledBlocks(blocks)

    torch.testing.assert_close(blocks(inputs), expected)


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.to_q, self.to_out = torch.nn.Linear(64, 192), torch.nn.Linear(192, 64)

    def forward(self, inputs):
        return inputs + self.to_out(self.to_q(inputs).tanh())


@pytest.mark.parametrize("quantization", ["none", *QUANTIZATIONS])
@pytest.mark.full_unless(quantization=["int8-quanto", "int8-w8a8"])
@pytest.mark.slow
def test_quantized_offloaded_and_recomputed_blocks_compile_and_keep_no_unpacked_weight(quantization, make_spec):
    lora = ("method=lora", "lora={rank: 4, alpha: 4, targets: [to_q]}")

    def loaded(*overrides):
        torch.manual_seed(0)
        model = torch.nn.ModuleDict({"transformer_blocks": torch.nn.ModuleList(Mlp() for _ in range(6))})
        spec = make_spec(f"model.quantization={quantization}", *lora, *overrides)
        modules = set_up(lambda *place: model.requires_grad_(False), spec, Placement.of(spec, "cpu"), None)
        return modules.denoiser.transformer_blocks

    def gradient_of(blocks, rows):
        tokens = inputs = torch.linspace(-9, 9, 2 * rows * 64).sin().view(2, rows, 64).requires_grad_()
        for index, block in enumerate(blocks):
            tokens = checkpoint(block, tokens, use_reentrant=False) if index < 2 else block(tokens)
        alive = (each for each in gc.get_objects() if type(each) is torch.Tensor)
        unpacked.append(sum(each.numel() == 64 * 192 and each.element_size() > 1 for each in alive))
        return torch.autograd.grad(tokens.square().sum(), inputs)[0]

    plain, blocks, unpacked = loaded(), loaded("model.offload=true", "model.offloaded_blocks=4"), []
    CompiledBlocks(blocks)

    for rows in (5, 40):
        ours, theirs = gradient_of(blocks, rows), gradient_of(plain, rows)
        assert (ours - theirs).norm() < (5e-3 if "w8a8" in quantization else 1e-5) * theirs.norm()
    assert 0 < graphs() <= 2
    assert quantization == "none" or unpacked[-2] == unpacked[-1]  # Between the passes, compiled and eager.


def broken(*arguments, **named):
    raise RuntimeError("not aligned")


@pytest.mark.parametrize(
    ("mode", "compiler"),
    [("auto", broken), ("always", broken), ("auto", lambda *arguments, **named: broken)],
    ids=["auto", "always", "its code fails"],
)
def test_when_compiling_fails_auto_goes_on_aloud_and_always_stops(mode, compiler, make_spec, tmp_path, monkeypatch):
    spec, events = make_spec("gradient_checkpointing=always"), []
    expected = load_file(train(spec, tmp_path / "plain") / "pytorch_lora_weights.safetensors")
    prepared = prepare_run(spec, tmp_path / "run", on_event=events.append)
    prepared.spec.compile = mode
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compiler)

    if mode == "always":
        with pytest.raises(ProblemError, match=r"cannot be compiled: .*not aligned.*compile=never"):
            prepared.train()
        return
    prepared.train()

    assert [event.warning.code for event in events if event.HasField("warning")] == ["COMPILE_FAILED"]
    weights = load_file(prepared.folder.checkpoint(4) / "weights.safetensors")
    assert all(map(torch.equal, weights.values(), expected.values()))


@pytest.mark.parametrize("mode", ["auto", "always"])
def test_when_a_compiled_backward_pass_fails_auto_redoes_the_step_uncompiled(mode, make_spec, tmp_path, monkeypatch):
    spec, events = make_spec("gradient_checkpointing=1", "microbatch_size=1"), []
    expected = load_file(train(spec, tmp_path / "plain") / "pytorch_lora_weights.safetensors")
    prepared = prepare_run(spec, tmp_path / "run", on_event=events.append)
    prepared.spec.compile = mode
    backward_passes = itertools.count()

    def with_a_backward_that_fails_later(forward, **options):
        def call(*inputs, **named):
            outputs = forward(*inputs, **named)
            outputs[-1].register_hook(lambda gradient: broken() if next(backward_passes) > 8 else None)
            return outputs

        return call

    monkeypatch.setattr(torch, "compile", with_a_backward_that_fails_later)

    if mode == "always":
        with pytest.raises(ProblemError, match=r"cannot be compiled: .*not aligned.*compile=never"):
            prepared.train()
        return
    prepared.train()

    kinds = [event.warning.code or event.step for event in events if event.warning.code or event.HasField("step_done")]
    assert kinds == [1, "COMPILE_FAILED", 2, 3, 4]
    weights = load_file(prepared.folder.checkpoint(4) / "weights.safetensors")
    assert all(map(torch.equal, weights.values(), expected.values()))


@pytest.mark.full
def test_a_full_pure_bf16_sdxl_run_trains_compiled_over_buckets_and_resumes_exactly(fresh_daemon, make_spec, tmp_path):
    daemon = fresh_daemon
    settings = (
        "objective={prediction: v, zero_terminal_snr: true}",
        f"datasets=[{{path: {write_images(tmp_path / 'data', SHAPES)}, resolution: 64}}]",
        *("method=full", "precision=pure-bf16", "optimizer.name=adamw-bf16", "gradient_checkpointing=always"),
        *("steps=40", "batch_size=1", "validation={prompts: [a fox], every: 10, inference_steps: 2}"),
    )
    eager, whole = (
        daemon.client.start(make_spec(*settings, f"compile={mode}", family="sdxl")) for mode in ("never", "always")
    )
    compiled = daemon.weights(whole)
    eager.wait()
    shutil.rmtree(daemon.state / "cache" / "compiled")  # So that the next run compiles afresh.

    run = daemon.client.start(make_spec(*settings, "compile=always", family="sdxl"))
    run.wait(step=3)
    run.pause()
    run.resume()

    assert daemon.weights(run) == compiled != daemon.weights(eager)
    ours, theirs = (
        [event.step_done.loss for event in each.watch() if event.HasField("step_done")] for each in (run, eager)
    )
    assert ours == pytest.approx(theirs, rel=0.05)
    assert not [event for event in run.watch() if event.HasField("warning")]
    assert run.status().revisions[0].buckets >= 7
