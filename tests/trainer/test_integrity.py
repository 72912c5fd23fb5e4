"""Damaged or changed inputs, and weights that are not finite, never become a result."""

import dataclasses
import shutil

import pytest
import torch
from google.protobuf.json_format import MessageToJson
from safetensors.torch import load_file, save_file

from tests.support import models as tiny
from tests.support.data import write_images
from tests.support.problems import problem_of
from tests.support.single_files import original_vae, write_single_file
from tests.support.steps import prepare_run
from tests.support.stock import stock_pipeline
from tunerd_proto.internal.stored_pb2 import Recipe
from tunerd_trainer.library import check, train
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.run.divergence import Divergence, latest_step_before
from tunerd_trainer.run.folder import RunFolder

LORA = "pytorch_lora_weights.safetensors"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 3438167534\n"


@pytest.mark.parametrize(
    "settings",
    [
        ["steps=5", "optimizer.learning_rate=1e30"],
        ["steps=2", "optimizer.learning_rate=1e38"],
        ["steps=1", "optimizer={learning_rate: 1e38, weight_decay: 1000}"],
        ["steps=1", "optimizer.learning_rate=1e30", "validation.split=1"],
        ["steps=1", "optimizer.learning_rate=1e30"],
    ],
)
def test_a_run_that_does_not_end_finite_fails_and_its_fix_trains(settings, make_spec, tmp_path):
    problem = problem_of(train, make_spec(*settings), tmp_path / "run")

    assert (problem.code, (tmp_path / "run" / "exports").exists()) == ("NOT_FINITE", False)
    saved = [each for file in tmp_path.glob("run/*/*/weights.safetensors") for each in load_file(file).values()]
    assert all(weight.isfinite().all() for weight in saved)
    fixed, twin = (train(make_spec(*settings, *problem.overrides), tmp_path / name) for name in ("run", "twin"))
    assert (fixed / LORA).read_bytes() == (twin / LORA).read_bytes()


@pytest.mark.parametrize(
    ("changes", "last_valid"),
    [
        ([], 6),
        ([(3, 1.0, 0)], 2),  # All the steps at a ruinous rate are redone,
        ([(1, 1.0, 0), (3, 1e-3, 0)], 6),  # unless a sane one followed it.
        ([(6, 1e-4, 13)], 4),  # Going back to step 6 did not help.
        ([(6, 1e-4, 11)], 6),
    ],
)
def test_how_far_a_diverged_run_goes_back(changes, last_valid, make_spec, tmp_path):
    recipe, folder = Recipe(spec=make_spec()), RunFolder(tmp_path)
    for step, rate, diverged_step in changes:
        change = recipe.journal.changes.add(step=step, keys=["optimizer.learning_rate"], diverged_step=diverged_step)
        change.settings.optimizer.learning_rate = rate
    for step in (2, 4, 6, 8):
        folder.checkpoint(step).mkdir(parents=True)

    assert latest_step_before(Divergence(step=13, last_applied_step=8), recipe, folder) == last_valid


def test_the_library_evaluates_again_by_a_relaxed_gate(make_spec, tmp_path):
    strict, relaxed = (make_spec("validation.split=2", f"gates.min_improvement={limit}") for limit in (0.9, -1))

    assert problem_of(train, strict, tmp_path).code == "GATE_MISSED"
    assert train(relaxed, tmp_path).name == "step-000004"


def test_a_vae_that_is_replaced_during_a_full_run_is_not_exported(models, make_spec, tmp_path):
    model = shutil.copytree(models["sd"], tmp_path / "model")
    file = model / "vae" / "diffusion_pytorch_model.safetensors"

    def replace(event):
        if event.HasField("outcome"):
            save_file({name: 2 * weight for name, weight in load_file(file).items()}, file)

    spec = make_spec("method=full", f"model.path={model}", "steps=1", family="sd")
    problem = problem_of(lambda: train(spec, tmp_path / "run", on_event=replace))

    assert (problem.code, "vae/diffusion_pytorch_model" in problem.reason) == ("MODEL_CHANGED", True)
    assert not list(tmp_path.glob("run/exports/*"))


@pytest.mark.parametrize("manifest", ["0.arrow", "1.arrow"])
def test_a_flipped_bit_in_a_manifest_is_noticed(manifest, make_spec, tmp_path):
    prepare_run(spec := make_spec("validation.split=3"), tmp_path)
    file = tmp_path / "revisions" / manifest
    data = bytearray(file.read_bytes())
    data[data.index(b"a ") + 2] ^= 1  # In a caption, where Arrow itself sees nothing wrong.
    file.write_bytes(data)

    assert problem_of(lambda: train(spec, tmp_path, keep_data=True)).code == "MANIFEST_DAMAGED"


