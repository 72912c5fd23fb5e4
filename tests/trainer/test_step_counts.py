"""What a step does at full size, counted on fake tensors, and the time that is predicted from it."""

from collections import Counter

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.full_sizes import full_size_configs
from tests.support.steps import prepare_run
from tunerd.cli.formats import check_report
from tunerd_proto.v1 import Device
from tunerd_trainer.engine.step import compute_gradient
from tunerd_trainer.handshake import dry_run as dry_running
from tunerd_trainer.handshake.check import check_rules
from tunerd_trainer.handshake.memory_timeline import RealIndices
from tunerd_trainer.handshake.result import check_result
from tunerd_trainer.handshake.work_counter import WorkCounter
from tunerd_trainer.hardware.known_devices import ASSUMABLE, MACS, assumed_machine, cuda_device
from tunerd_trainer.hardware.machine import describe_machine
from tunerd_trainer.hardware.rates import rates_of
from tunerd_trainer.models.weight_formats import PACKERS

WIDTH, IMAGE_TOKENS, TEXT_TOKENS = 3072, 4096, 512
BLOCKS = {"flux": 57, "qwen-image": 60}


class Watched(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation is torch.ops.tunerd.matmul_8bit.default:
            self.counts["8-bit flops"] += 2 * args[0].numel() * result.shape[1]
        self.counts["waits"] += operation in (
            torch.ops.aten._local_scalar_dense.default,
            torch.ops.aten.nonzero.default,
        )
        return result


@pytest.fixture
def full_size(models, make_spec, tmp_path):
    def checked(family, card, *overrides):
        model = tmp_path / family
        model = model if model.exists() else full_size_configs(family, models[family], model)
        settings = (f"model={{path: {model}}}", "device=cuda", "precision=auto", "datasets[0].resolution=1024x1024")
        spec = make_spec(*settings, "batch_size=1", "deterministic=false", *overrides, family=family)
        return check_rules(spec, assumed_machine(card, describe_machine()))

    return checked


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "quantization", "max_gigabytes", "max_kernels"),
    [
        ("flux", "none", 660, 14_500),
        pytest.param("flux", "int8-w8a8", 1580, 26_800, marks=pytest.mark.full),
        pytest.param("qwen-image", "none", 575, 20_800, marks=pytest.mark.full),
        pytest.param("qwen-image", "int8-w8a8", 1600, 41_700, marks=pytest.mark.full),
    ],
)
def test_a_full_size_step_does_the_products_it_must_and_little_else(
    family, quantization, max_gigabytes, max_kernels, full_size, monkeypatch
):
    monkeypatch.setattr(dry_running, "_pretend_packer", PACKERS.get)
    counter = dry_running._Counter(full_size(family, "h200", f"model.quantization={quantization}").recipe)

    with FakeTensorMode(allow_non_fake_inputs=True), RealIndices():
        counts = counter.counts()
        with Watched() as watched:
            forward, backward = counts.work(0, 1)

    total, tokens = forward.plus(backward), IMAGE_TOKENS + TEXT_TOKENS
    print(f"{family} {quantization}: {total} {dict(watched.counts)}")
    # Each token meets 12 squares of the width in a block, in each pass: 4 in attention, and 8 in the MLP.
    products = 2 * BLOCKS[family] * 2 * 12 * WIDTH**2 * tokens
    attention = BLOCKS[family] * (2 + 5) * 2 * WIDTH * tokens**2
    in_8_bits = watched.counts["8-bit flops"]
    assert (in_8_bits if quantization != "none" else total.frozen_flops) == pytest.approx(products, rel=0.01)
    assert total.frozen_flops + in_8_bits < 1.01 * products
    assert attention < total.other_flops < attention + 0.04 * products  # The rest is the adapter's.
    assert total.elementwise_bytes < max_gigabytes * 1e9
    assert total.kernels < max_kernels
    assert not watched.counts["waits"]


