"""The families' default LoRA targets and timestep shifts."""

import json
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from tests.support.full_sizes import full_size_configs
from tests.support.problems import problem_of
from tests.support.stock import stock_latents, stock_pipeline
from tunerd_trainer.handshake.check import check_rules
from tunerd_trainer.hardware.machine import describe_machine
from tunerd_trainer.library import check, train
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.models.family_facts import ATTENTION
from tunerd_trainer.models.loading import BaseModel

ATTENTION_LAYERS = r"to_[qkv]|to_out\.0"
BOTH_STREAMS = rf"attn\.({ATTENTION_LAYERS}|add_[qkv]_proj|to_add_out)"
FLUX2 = rf"{ATTENTION_LAYERS}|to_qkv_mlp_proj|single_transformer_blocks\.\d+\.attn\.to_out"
# The layers that diffusers' DreamBooth scripts adapt, and the number that tunerd does in the published model.
EXPECTED = {
    "sd3": (BOTH_STREAMS, 303),
    "flux": (rf"{BOTH_STREAMS}|ff(_context)?\.net\.(0\.proj|2)|proj_mlp", 495),
    "flux2": (FLUX2, 192),
    "krea2": (rf"{ATTENTION_LAYERS}|to_gate|ff\.(up|down)|img_in|linear(_\d)?|projector|time_mod_proj", 264),
    "z-image": (ATTENTION_LAYERS, 238),
    "qwen-image": (ATTENTION_LAYERS, 720),
}


@pytest.mark.parametrize("family", EXPECTED)
def test_the_default_targets_include_those_of_diffusers_script(family, models, make_spec, tmp_path):
    folder = full_size_configs(family, models[family], tmp_path / "model")
    recipe = check_rules(make_spec(f"model.path={folder}", family=family), describe_machine()).recipe
    layers = [
        name
        for name, each in BaseModel(recipe).skeleton("transformer").named_modules()
        if isinstance(each, torch.nn.Linear)
    ]

    ours = {name for name in layers if f".{name}".endswith(tuple(f".{each}" for each in recipe.spec.lora.targets))}

    pattern, count = EXPECTED[family]
    theirs = {name for name in layers if re.search(rf"(^|\.)({pattern})$", name)}
    assert (theirs - ours, len(ours)) == (set(), count)
    assert len(theirs) > count / 4


@pytest.mark.parametrize("family", ["krea2", "z-image", "chroma", "qwen-image", "qwen-image-2.1"])
def test_training_takes_the_shift_of_the_familys_sampler(family, models, make_spec):
    stock = stock_pipeline(models[family])
    stock.scheduler.register_to_config(shift_terminal=None)
    stock_latents(stock, family, steps=2, width=128, height=192)
    model = BaseModel(recipe := check_rules(make_spec(family=family), describe_machine()).recipe)

    factor = model.layout.latents.factor
    median = model.family.objective(recipe.spec.objective).time(0.5, 192 // factor, 128 // factor)

    assert median == pytest.approx(stock.scheduler.sigmas[1].item(), rel=1e-5)


def test_a_stored_run_keeps_its_targets_when_the_default_changes(make_spec, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(FAMILIES, "sd3", replace(FAMILIES["sd3"], lora_targets=ATTENTION))
        train(make_spec("steps=2"), tmp_path)

    tensors = load_file(train(make_spec("steps=3"), tmp_path) / "pytorch_lora_weights.safetensors")

    assert {name.split(".")[4] for name in tensors} == {"to_q", "to_k", "to_v", "to_out"}


@pytest.mark.parametrize(
    ("pipeline", "nearest"),
    [
        ("FluxFillPipeline", "FLUX.1-dev"),
        ("Flux2KleinKVPipeline", "klein-base"),
        ("QwenImageLayeredPipeline", "Qwen-Image-2512"),
        ("StableDiffusionXLInpaintPipeline", "xl-base"),
    ],
)
def test_an_unknown_model_is_refused_with_the_nearest_known_one(pipeline, nearest, make_spec, tmp_path):
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": pipeline}))

    problem = problem_of(check, make_spec(f"model.path={tmp_path}"), tmp_path)

    assert (problem.code, nearest in problem.fix) == ("FAMILY_UNSUPPORTED", True), problem
