"""Configurations that failed in other trainers: from their files, through `tunerd import`, to the right result."""

import json
import math
import shlex
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import models as tiny
from tests.support.daemon import cli, events_of
from tests.support.data import CASES, picture, write_images
from tests.support.problems import problem_of, problems_of
from tests.support.steps import prepare_run
from tests.support.stock import stock_pipeline
from tunerd import load_spec

TINY_TEXT, FEW_STEPS = f"model.max_text_tokens={tiny.TEXT_TOKENS}", "validation.inference_steps=2"


def imported(folder, *arguments):
    """Gives the spec for any overrides."""
    result = cli("import", *arguments, cwd=folder)
    assert result.returncode == 0, result.stderr
    (folder / "spec.yaml").write_text(result.stdout)
    return lambda *overrides: load_spec(folder / "spec.yaml", overrides)


def simpletuner(name, folder, model):
    shutil.copytree(CASES / name, folder, dirs_exist_ok=True)
    (file,) = (*folder.glob("config.json"), *folder.glob("*.sh"))
    return imported(folder, "simpletuner", file, f"--set=model.path={model}")


def warnings_in(run):
    return [event.warning for event in events_of(run, "warning")]


def test_a_mac_refuses_an_8_bit_optimizer_and_offers_lion(daemon, tmp_path):
    write_images(tmp_path / "My Datasets" / "portraits", [(160, 200)] * 81)
    spec = simpletuner("mac-8bit-optimizer", tmp_path, large_canvas(tmp_path / "model"))

    def on(device, *overrides):
        return daemon.client.check(spec(*overrides), assume_device=device)

    problem = problem_of(on, "m1")

    assert (problem.code, problem.overrides) == ("OPTIMIZER_NOT_ON_MPS", ["optimizer.name=lion"])
    assert problem_of(on, "m1", *problem.overrides, "precision=bf16").code == "NO_BF16"
    assert problem_of(on, "m4", *problem.overrides, "model.quantization=fp8-quanto").code == "NO_FP8"
    assert on("m1", *problem.overrides).spec.model.quantization == "int8-quanto"
    assert daemon.client.inspect(spec()).samples == 1944


@pytest.mark.full
def test_a_full_sdxl_trains_compiled_over_buckets_at_zero_snr(daemon, models, tmp_path):
    write_images(tmp_path / "photos", [(64, 64), (64, 128), (128, 64), (64, 96), (96, 64)])
    spec = simpletuner("sdxl-compiled", tmp_path, models["sdxl"])
    last_timestep = "objective.timestep_bias={strategy: range, begin: 999, end: 1000, multiplier: 1000}"

    run = daemon.client.start(spec("datasets[0].resolution=64", last_timestep))

    finished, losses = run.wait(), [event.step_done.loss for event in events_of(run, "step_done")]
    objective = finished.spec.objective
    assert (finished.spec.compile, finished.spec.precision, finished.revisions[0].buckets) == ("always", "pure-bf16", 5)
    assert (objective.prediction, objective.zero_terminal_snr, objective.min_snr_gamma) == ("v", True, 5)
    assert len(losses) == 10
    assert min(losses) == 0 < max(losses) < math.inf  # Min-SNR gives pure noise no weight.
    assert (finished.skipped_steps, warnings_in(run)) == (0, [])


def large_canvas(folder):
    """A tiny SD3 that takes the published one's sizes."""
    pipeline = tiny.sd3()
    pipeline.transformer = type(pipeline.transformer).from_config(pipeline.transformer.config, pos_embed_max_size=192)
    blocks = {
        name: pipeline.vae.config[name][:1] * 4 for name in ("down_block_types", "up_block_types", "block_out_channels")
    }
    pipeline.vae = diffusers.AutoencoderKL.from_config(pipeline.vae.config, **blocks)
    pipeline.save_pretrained(folder)
    return folder


@pytest.mark.full
def test_sd3_with_bitfit_validates_at_a_megapixel_cold_warm_and_resumed_at_another_resolution(daemon, tmp_path):
    write_images(tmp_path / "photos", [(600, 520), (512, 512)], seed=900)
    given = simpletuner("sd3-area-resolution", tmp_path, large_canvas(tmp_path / "model"))
    assert (given().method, given().processes, given().batch_size) == ("bitfit", 2, 64)
    spec = given(TINY_TEXT, FEW_STEPS, "steps=2", "batch_size=4")
    daemon.client.start(spec).wait()

    run = daemon.client.start(spec, paused=True)
    run.update(["steps=1e6"], at_step=1)
    run.resume()
    run.wait(step=1)
    step = run.pause().step
    run.swap(given("datasets[0].resolution=512x512")).wait(applied=False)
    run.update([f"steps={step + 1}"]).wait(applied=False)
    run.resume()

    finished, kinds = run.wait(), [event.WhichOneof("kind") for event in run.watch()]
    assert kinds.index("validation") < kinds.index("step_done")
    assert [Image.open(path).size for path in run.save_images(tmp_path / "drawn")] == [(1024, 1024)] * 2
    assert [each.datasets[0].resolution for each in finished.revisions] == ["704x704", "512x512"]
    assert (finished.dataset_revision, warnings_in(run)) == (2, [])


