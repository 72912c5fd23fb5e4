"""`method: lokr`, against PEFT's layers, ComfyUI's rules and diffusers' loaders."""

import copy

import peft
import pytest
import torch

from tests.support.adapters import (
    assert_same_change,
    attached,
    export,
    loaded_by,
    matrices_of,
    networks_of,
    randomize,
)
from tests.support.steps import prepare_run
from tests.support.stock import denoiser_of, stock_pipeline
from tests.support.web_uis import comfyui_weights
from tunerd_proto.v1 import LoraSpec, RunSpec
from tunerd_trainer.engine.step import compute_gradient
from tunerd_trainer.hardware.placement import HOST, Placement
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.models.methods import method_of
from tunerd_trainer.models.modules import Modules

LORA = "pytorch_lora_weights.safetensors"
LAYERS = {
    "linear": lambda: (torch.nn.Linear(48, 120), (2, 7, 48)),
    "convolution": lambda: (torch.nn.Conv2d(24, 60, 3, stride=2, padding=1), (2, 24, 9, 6)),
}


def with_lokr(network, **settings):
    spec = RunSpec(method="lokr", lora=LoraSpec(targets=["0"], **settings))
    modules = Modules({"transformer": copy.deepcopy(network)})
    method_of(spec).attach(modules, Placement(HOST, torch.float32, torch.float32), None)
    return modules


@pytest.mark.parametrize(("rank", "factor"), [(2, None), (3, 4), (64, 4), (6, None)])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_starts_as_the_base_and_has_pefts_shapes_output_and_gradients(kind, rank, factor):
    torch.manual_seed(0)
    layer, shape = LAYERS[kind]()
    stock, inputs = torch.nn.Sequential(layer).requires_grad_(False), torch.randn(shape, requires_grad=True)
    modules = with_lokr(stock, rank=rank, alpha=5, factor=factor)
    assert torch.equal(modules.denoiser(inputs), stock(inputs))
    ours = randomize(modules).trained_parameters()
    alpha = rank if "0.lokr_w2" in ours else 5  # LyCORIS does not scale two full matrices.
    config = peft.LoKrConfig(r=rank, alpha=alpha, decompose_factor=factor or -1, target_modules=["0"])
    peft.set_peft_model_state_dict(peft.inject_adapter_in_model(config, stock), ours)
    theirs = {name.removesuffix(".default"): each for name, each in stock.named_parameters() if each.requires_grad}

    def outcome(network, weights):
        outputs = network(inputs)
        return outputs, torch.autograd.grad(outputs.square().mean(), [inputs, *(weights[name] for name in ours)])

    assert ours.keys() == theirs.keys()
    torch.testing.assert_close(outcome(modules.denoiser, ours), outcome(stock, theirs))


def test_dropout_hides_inputs_from_the_adapter_only_in_training():
    base = torch.nn.Sequential(torch.nn.Linear(48, 120)).requires_grad_(False)
    network, inputs = randomize(with_lokr(base, rank=2, alpha=2, dropout=0.5)).denoiser, torch.randn(5, 48)
    torch.manual_seed(1)
    dropped = torch.nn.functional.dropout(inputs, 0.5)
    torch.manual_seed(1)

    change = network.train()(inputs) - base(inputs)

    torch.testing.assert_close(change, network.eval()(dropped) - base(dropped))


@pytest.mark.parametrize("rank", [2, 64])
@pytest.mark.full_unless(family=["sd", "z-image"])
def test_each_familys_export_loads_at_its_trained_strength(family, rank, models, make_spec, tmp_path):
    targets = ["lora.targets=[to_q, conv1, conv]"] if family == "sd" else []
    model, modules = attached(make_spec("method=lokr", f"lora={{rank: {rank}, alpha: 3}}", *targets, family=family))
    card = export(model, randomize(modules), tmp_path)
    base, trained = stock_pipeline(models[family]), matrices_of(networks_of(modules))

    assert_same_change(loaded_by(card, stock_pipeline(models[family]), tmp_path), trained, base)
    if FAMILIES[family].web_uis:
        patched, unused = comfyui_weights(family, denoiser_of(base), tmp_path / LORA)
        assert unused == []
        assert_same_change(patched, trained, base)
    if family in ("z-image", "flux2", "flux2-klein"):
        (loaded := stock_pipeline(models[family])).load_lora_weights(tmp_path, weight_name=LORA)
        assert_same_change(matrices_of(networks_of(loaded)), trained, base)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        (["model.quantization=int8-quanto"], 0.05),
        (["precision=bf16"], 0.1),
        pytest.param(["precision=fp16"], 0.02, marks=pytest.mark.full),
        pytest.param(["compile=always"], 1e-4, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_the_gradient_is_the_same_on_other_kinds_of_layers(settings, tolerance, make_spec, tmp_path):
    gradients = []
    for own in ([], settings):
        prepared = prepare_run(make_spec("method=lokr", "lora.rank=2", *own, family="flux"), tmp_path / str(len(own)))
        randomize((state := prepared.load_state()).modules)
        compute_gradient(state, prepared.batch())
        gradient = torch.cat([weight.grad.flatten() for weight in state.parameters.values()])
        gradients.append(gradient / gradient.norm())

    assert (gradients[0] - gradients[1]).norm() < tolerance


def test_sdxl_validates_with_a_lokr_on_the_layer_whose_width_its_pipeline_reads(make_spec, tmp_path):
    settings = ("method=lokr", "lora.targets=[linear_1]", "validation.prompts=[a fox]")
    prepared = prepare_run(make_spec(*settings, family="sdxl"), tmp_path)

    assert len(prepared.validate(prepared.load_state(), 0, ["a fox"]).images) == 1
