import copy

import pytest
import torch
from optimum import quanto
from torch import nn

from tests.support.steps import prepare_run
from tunerd_trainer.core.choices import QUANTIZATIONS, WEIGHT_ONLY
from tunerd_trainer.core.imports import import_bitsandbytes, import_torchao
from tunerd_trainer.hardware.placement import HOST
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.models.quantization import Packed, PackedLinear, quantizable_layers, quantize_onto
from tunerd_trainer.models.weight_formats import PACKERS


def dequantized_by_its_library(name, weight):
    kind, library = name.split("-")
    if library == "bnb":
        functions = import_bitsandbytes().functional
        return functions.dequantize_4bit(*functions.quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    if library == "torchao":
        layer, quantization = nn.Linear(1, 1), import_torchao().quantization
        layer.weight = nn.Parameter(weight, requires_grad=False)
        config = quantization.Int8WeightOnlyConfig if kind == "int8" else quantization.Float8WeightOnlyConfig
        quantization.quantize_(layer, config(set_inductor_config=False))
        return layer.weight.dequantize()
    qtype = quanto.qtypes[{"fp8": "qfloat8_e4m3fn"}.get(kind, f"q{kind}")]
    if kind != "int4":
        return quanto.quantize_weight(weight, qtype, 0, quanto.AbsmaxOptimizer()(weight, qtype, 0)).dequantize()
    scale, shift = quanto.MaxOptimizer()(weight, qtype, 0, 64)  # quanto would build an extension to dequantize it.
    return (scale * ((weight.view(-1, 64) + shift) / scale).round().clamp(0, 15) - shift).view(weight.shape)


@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_a_weight_unpacks_to_the_bits_that_its_library_gives(name):
    torch.manual_seed(0)
    linear = nn.Linear(128, 48, dtype=torch.bfloat16).requires_grad_(False)

    ours = PackedLinear(linear, PACKERS[name], HOST).unpack()

    assert torch.equal(ours, dequantized_by_its_library(name, linear.weight.data))


def test_compiled_code_decodes_every_fp8_value_without_the_type(monkeypatch):
    every = torch.arange(-128, 128).to(torch.int8)
    expected, packed = every.view(torch.float8_e4m3fn).float(), PACKERS["fp8-quanto"](torch.ones(2, 16))
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)

    assert torch.equal(packed.unpack(every, torch.ones(1))[expected.isfinite()], expected[expected.isfinite()])


@pytest.mark.parametrize("name", PACKERS)
def test_a_weight_takes_the_bits_that_the_estimate_says(name):
    layer = PackedLinear(nn.Linear(1024, 256, dtype=torch.bfloat16), PACKERS[name], HOST)
    held = sum(buffer.nbytes for buffer in layer.buffers())

    assert held * 8 / (256 * 1024) == pytest.approx(QUANTIZATIONS[name].bits, rel=0.01)
    assert layer.unpack().dtype == torch.bfloat16


@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_gradients_are_those_of_the_unpacked_model_and_no_weight_is_kept_for_them(name):
    torch.manual_seed(0)
    packed = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 32)).requires_grad_(False)
    twin, inputs, saved = copy.deepcopy(packed), torch.randn(3, 5, 64, requires_grad=True), []
    quantize_onto(nn.Sequential(packed), PACKERS[name], HOST)
    for index in (0, 2):
        twin[index].weight.copy_(packed[index].unpack())

    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.shape) or tensor, lambda tensor: tensor
    ):
        outputs = packed(inputs)

    assert saved == [(3, 5, 128)]  # Tanh's.
    ours, theirs = (torch.autograd.grad(each.square().sum(), inputs) for each in (outputs, twin(inputs)))
    torch.testing.assert_close(ours, theirs)


def test_the_device_gets_one_full_size_layer_at_a_time():
    model, on_device = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))).requires_grad_(False), []

    linears = list(model)

    def pack(weight):
        on_device.append(weight.is_meta + sum(layer.weight.is_meta for layer in linears))
        return Packed({}, lambda: None)

    quantize_onto(nn.Sequential(model), pack, torch.device("meta"))

    assert on_device == [1, 1, 1, 1]
    assert all(isinstance(layer, PackedLinear) and layer.bias.is_meta for layer in model)
    assert not quantizable_layers(nn.Sequential(model))


@pytest.mark.parametrize("family", [name for name, facts in FAMILIES.items() if facts.takes_text])
@pytest.mark.full_unless(family=["sd3"])
def test_quantized_text_encoders_give_nearly_the_same_embeddings(family, make_spec, tmp_path):
    runs = [
        prepare_run(make_spec(f"model.text_quantization={name}", family=family), tmp_path / name, cache=tmp_path)
        for name in ("none", "int8-quanto")
    ]

    plain, quantized = (prepared.batch()[0].inputs.text["prompt_embeds"] for prepared in runs)

    assert 0 < (plain - quantized).norm() < 0.03 * plain.norm()