def test_another_version_of_the_text_encoding_misses_the_cache(make_spec, tmp_path, monkeypatch):
    before = prepare_run(make_spec(), tmp_path).cache.text("a red fox")
    monkeypatch.setitem(FAMILIES, "sd3", dataclasses.replace(FAMILIES["sd3"], text_encoding_version=2))

    after = prepare_run(make_spec(), tmp_path).cache.text("a red fox")

    assert (before.exists(), after.exists(), before == after) == (True, True, False)


def test_a_header_alone_can_say_that_a_file_predicts_v(models, make_spec, tmp_path):
    file = write_single_file("sdxl", stock_pipeline(models["sdxl"]), tmp_path / "v.safetensors")
    save_file(load_file(file), file, {"modelspec.prediction_type": "v"})

    spec = make_spec(f"model.path={file}", f"model.pipeline={models['sdxl']}", family="sdxl")

    assert check(spec, tmp_path).spec.objective.prediction == "v"


@pytest.mark.parametrize("key", ["model.path", "model.vae", "lora.init", "a part"])
def test_a_git_lfs_pointer_is_refused_by_the_check(key, models, make_spec, tmp_path):
    model = shutil.copytree(models["sd"], tmp_path / "model")
    (pointer := model / "unet" / "diffusion_pytorch_model.safetensors").write_text(POINTER)

    setting = f"model.path={model}" if key == "a part" else f"{key}={pointer}"
    problem = problem_of(check, make_spec(setting, family="sd"), tmp_path)

    assert (str(pointer) in problem.reason, "git lfs pull" in problem.fix) == (True, True)


def test_a_first_lora_that_is_not_finite_is_refused_by_name(make_spec, tmp_path):
    tensors = load_file(train(make_spec("steps=1"), tmp_path / "first") / LORA)
    tensors[min(tensors)][0, 0] = torch.nan
    save_file(tensors, tmp_path / "broken.safetensors")

    problem = problem_of(check, make_spec(f"lora.init={tmp_path / 'broken.safetensors'}"), tmp_path)

    assert (problem.field, "broken.safetensors" in problem.reason) == ("lora.init", True)


def test_a_vae_file_of_the_same_shapes_and_other_latents_is_refused(make_spec, tmp_path):
    torch.manual_seed(5)
    save_file(original_vae(tiny.vae(None)), tmp_path / "other.safetensors")

    problem = problem_of(check, make_spec(f"model.vae={tmp_path / 'other.safetensors'}", family="sdxl"), tmp_path)

    assert (problem.field, "is for another model" in problem.reason) == ("model.vae", True)


def test_the_library_takes_up_changed_files_and_more_steps(make_spec, tmp_path):
    data, events = write_images(tmp_path / "data"), []
    short, long = (make_spec(f"datasets[0].path={data}", f"steps={steps}") for steps in (2, 4))
    first = train(short, tmp_path / "run")
    (data / "000.txt").write_text("a blue fox")

    problem = problem_of(train, short, tmp_path / "run")
    kept = train(short, tmp_path / "run", keep_data=True)
    longer = train(long, tmp_path / "run", on_event=events.append)

    assert (problem.code, "1 changed file" in problem.reason, kept) == ("DATA_CHANGED", True, first)
    assert [event.revision_applied for event in events if event.revision_applied] == [2]
    assert longer.name == "step-000004"


def test_the_library_finds_a_lost_recipe_in_the_checkpoints_and_leaves_other_folders_alone(make_spec, tmp_path):
    train(make_spec(), tmp_path / "run")
    (tmp_path / "run" / "recipe.json").unlink()
    (theirs := tmp_path / "other" / "checkpoints" / "step-000004").mkdir(parents=True)

    assert problem_of(train, make_spec("seed=1"), tmp_path / "run").code == "SPEC_CHANGED"
    assert (problem_of(train, make_spec(), tmp_path / "other").code, theirs.exists()) == ("OUTPUT_TAKEN", True)


def test_a_run_keeps_its_memory_plan_where_the_handshake_would_now_choose_another(make_spec, tmp_path):
    earlier = prepare_run(make_spec(), tmp_path).recipe
    earlier.spec.microbatch_size, earlier.spec.gradient_checkpointing = 1, "always"
    (tmp_path / "recipe.json").write_text(MessageToJson(earlier, preserving_proto_field_name=True))

    assert prepare_run(make_spec(), tmp_path).spec == earlier.spec
    assert problem_of(train, make_spec("microbatch_size=2"), tmp_path).code == "SPEC_CHANGED"
