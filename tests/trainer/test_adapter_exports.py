"""Adapters with random weights, exported without a run: each loader must get the weights that tunerd computes with."""

import pytest
import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from tests.support.adapters import (
    assert_same_change,
    attached,
    export,
    loaded_by,
    matrices_of,
    networks_of,
    randomize,
    text_encoders_of,
)
from tests.support.stock import denoiser_of, stock_pipeline
from tests.support.web_uis import comfyui_weights, metadata_of
from tunerd_trainer.library import train
from tunerd_trainer.models.methods.lora_layer import adapter_switched_off

LORA, COMFYUI = "pytorch_lora_weights.safetensors", "pytorch_lora_weights_comfyui.safetensors"


@pytest.mark.parametrize("format", ["auto", "diffusers", "kohya"])
@pytest.mark.parametrize("method", ["lora", "dora", "lokr"])
@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3", "flux", "flux-kontext"])
@pytest.mark.full_unless(family=["sdxl", "flux"], format=["auto"])
def test_text_encoders_adapters_load_at_their_trained_strength(family, method, format, models, make_spec, tmp_path):
    spec = make_spec(f"method={method}", "lora={rank: 2, alpha: 3, rslora: true, text_encoders: true}", family=family)
    model, modules = attached(spec)
    card = export(model, randomize(modules), tmp_path, format)
    base, trained = stock_pipeline(models[family]), matrices_of(networks_of(modules))

    assert {name.partition(".")[0] for name in trained} >= set(text_encoders_of(base))
    if format != "diffusers":
        file = tmp_path / (COMFYUI if (tmp_path / COMFYUI).exists() else LORA)
        patched, unused = comfyui_weights(family, denoiser_of(base), file, **text_encoders_of(base))
        assert unused == []
        assert_same_change(patched, trained, base)
    if format != "kohya" or (method == "lora" and family in ("sd", "sdxl")):
        assert_same_change(loaded_by(card, stock_pipeline(models[family]), tmp_path), trained, base)


def test_adapting_the_text_encoders_leaves_the_denoisers_first_values(make_spec):
    alone, both = (
        attached(make_spec(f"lora.text_encoders={each}", family="sdxl"))[1].trained_parameters()
        for each in ("false", "true")
    )

    assert all(torch.equal(weight, both[name]) for name, weight in alone.items())
    assert {name.partition(".")[0] for name in both.keys() - alone.keys()} == {"text_encoder", "text_encoder_2"}


def test_rslora_scales_by_the_root_of_the_rank(make_spec):
    _, modules = attached(make_spec("lora={rank: 4, alpha: 3, rslora: true}", family="sd"))
    layer = next(each for each in randomize(modules).modules() if isinstance(each, BaseTunerLayer))
    inputs, down, up = torch.randn(5, layer.in_features), layer.lora_A.default.weight, layer.lora_B.default.weight

    torch.testing.assert_close(layer(inputs) - layer.base_layer(inputs), 3 / 2 * inputs @ down.T @ up.T)


@pytest.mark.parametrize("method", ["lora", "dora", "lokr"])
def test_switching_off_gives_the_base_model_and_freezes_nothing(method, models, make_spec):
    _, modules = attached(make_spec(f"method={method}", "lora.targets=[to_q, conv1]", family="sd"))
    unet, trained = randomize(modules).denoiser, modules.trained_parameters()
    inputs = (torch.randn(1, 4, 8, 8), 5, torch.randn(1, 7, unet.config.cross_attention_dim))
    before = unet(*inputs).sample

    with adapter_switched_off(modules):
        torch.testing.assert_close(unet(*inputs).sample, stock_pipeline(models["sd"]).unet(*inputs).sample)
        assert modules.trained_parameters().keys() == trained.keys()

    assert torch.equal(unet(*inputs).sample, before)


def test_the_header_and_the_card_give_the_clip_skip(make_spec, tmp_path):
    exported = train(make_spec("model.clip_skip=2", "steps=1", family="sd"), tmp_path)

    assert metadata_of(exported / LORA)["ss_clip_skip"] == "2"
    assert "CLIP skip of 2" in (exported / "README.md").read_text()
