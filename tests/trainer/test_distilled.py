"""Distilled models: the warning, their defaults, and `model.assistant_lora`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.problems import problem_of
from tests.support.single_files import KREA2, renamed
from tests.support.steps import prepare_run
from tests.support.stock import stock_latents, stock_pipeline
from tunerd_trainer.engine.step import compute_gradient
from tunerd_trainer.library import check, train

LORA = "pytorch_lora_weights.safetensors"


def distilled(family, models, folder):
    shutil.copytree(models[family], folder)
    name, change = (
        ("scheduler/scheduler_config.json", {"shift": 3.0})
        if family == "z-image"
        else ("model_index.json", {"is_distilled": True})
    )
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    return folder


def write_assistant(family, models, folder):
    """As ai-toolkit saves one. Returns the file, and a copy of the model into which stock diffusers has merged it."""
    pipeline, tensors, random = stock_pipeline(models[family]), {}, torch.Generator().manual_seed(0)
    for name, layer in pipeline.transformer.named_modules():
        if name.endswith(("to_q", "to_out.0", "w2", "ff.up", "adaLN_modulation.0")) and isinstance(
            layer, torch.nn.Linear
        ):
            tensors[f"{name}.lora_A.weight"] = 0.1 * torch.randn(3, layer.in_features, generator=random)
            tensors[f"{name}.lora_B.weight"] = 0.1 * torch.randn(layer.out_features, 3, generator=random)
    save_file(
        renamed(tensors, KREA2 if family == "krea2" else {}, "diffusion_model."),
        file := folder / "assistant.safetensors",
    )
    pipeline.load_lora_weights(file)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    pipeline.save_pretrained(folder / "merged")
    return file, folder / "merged"


@pytest.mark.parametrize(
    ("family", "base", "steps", "guidance"),
    [
        ("krea2", "krea/Krea-2-Raw", 8, 0),
        ("z-image", "Tongyi-MAI/Z-Image ", 8, 0),
        ("flux2-klein", "klein-base-4B", 4, 1),
    ],
)
def test_a_distilled_model_gets_a_warning_that_names_its_base(
    family, base, steps, guidance, models, make_spec, tmp_path
):
    plain = make_spec("validation=null", family=family)
    spec = make_spec(f"model.path={distilled(family, models, tmp_path / 'model')}", "validation=null", family=family)

    checked = check(spec, tmp_path)

    (warning,) = checked.warnings
    assert (warning.code, base in warning.fix) == ("DISTILLED_MODEL", True)
    assert (checked.spec.validation.inference_steps, checked.spec.validation.guidance) == (steps, guidance)
    assert checked.spec.validation.HasField("guidance")
    assert not check(plain, tmp_path).warnings


def test_krea_2_turbo_trains_at_its_samplers_shift(models, make_spec, tmp_path):
    folder = distilled("krea2", models, tmp_path / "model")
    stock_latents(stock := stock_pipeline(folder), "krea2", steps=2)

    prepared = prepare_run(make_spec(f"model.path={folder}", family="krea2"), tmp_path / "run")

    median = prepared.model.family.objective(prepared.spec.objective).time(0.5, 8, 8)
    assert median == pytest.approx(stock.scheduler.sigmas[1].item())


@pytest.mark.parametrize(
    ("family", "setting", "tolerance"),
    [
        ("z-image", "method=lora", 1e-4),
        ("z-image", "model.quantization=int8-quanto", 0.03),
        ("krea2", "method=full", 1e-4),
    ],
)
def test_steps_take_the_gradient_of_the_merged_model_and_validation_sees_the_base(
    family, setting, tolerance, models, make_spec, tmp_path
):
    file, merged = write_assistant(family, models, tmp_path)
    settings = {"assisted": [f"model.assistant_lora={file}"], "merged": [f"model.path={merged}"], "base": []}
    gradients, images = {}, {}

    for name, own in settings.items():
        spec = make_spec(setting, "validation.prompts=a fox", "gradient_checkpointing=1", *own, family=family)
        prepared = prepare_run(spec, tmp_path / f"{name}-run")
        with (state := prepared.load_state()).evaluating():
            images[name] = prepared.validate(state, 0, ["a fox"]).images[0].artifact.sha256
        compute_gradient(state, prepared.batch())
        gradients[name] = torch.cat([weight.grad.flatten() for weight in state.parameters.values()])

    error, effect = (
        (gradients[name] - gradients["merged"]).norm() / gradients["merged"].norm() for name in ("assisted", "base")
    )
    assert error < tolerance < effect / 2
    assert images["assisted"] == images["base"] != images["merged"]


def test_the_assistant_is_in_no_export_and_ends_the_warning(models, make_spec, tmp_path):
    file, _ = write_assistant("z-image", models, tmp_path)
    settings, events = (f"model.path={distilled('z-image', models, tmp_path / 'model')}", "lora.targets=[to_q]"), []
    spec = make_spec(*settings, f"model.assistant_lora={file}", "optimizer.learning_rate=1e-9", family="z-image")

    tensors = load_file(train(spec, tmp_path / "run", on_event=events.append) / LORA)

    assert not [event for event in events if event.HasField("warning")]
    assert {(name.split(".")[-3], min(tensor.shape)) for name, tensor in tensors.items()} == {("to_q", 16)}
    assert max(tensor.abs().max() for name, tensor in tensors.items() if "lora_B" in name) < 1e-7


def test_another_models_assistant_is_refused_by_the_handshake(models, make_spec, tmp_path):
    file, _ = write_assistant("z-image", models, tmp_path)

    problem = problem_of(check, make_spec(f"model.assistant_lora={file}", family="qwen-image"), tmp_path)

    assert (problem.code, problem.field) == ("LORA_MISMATCH", "model.assistant_lora")
