"""The default export of an adapter must load whole, and at its strength, in both diffusers and ComfyUI."""

import pytest
import torch
from peft.tuners.lora import LoraLayer

from tests.support.models import LLM_FAMILIES, VIDEO_FAMILIES
from tests.support.steps import saved_denoiser
from tests.support.stock import denoiser_of, stock_pipeline
from tests.support.web_uis import automatic1111_family, comfyui_weights, metadata_of
from tunerd_trainer.library import train

LORA, COMFYUI = "pytorch_lora_weights.safetensors", "pytorch_lora_weights_comfyui.safetensors"
TARGETS = {
    "sd": "to_q, to_out.0, net.2, proj_in, conv1, conv_in, linear_1",
    "sdxl": "to_k, to_out.0, net.0.proj, conv2, conv",
    "sd3": "to_q, to_out.0, add_k_proj, net.2",
    "flux": "to_v, to_out.0, net.0.proj, proj_mlp",
}
CASES = [(family, method, TARGETS[family]) for family in TARGETS for method in ("lora", "dora")]


def merged_weights(denoiser):
    """By PEFT's own arithmetic."""
    layers = {name: layer for name, layer in denoiser.named_modules() if isinstance(layer, LoraLayer)}
    for layer in layers.values():
        layer.merge()
    return {name: layer.base_layer.weight.detach() for name, layer in layers.items()}


def change_of(weights, base):
    return torch.cat([(weights[name] - base.get_submodule(name).weight).flatten() for name in sorted(weights)])


@pytest.mark.parametrize(("family", "method", "targets"), [*CASES, ("sdxl", "lora", "to_q, linear_1")])
def test_both_programs_get_the_trained_weights(family, method, targets, models, make_spec, tmp_path):
    settings = (f"method={method}", f"lora={{rank: 4, alpha: 7, targets: [{targets}]}}", "optimizer.learning_rate=1e-2")
    spec = make_spec(*settings, "steps=3", family=family)
    exported, pipeline = train(spec, tmp_path), stock_pipeline(models[family])
    base = denoiser_of(stock_pipeline(models[family]))
    trained = merged_weights(saved_denoiser(spec, tmp_path))
    needs_two = method == "dora" or (family == "sdxl" and "linear_1" in targets)

    in_comfyui, unused = comfyui_weights(family, base, exported / (COMFYUI if needs_two else LORA))
    pipeline.load_lora_weights(exported)

    assert (unused, (exported / COMFYUI).exists()) == ([], needs_two)
    assert (COMFYUI in (exported / "README.md").read_text()) == needs_two
    for loaded in (in_comfyui, merged_weights(denoiser_of(pipeline))):
        assert loaded.keys() == trained.keys()
        assert (change_of(loaded, base) - change_of(trained, base)).norm() < 1e-4 * change_of(trained, base).norm()


@pytest.mark.parametrize("method", ["lora", "dora"])
@pytest.mark.parametrize("family", ["sd3", "flux", "flux-kontext", "chroma", *LLM_FAMILIES, *VIDEO_FAMILIES])
@pytest.mark.full_unless(family=["krea2", "flux2-klein", "wan-i2v"])
def test_both_programs_get_all_the_default_layers(family, method, models, make_spec, tmp_path):
    spec = make_spec(f"method={method}", "lora.alpha=7", "optimizer.learning_rate=1e-2", "steps=3", family=family)
    exported, pipeline = train(spec, tmp_path), stock_pipeline(models[family])
    base, trained = stock_pipeline(models[family]).transformer, merged_weights(saved_denoiser(spec, tmp_path))

    in_comfyui, unused = comfyui_weights(family, base, exported / (COMFYUI if method == "dora" else LORA))
    pipeline.load_lora_weights(exported, weight_name=LORA)

    assert unused == []
    for loaded in (in_comfyui, merged_weights(pipeline.transformer)):
        assert loaded.keys() == trained.keys()
        assert (change_of(loaded, base) - change_of(trained, base)).norm() < 1e-4 * change_of(trained, base).norm()


def test_diffusers_own_keys_can_be_asked_for_and_comfyui_passes_over_them(models, make_spec, tmp_path):
    exported = train(make_spec("export.format=diffusers", "steps=1", family="sd"), tmp_path)

    patched, unused = comfyui_weights("sd", stock_pipeline(models["sd"]).unet, exported / LORA)

    assert (patched, {key.partition(".")[0] for key in unused}) == ({}, {"unet"})
    assert "ComfyUI" not in (exported / "README.md").read_text()


@pytest.mark.parametrize(
    ("family", "architecture"),
    [("sd", "stable-diffusion-v1"), ("sdxl", "stable-diffusion-xl-v1-base"), ("flux", "flux-1-dev")],
)
def test_the_header_says_what_the_file_is_for(family, architecture, models, make_spec, tmp_path):
    exported = train(make_spec("steps=2", "datasets[0].trigger=ohwx", family=family), tmp_path)

    metadata = metadata_of(exported / LORA)

    assert metadata["modelspec.architecture"] == f"{architecture}/lora"
    assert [metadata[key] for key in ("modelspec.trigger_phrase", "ss_steps", "ss_sd_model_name")] == [
        "ohwx",
        "2",
        family,
    ]
    assert str(models[family].parent) not in str(metadata)
    assert ("AUTOMATIC1111" in (exported / "README.md").read_text()) == (family != "flux")
    assert family == "flux" or automatic1111_family(exported / LORA) == family
