"""The probe must catch the faults that raise no error."""

import pytest
import torch

from tunerd import load_spec
from tunerd_trainer.engine import optimizers
from tunerd_trainer.handshake import probe as probing
from tunerd_trainer.hardware.machine import describe_machine
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models import quantization, w8a8, weight_formats
from tunerd_trainer.models.quantization import Packed
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.run.checkpoints import snapshot as state
from tunerd_trainer.spec.defaults import with_defaults


def probe(*overrides):
    spec = with_defaults(load_spec({"device": "cpu"}, overrides), describe_machine(), None)
    probing.probe(spec, Placement.of(spec, "cpu"))


def failure(*overrides):
    with pytest.raises(ProblemError) as raised:
        probe(*overrides)
    (problem,) = raised.value.problems
    assert problem.code == "PROBE_FAILED"
    return problem.reason


def test_gradients_that_are_wrong_while_the_loss_is_right(monkeypatch):
    probe("model.quantization=int8-torchao")

    monkeypatch.setattr(
        quantization._PackedProduct, "backward", lambda ctx, gradient: (gradient @ ctx.layer.unpack().T, None, None)
    )

    assert "from those in fp32" in failure("model.quantization=int8-torchao")


def test_a_lokr_on_offloaded_layers_passes():
    probe("method=lokr", "model.offload=true", "model.quantization=nf4-bnb")


@pytest.mark.parametrize("name", ["int8-w8a8", "fp8-w8a8"])
def test_an_8_bit_kernel_that_ignores_the_layout_of_the_backward_pass(name, monkeypatch):
    probe(f"model.quantization={name}", "model.offload=true")
    matmul = w8a8.matmul_8bit

    monkeypatch.setattr(w8a8, "matmul_8bit", lambda rows, weight, transposed: matmul(rows, weight, True))

    assert "from those in fp32" in failure(f"model.quantization={name}")


def test_a_format_that_gives_back_other_weights(monkeypatch):
    monkeypatch.setitem(weight_formats.PACKERS, "nf4-bnb", lambda weight: Packed({}, weight.flip(0).clone))

    assert "nf4-bnb quantizes weights with an error" in failure("model.text_quantization=nf4-bnb")


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit-bnb"])
def test_bf16_weights_that_freeze(optimizer):
    assert "small updates to its bf16 weights are lost" in failure("precision=pure-bf16", f"optimizer.name={optimizer}")


def test_weights_that_do_not_move(monkeypatch):
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: None)

    assert "its weights do not move" in failure()


def test_state_that_a_checkpoint_loses(monkeypatch):
    monkeypatch.setattr(state, "SETTINGS", (*state.SETTINGS, "d", "k"))

    assert "does not survive a checkpoint" in failure("optimizer.name=prodigy")


def test_a_library_that_raises(monkeypatch):
    monkeypatch.setitem(optimizers.BUILDERS, "lion", lambda *arguments, **settings: 1 / 0)

    assert "fp32, quantization none and lion: ZeroDivisionError" in failure("optimizer.name=lion")