@pytest.mark.parametrize("recomputed", ["never", "always"])
def test_the_dry_run_counts_the_work_of_a_real_step(recomputed, make_spec, tmp_path):
    settings = ("datasets[0].resolution=32x32", f"gradient_checkpointing={recomputed}")
    prepared = prepare_run(make_spec(*settings, "batch_size=1", family="flux"), tmp_path)
    counter, state, batch = dry_running._Counter(prepared.recipe), prepared.load_state(), prepared.batch()
    with WorkCounter(counter._frozen_shapes) as real:
        compute_gradient(state, batch)

    with FakeTensorMode(allow_non_fake_inputs=True), RealIndices():
        counted = counter.counts().work(state.recomputed_blocks, 1)

    for fake_pass, real_pass in zip(counted, real.work, strict=True):
        assert vars(fake_pass) == pytest.approx(vars(real_pass), rel=0.05)


def test_the_counter_agrees_with_the_formulas():
    layer, tokens = torch.nn.Linear(32, 48).requires_grad_(False), torch.zeros(1, 2, 10, 32, requires_grad=True)

    with WorkCounter([(48, 32)]) as counter:
        hidden = layer(tokens)
        outputs = torch.nn.functional.scaled_dot_product_attention(hidden, hidden, hidden).sin()
        torch.autograd.grad(outputs, tokens, outputs.detach())

    forward, backward = counter.work
    assert (forward.frozen_flops, backward.frozen_flops) == (2 * 20 * 32 * 48,) * 2
    assert (forward.other_flops, backward.other_flops) == (2 * 2 * 2 * 10 * 10 * 48, 5 * 2 * 2 * 10 * 10 * 48)
    assert (forward.kernels, forward.elementwise_bytes) == (3, 2 * outputs.nbytes)


@pytest.mark.full
def test_check_estimates_the_time_and_suggests_8_bit_products_only_where_they_pay(full_size):
    def result(card, *overrides):
        checked = full_size("qwen-image", card, "steps=3000", "model.max_text_tokens=128", *overrides)
        return check_result(checked, dry_running.dry_run(checked.recipe, checked.machine), None)

    large, small = (
        result("h100", "gradient_checkpointing=always", "compile=never"),
        result("rtx4090", "model.offload=true"),
    )

    print(large.estimate.step_seconds, small.estimate.step_seconds, small.suggestions)
    assert 1.20 / 2 < large.estimate.step_seconds < 1.20  # What SimpleTuner publishes.
    assert small.estimate.run_seconds == 3000 * small.estimate.step_seconds
    assert not large.suggestions  # Uncompiled, the quantizing costs more than the products gain.
    assert "# --set model.quantization=int8-w8a8 would make a step about" in check_report(small)
    assert "# Estimated, not measured: " in check_report(small)
    assert (small.spec.model.quantization, small.spec.model.offloaded_blocks > 0) == ("none", True)


def test_a_card_is_timed_by_its_name_or_as_the_nearest_known_one():
    cards = {
        ("NVIDIA GeForce RTX 4090", 24, 89): "rtx4090",
        ("NVIDIA L4", 22, 89): "l4",
        ("NVIDIA A100-SXM4-40GB", 40, 80): "a100",
        ("NVIDIA RTX 6000 Ada Generation", 48, 89): "l40s",
        ("AMD Instinct MI325X", 256, 0): "mi300x",
    }
    assumed = {name: assumed_machine(name, describe_machine()).devices[0] for name in ASSUMABLE if name not in MACS}

    assert {card: rates_of(cuda_device(0, card[0], card[1] * 2**30, card[2]), 1).name for card in cards} == cards
    assert [rates_of(device, 1).name for device in assumed.values()] == list(assumed)
    assert rates_of(Device(kind="cpu"), 8).fp32 == 4 * rates_of(Device(kind="cpu"), 2).fp32
