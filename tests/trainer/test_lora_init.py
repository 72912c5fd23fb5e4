"""Starting from a LoRA that something else has written."""

import json

import peft
import pytest
import torch
from diffusers.utils import convert_state_dict_to_kohya
from safetensors.torch import load_file, save_file

from tests.support import single_files
from tests.support.problems import problem_of
from tests.support.steps import prepare_run
from tests.support.stock import denoiser_of, stock_latents, stock_pipeline, with_lora
from tunerd_trainer.library import check, train

LORA, ATTENTION = "pytorch_lora_weights.safetensors", ["to_q", "to_k", "to_v", "to_out.0"]


def stock_adapter(folder, targets=ATTENTION, **options):
    """A pipeline with PEFT's own random adapter of rank 3 and alpha 7, and that adapter's tensors."""
    pipeline, config = stock_pipeline(folder), peft.LoraConfig(r=3, lora_alpha=7, target_modules=targets, **options)
    torch.manual_seed(0)
    peft.inject_adapter_in_model(config, denoiser := denoiser_of(pipeline))
    for name, weight in denoiser.named_parameters():
        if ".lora_" in name:
            weight.data += 0.05 * torch.randn_like(weight)
    return pipeline, config, peft.get_peft_model_state_dict(denoiser)


def in_diffusers_form(pipeline, config, tensors, folder):
    part = "unet" if "unet" in pipeline.config else "transformer"
    pipeline.save_lora_weights(
        folder, **{f"{part}_lora_layers": tensors, f"{part}_lora_adapter_metadata": config.to_dict()}
    )
    return folder / LORA


def in_pefts_form(pipeline, config, tensors, folder):
    config.save_pretrained(folder)
    save_file(
        {f"base_model.model.{name}": each for name, each in tensors.items()}, folder / "adapter_model.safetensors"
    )
    return folder / "adapter_model.safetensors"


def in_kohyas_form(pipeline, config, tensors, folder):
    kohya = convert_state_dict_to_kohya({f"unet.{name}": each for name, each in tensors.items()})
    save_file(
        {name: torch.tensor(7.0) if name.endswith("alpha") else each for name, each in kohya.items()}, folder / LORA
    )
    return folder / LORA


def under_the_original_names(pipeline, config, tensors, folder):
    return in_kohyas_form(pipeline, config, single_files.renamed(tensors, single_files.UNET), folder)


def assert_starts_as(pipeline, spec, family, base, folder):
    prepared, ours = prepare_run(spec, folder), stock_pipeline(base)
    ours.register_modules(**{prepared.model.layout.family.denoiser: prepared.load_state().modules.denoiser.eval()})
    expected = stock_latents(pipeline, family)
    error, effect = ((stock_latents(each, family) - expected).norm() for each in (ours, stock_pipeline(base)))
    assert error < 1e-3 * effect


@pytest.mark.parametrize(
    ("family", "write", "options"),
    [
        ("flux", in_diffusers_form, {}),
        ("sd3", in_diffusers_form, {"use_rslora": True}),
        ("sdxl", in_diffusers_form, {"use_dora": True}),
        ("sd", in_kohyas_form, {}),
        ("sdxl", under_the_original_names, {}),
        ("pixart-sigma", in_pefts_form, {}),
    ],
)
@pytest.mark.full_unless(family=["flux", "sd"])
def test_a_larger_adapter_starts_as_the_model_with_that_lora(family, write, options, models, make_spec, tmp_path):
    pipeline, *adapter = stock_adapter(models[family], **options)
    settings = (
        f"lora.init={write(pipeline, *adapter, tmp_path)}",
        f"method={'dora' if 'use_dora' in options else 'lora'}",
    )

    assert_starts_as(pipeline, make_spec(*settings, "lora.alpha=5", family=family), family, models[family], tmp_path)


@pytest.mark.parametrize("family", ["f-lite", "deepfloyd-if"])
def test_an_export_can_be_started_from(family, models, make_spec, tmp_path):
    exported = train(make_spec("lora.alpha=5", "optimizer.learning_rate=1e-2", family=family), tmp_path / "first")

    spec = make_spec(f"lora.init={exported / LORA}", "method=dora", family=family)

    assert_starts_as(with_lora(stock_pipeline(models[family]), exported), spec, family, models[family], tmp_path)


def test_an_adapter_that_cannot_hold_it_is_refused_with_a_fix_that_works(models, make_spec, tmp_path):
    pipeline, *adapter = stock_adapter(models["sd"], ["to_q", "net.0.proj", "conv1"], use_dora=True)
    settings = (
        f"lora.init={in_diffusers_form(pipeline, *adapter, tmp_path)}",
        "method=lora",
        "lora.rank=2",
        "lora.targets=[to_k]",
    )

    problem = problem_of(check, make_spec(*settings, family="sd"), tmp_path)

    assert [each.partition("=")[0] for each in problem.overrides] == ["lora.rank", "lora.targets", "method"]
    assert_starts_as(pipeline, make_spec(*settings, *problem.overrides, family="sd"), "sd", models["sd"], tmp_path)


def test_a_stored_run_that_passed_over_its_files_text_weights_goes_on_without_them(models, make_spec, tmp_path):
    file = train(make_spec("lora.text_encoders=true", "steps=1", family="sd"), tmp_path / "first") / LORA
    train(make_spec(f"lora.init={file}", "lora.text_encoders=false", "steps=1", family="sd"), tmp_path / "run")
    recipe = json.loads((stored := tmp_path / "run" / "recipe.json").read_text())
    for spec in ("spec", "written"):  # As stored before the key existed.
        del recipe[spec]["lora"]["text_encoders"]
    stored.write_text(json.dumps(recipe))

    exported = train(make_spec(f"lora.init={file}", "steps=2", family="sd"), tmp_path / "run")

    assert {name.split("_")[1] for name in load_file(exported / LORA)} == {"unet"}


def test_a_replaced_file_is_named_by_its_own_key(make_spec, tmp_path):
    file = train(make_spec("steps=1"), tmp_path / "first") / LORA
    train(make_spec(f"lora.init={file}", "steps=1"), tmp_path / "run")
    save_file({name: 2 * tensor for name, tensor in load_file(file).items()}, file)

    problem = problem_of(train, make_spec(f"lora.init={file}", "steps=2"), tmp_path / "run")

    assert (problem.code, problem.field) == ("MODEL_CHANGED", "lora.init")