def test_captions_in_jsonl_are_read_though_the_config_calls_them_parquet(daemon, tmp_path):
    case = shutil.copytree(CASES / "sd3-area-resolution", tmp_path / "case")
    write_images(case / "photos", [(512, 512)] * 2)
    (case / "captions.jsonl").write_text(
        "".join(json.dumps({"id": f"00{n}", "words": "a fox " * 99}) + "\n" for n in "01")
    )
    photos, text = json.loads((case / "multidatabackend.json").read_text())
    table = {"path": "captions.jsonl", "filename_column": "id", "caption_column": "words"}
    (case / "multidatabackend.json").write_text(
        json.dumps([photos | {"caption_strategy": "parquet", "parquet": table}, text])
    )
    spec = imported(case, "simpletuner", "sdxl-env.sh", f"--set=model.path={large_canvas(tmp_path / 'model')}")()

    found = daemon.client.inspect(spec)

    assert (found.images, list(found.problems), found.truncations[0].captions) == (2, [], 1)


@pytest.mark.parametrize("family", ["flux", "sdxl"])
@pytest.mark.full_unless(family=["flux"])
def test_a_quantized_full_fine_tune_is_refused_and_either_fix_passes(family, daemon, models, tmp_path):
    write_images(tmp_path / "stickers", [(128, 128)])
    spec = simpletuner("flux-full-quantized", tmp_path, models[family])
    fitting = ("objective=null",) * (family == "sdxl")

    (problem,) = problems_of(daemon.client.start, spec(*fitting))

    assert problem.fix == "--set method=lora, or --set model.quantization=none"
    for fix in ("method=lora", "model.quantization=none"):
        assert len(daemon.client.check(spec(*fitting, fix), assume_device="h100").spec.validation.prompt_library) == 2


def f_lite(folder, model, sizes, precision="fp16"):
    stock_pipeline(model).to(dtype=torch.bfloat16).save_pretrained(folder / "model")
    (folder / "images").mkdir()
    for index, size in enumerate(sizes):
        picture(size, index).save(folder / "images" / f"{index}.jpg")
    (folder / "train.csv").write_text("image_path,caption\n" + "".join(f"{n}.jpg,a fox\n" for n in range(len(sizes))))
    (folder / "prompts.txt").write_text("a red fox\n")
    flags = shlex.split((CASES / "f-lite-flags.txt").read_text().replace("fp16", precision))
    return imported(folder, "f-lite", "--", *flags)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "no"])
@pytest.mark.slow
@pytest.mark.full_unless(precision=["fp16"])
def test_f_lite_trains_from_bf16_weights_in_each_precision(precision, daemon, models, tmp_path):
    spec = f_lite(tmp_path, models["f-lite"], [(328, 256), (256, 328), (300, 300), (411, 256)], precision)

    run = daemon.client.start(spec(TINY_TEXT, FEW_STEPS, "datasets[0].resolution=64", "validation.resolution=64"))

    finished = run.wait()
    assert (finished.step, finished.skipped_steps, warnings_in(run)) == (1, 0, [])
    assert [image.prompt for image in finished.last_validation.images] == ["a red fox"]


def test_a_thousand_mixed_images_fill_a_few_buckets_and_250_steps(daemon, models, tmp_path):
    sizes = np.random.default_rng(0).integers(64, 160, (1000, 2)).tolist()
    spec = f_lite(tmp_path, models["f-lite"], sizes)

    found = daemon.client.inspect(spec())
    prepared = prepare_run(spec(TINY_TEXT, "epochs=null", "steps=1"), tmp_path / "run")

    plan = prepared.first_plan()
    assert (found.images, found.steps_per_epoch) == (1000, 250)
    assert len(found.buckets) <= 36
    assert {side % 8 for bucket in found.buckets for side in (bucket.width, bucket.height)} == {0}
    assert len({view.sample.target.location for step in range(250) for view in plan.batch(step)}) == 1000
