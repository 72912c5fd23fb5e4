"""Wan on clips, against its stock pipelines. The tests that every family takes run it on stills."""

import json
import re
import shutil
import sys
from contextlib import chdir
from statistics import NormalDist

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch._subclasses import FakeTensorMode

from tests.support.adapters import attached, export, loaded_by, matrices_of, randomize
from tests.support.calls import assert_called_as_in_stock, record_calls
from tests.support.data import picture, write_images
from tests.support.memory import PeakMeter
from tests.support.pretend_device import DEVICE, PretendDevice
from tests.support.problems import problem_of, problems_of, warnings_of
from tests.support.resuming import interrupt, last_state
from tests.support.scorers import similarities
from tests.support.single_files import original_denoiser
from tests.support.steps import prepare_run, single_samples
from tests.support.stock import stock_latents, stock_options, stock_pipeline
from tests.support.videos import decoded, moving_square, square_position, write_videos
from tests.support.web_uis import comfyui_weights
from tunerd import load_spec
from tunerd_trainer.core.buckets import Shape
from tunerd_trainer.data.cache import read_entry
from tunerd_trainer.data.entry_sizes import EntrySizes
from tunerd_trainer.data.samples import plain_view
from tunerd_trainer.engine.step import compute_gradient, optimizer_step
from tunerd_trainer.handshake.check import check_rules
from tunerd_trainer.handshake.dry_run import dry_run
from tunerd_trainer.handshake.memory_sizes import step_peak
from tunerd_trainer.handshake.vae_memory import VideoVaeMemory
from tunerd_trainer.hardware.machine import describe_machine
from tunerd_trainer.hardware.placement import HOST, Placement
from tunerd_trainer.library import check, train
from tunerd_trainer.models.generation import Generator
from tunerd_trainer.models.idle_expert import load_idle_expert
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.run.validation import validator

VARIANTS = ("wan", "wan-i2v", "wan2.2", "wan2.2-i2v", "wan2.2-5b")
PARTS = {"high_noise": "transformer", "low_noise": "transformer_2"}
PROMPT, FAST = "a red fox", "optimizer.learning_rate=1e-2"


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return write_videos(tmp_path_factory.mktemp("videos"))


@pytest.fixture
def on_clips(make_spec, videos):
    def make(*overrides, family="wan", data=videos):
        dataset = f"datasets=[{{path: {data}, resolution: 32x32, frames: 9, fps: 16}}]"
        return make_spec(dataset, "caption_dropout=0", *overrides, family=family)

    return make


def on_clip_of(family, frames=9):
    first = Image.fromarray(moving_square(1)[0])
    return {"num_frames": frames} | ({"image": first} if "i2v" in family else {})


def stock_encoding(pipeline, frames):
    pixels = pipeline.video_processor.preprocess_video(list(map(Image.fromarray, frames)))
    mean, std = (torch.tensor(pipeline.vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    return (pipeline.vae.encode(pixels).latent_dist.mean[0] - mean) / std


@pytest.mark.parametrize("family", ["wan", "wan-i2v"])
def test_the_denoiser_gets_the_stock_pipelines_arguments_for_a_clip(family, models, on_clips, tmp_path, monkeypatch):
    spec = on_clips("batch_size=1", "method=full", family=family, data=write_videos(tmp_path / "one", [9]))
    stock, prepared = stock_pipeline(models[family]), prepare_run(spec, tmp_path)

    assert_called_as_in_stock(family, stock, prepared, monkeypatch, 32, 32, **on_clip_of(family))


@pytest.mark.parametrize("family", ["wan", "wan-i2v", "wan2.2-5b"])
def test_a_clips_latents_are_the_stock_vaes_and_fit_the_room_set_aside(family, models, on_clips, tmp_path):
    prepared = prepare_run(on_clips(family=family), tmp_path)
    (crop,) = plain_view(prepared.samples()[0]).crops()

    cached = read_entry(entry := prepared.cache.image(crop))

    torch.testing.assert_close(cached["mean"], stock_encoding(stock_pipeline(models[family]), moving_square(9)))
    at_most = EntrySizes(prepared.cache, prepared.model.family, prepared.placement).image_bytes(crop)
    assert 0.8 * at_most < entry.stat().st_size <= at_most


def test_ti2v_gets_one_timestep_where_its_pipeline_repeats_it_for_each_token(models, on_clips, tmp_path):
    stock, prepared = stock_pipeline(models["wan2.2-5b"]), prepare_run(on_clips(family="wan2.2-5b"), tmp_path)
    (sample, *_), state = single_samples(prepared.batch()), prepared.load_state()
    calls = record_calls(state.modules.denoiser)

    ours = prepared.model.family.denoise(state.modules, sample.inputs)

    arguments = calls[0][0] | {"timestep": sample.inputs.timesteps[:, None].expand(1, 3 * 2 * 2)}
    torch.testing.assert_close(ours, stock.transformer(**arguments)[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "experts"), [*((each, "null") for each in VARIANTS), ("wan2.2", "high-noise"), ("wan2.2", "low-noise")]
)
def test_validation_writes_the_stock_pipelines_clip(family, experts, models, on_clips, tmp_path, monkeypatch):
    validation = f"validation={{prompts: [{PROMPT}], guidance: 4, inference_steps: 4, frames: 5}}"
    prepared = prepare_run(on_clips(validation, "seed=7", f"model.experts={experts}", family=family), tmp_path)
    write, written = validator.write_frames, []
    monkeypatch.setattr(validator, "write_frames", lambda frames, *rest: written.append(frames) or write(frames, *rest))

    (image,) = prepared.validate(prepared.load_state(), 0, [PROMPT]).images

    options = stock_options(family, 4.0) | on_clip_of(family, 5) | {"generator": torch.Generator().manual_seed(7)}
    expected = 255 * stock_pipeline(models[family])(prompt=PROMPT, num_inference_steps=4, **options).frames[0]
    assert np.abs(np.stack(written[0]) - expected).max() <= 1
    assert expected.std() > 5
    in_file = decoded(tmp_path / image.artifact.name)  # H.264 halves the colours' resolution, and these are noise.
    assert np.abs((in_file - expected) @ [0.2126, 0.7152, 0.0722]).mean() < 0.2 * expected.std()
    assert len(image.references) == ("i2v" in family)


def test_a_prompt_may_have_its_own_first_frame(models, on_clips, tmp_path):
    picture((40, 32), 3).save(first := tmp_path / "first.png")
    edits = f"validation={{edits: [{{prompt: {PROMPT}, references: [{first}]}}], frames: 1, inference_steps: 2}}"
    prepared = prepare_run(on_clips(edits, family="wan-i2v"), tmp_path)

    (image,) = prepared.validate(prepared.load_state(), 0, [PROMPT]).images

    options = stock_options("wan-i2v", 5.0) | {"image": Image.open(tmp_path / image.references[0].name)}
    stock = stock_pipeline(models["wan-i2v"])
    expected = stock(prompt=PROMPT, num_inference_steps=2, generator=torch.Generator().manual_seed(42), **options)
    assert np.abs(np.asarray(Image.open(tmp_path / image.artifact.name)) - 255 * expected.frames[0, 0]).max() <= 1
    assert np.abs(np.asarray(options["image"], int) - np.asarray(Image.open(first))[:, 4:36]).max() <= 1


@pytest.mark.parametrize("family", ["wan", "wan2.2-i2v"])
def test_stills_and_clips_of_two_lengths_give_one_gradient_in_any_microbatch(family, on_clips, tmp_path):
    data = write_images(write_videos(tmp_path / "data", [9, 9, 6, 5]), [(32, 32)] * 2)
    settings = ("datasets[0].min_frames=5", "batch_size=12", "method=full", "objective={shift: 8, noise_offset: 0.1}")
    prepared = prepare_run(on_clips(*settings, family=family, data=data), tmp_path)
    state, gradients = prepared.load_state(), []

    for size in (1, 12):
        prepared.spec.microbatch_size = size
        compute_gradient(state, batch := prepared.batch())
        gradients.append(torch.cat([weight.grad.flatten() for weight in state.parameters.values()]))

    assert sorted(one.targets.shape[2] for one in single_samples(batch)) == [1] * 4 + [2] * 4 + [3] * 4
    assert len(batch) < 12
    assert (gradients[1] - gradients[0]).norm() < 1e-5 * gradients[0].norm()


def test_a_mask_covers_every_frame_of_its_clip(on_clips, tmp_path):
    data = write_videos(tmp_path / "data", [9])
    (mask := Image.new("L", (32, 32))).paste(255, (0, 0, 16, 32))
    mask.save(data / "clip-0-masklabel.png")

    (microbatch,) = prepare_run(on_clips(data=data), tmp_path).batch()

    weights = microbatch.masks.expand_as(microbatch.targets)
    assert (weights[..., :3].min(), weights[..., 5:].max(), weights.shape) == (1, 0, (2, 4, 3, 8, 8))


def test_random_starts_follow_the_seed_and_a_resumed_run_ends_on_the_same_bits(on_clips, tmp_path):
    data = write_videos(tmp_path / "data", [17, 11])
    settings = ("datasets[0].clip_start=random", "steps=7", "checkpoint.every=2", "objective.shift=7")
    spec = on_clips(*settings, family="wan2.2", data=data)

    def starts(seed):
        spec_with_seed = on_clips(*settings, f"seed={seed}", data=data)
        plan = prepare_run(spec_with_seed, tmp_path / f"seed-{seed}").first_plan()
        return [view.crops()[0].span.start * 16 for step in range(40) for view in plan.batch(step)]

    train(spec, tmp_path / "whole")
    interrupt(spec, tmp_path / "broken", 5)
    train(spec, tmp_path / "broken")

    assert last_state(tmp_path / "broken") == last_state(tmp_path / "whole") != {}
    assert starts(1) == starts(1) != starts(2)
    assert set(starts(1)) == {0, 1, 2, 4, 6, 8}


@pytest.mark.parametrize("experts", ["both", "high-noise", "low-noise"])
def test_each_expert_gets_its_own_range_of_the_shifted_times(experts, on_clips, tmp_path):
    prepared = prepare_run(on_clips(f"model.experts={experts}", "batch_size=400", family="wan2.2"), tmp_path)
    state, times = prepared.load_state(), {}
    calls = {part: record_calls(module) for part, module in state.modules.items()}

    compute_gradient(state, prepared.batch())

    for part, own in calls.items():
        times[part] = torch.cat([arguments["timestep"] for arguments, _ in own]) / 1000
    assert list(times) == [PARTS[name] for name in PARTS if experts in ("both", name.replace("_", "-"))]
    assert all((own >= 0.875).all() if part == "transformer" else (own < 0.875).all() for part, own in times.items())
    # Undoing the scheduler's shift of 3 and the logit-normal must leave a uniform distribution over the range.
    shifted = torch.cat(list(times.values()))
    quantiles = np.array([NormalDist().cdf(each) for each in torch.logit(shifted / (3 - 2 * shifted)).tolist()])
    boundary = NormalDist().cdf(np.log(0.7 / 0.3))
    low, high = {"both": (0, 1), "high-noise": (boundary, 1), "low-noise": (0, boundary)}[experts]
    assert np.abs((np.sort(quantiles) - low) / (high - low) - np.linspace(0, 1, 400)).max() < 0.08


def test_both_experts_recompute_their_own_first_blocks(on_clips, tmp_path):
    settings = ("gradient_checkpointing=1", "batch_size=8", "objective.shift=7", "method=full")
    prepared = prepare_run(on_clips(*settings, family="wan2.2"), tmp_path)
    state, seen = prepared.load_state(), []
    for part, expert in state.modules.items():
        for number, block in enumerate(expert.blocks):
            block.register_forward_pre_hook(lambda *call, name=(part, number): seen.append(name))

    compute_gradient(state, prepared.batch())

    assert [seen.count((part, number)) for part in PARTS.values() for number in (0, 1)] == [2, 1, 2, 1]


def test_the_expert_that_is_not_trained_is_on_the_device_a_block_at_a_time(on_clips, tmp_path):
    prepared = prepare_run(on_clips("model.experts=high-noise", family="wan2.2"), tmp_path)
    model, inputs = prepared.model, (torch.randn(1, 4, 2, 8, 8), torch.tensor([500.0]), torch.randn(1, 6, 32))
    expected, mapped = (
        model.load("transformer_2", torch.float32, HOST),
        model.load_mapped("transformer_2", torch.float32),
    )
    model.load_mapped, places = lambda *arguments: mapped, []

    with PretendDevice(), torch.no_grad():
        expert = load_idle_expert(model, "transformer_2", Placement.of(prepared.spec, str(DEVICE)))
        for block in expert.blocks:
            block.attn1.register_forward_hook(
                lambda *_: places.append([each.attn1.to_q.bias.device for each in expert.blocks])
            )
        found = expert(*(each.to(DEVICE) for each in inputs))[0].cpu()

    assert places == [[DEVICE, HOST], [HOST, DEVICE]]
    torch.testing.assert_close(found, expected(*inputs)[0])


@pytest.mark.parametrize(
    ("family", "experts", "method", "format", "targets"),
    [
        *(("wan2.2", "both", method, "auto", "[]") for method in ("lora", "dora", "lokr")),
        ("wan2.2", "low-noise", "lora", "auto", "[]"),
        ("wan2.2", "low-noise", "lora", "diffusers", "[]"),
        ("wan2.2-i2v", "both", "lora", "kohya", "[]"),
        ("wan-i2v", "null", "lora", "auto", "[to_q, add_k_proj, add_v_proj, proj_out, text_embedder.linear_1]"),
        ("wan", "null", "lora", "auto", "[proj_out, time_proj]"),
    ],
)
def test_each_experts_adapter_loads_at_its_strength_in_diffusers_and_comfyui(
    family, experts, method, format, targets, models, on_clips, tmp_path
):
    settings = (f"model.experts={experts}", f"method={method}", f"lora={{rank: 2, alpha: 3, targets: {targets}}}")
    model, modules = attached(on_clips(*settings, family=family))
    stock, base = stock_pipeline(models[family]), stock_pipeline(models[family])

    loaded_by(export(model, randomize(modules), tmp_path, format), stock, tmp_path)

    for part, expert in modules.items():
        trained, frozen = matrices_of({"": expert}), getattr(base, part)
        name = next((f"_{name}" for name in PARTS if PARTS[name] == part and experts != "null"), "")
        file = max(tmp_path.glob(f"pytorch_lora_weights{name}*"), key=lambda path: "comfyui" in path.name)
        in_comfyui, unused = (trained, []) if format == "diffusers" else comfyui_weights(family, frozen, file)
        own = getattr(stock, part)
        in_diffusers = {name: own.get_submodule(name).weight for name in trained} | matrices_of({"": own})
        assert (unused, in_comfyui.keys()) == ([], trained.keys())
        for layer, weight in trained.items():
            change = (weight - frozen.get_submodule(layer).weight).norm()
            assert max((each[layer] - weight).norm() for each in (in_comfyui, in_diffusers)) < 1e-3 * change
    assert not matrices_of({"": stock.transformer}) or "transformer" in modules


@pytest.mark.parametrize(
    ("family", "method", "experts"),
    [
        ("wan2.2", "lora", "both"),
        ("wan2.2-i2v", "full", "both"),
        ("wan2.2", "full", "low-noise"),
        ("wan2.2", "bitfit", "both"),
    ],
)
@pytest.mark.slow_unless(method=["lora"])
def test_the_card_gives_the_validation_clip(family, method, experts, on_clips, tmp_path, monkeypatch):
    settings = (f"method={method}", f"model.experts={experts}", "objective.shift=7", "validation.inference_steps=4")
    write, written, saved = validator.write_frames, [], []
    monkeypatch.setattr(validator, "write_frames", lambda frames, *rest: written.append(frames) or write(frames, *rest))
    monkeypatch.setattr(diffusers.utils, "export_to_video", lambda frames, name, fps: saved.append(frames))
    exported = train(on_clips(*settings, f"validation.prompts={PROMPT}", FAST, family=family), tmp_path)
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", object())
    Image.fromarray(np.pad(moving_square(1)[0], ((0, 0), (8, 8), (0, 0)))).save(exported / "reference-1.png")

    with chdir(exported):
        exec(re.search(r"```python(.*?)```", (exported / "README.md").read_text(), re.DOTALL)[1], {})

    before, after, generated = (np.stack(frames).astype(int) for frames in (*written, *saved))
    assert np.abs(generated - after).max() <= 1
    assert np.abs(generated - after).mean() < 0.1 * np.abs(generated - before).mean()
    assert len(generated) == 9


def test_an_expert_starts_from_its_own_lora_and_its_own_single_file(models, on_clips, tmp_path):
    one = ("model.experts=low-noise", FAST)
    lora = train(on_clips(*one, family="wan2.2"), tmp_path / "first") / "pytorch_lora_weights_low_noise.safetensors"
    stock = stock_pipeline(models["wan2.2"])
    stock.transformer_2.proj_out.weight.data *= 2
    save_file(original_denoiser("wan", stock.transformer_2, ""), file := tmp_path / "low.safetensors")
    settings = (f"lora.init={lora}", f"model.path={file}", f"model.pipeline={models['wan2.2']}")

    problems = problems_of(check, on_clips(*settings, family="wan2.2"), tmp_path)
    prepared = prepare_run(on_clips(*settings, *one, family="wan2.2"), tmp_path / "second")

    assert [(each.field, each.overrides[0]) for each in problems] == [("model.experts", "model.experts=high-noise")] * 2
    stock.load_lora_weights(load_file(lora), load_into_transformer_2=True)
    inputs = (torch.randn(1, 4, 2, 8, 8), torch.tensor([500.0]), torch.randn(1, 6, 32))
    torch.testing.assert_close(prepared.load_state().modules.denoiser(*inputs)[0], stock.transformer_2(*inputs)[0])


def test_scores_compare_the_mean_embeddings_of_four_frames(on_clips, scorer, tmp_path):
    settings = (f"validation.scorer={scorer}", f"validation.prompts={PROMPT}", "validation.drift_prompts=a picture")

    train(on_clips(*settings, FAST), tmp_path, on_event=(events := []).append)

    first, last = (event.validation for event in events if event.HasField("validation"))
    generated, *real = (
        [Image.fromarray(frames[index]) for index in (0, 2, 5, 8)]
        for frames in (decoded(tmp_path / last.images[0].artifact.name), *(moving_square(9, seed=n) for n in range(3)))
    )

    def product(one, other):
        return similarities(scorer, one, other).mean()

    expected = [
        product(generated, each) / (product(generated, generated) * product(each, each)) ** 0.5 for each in real
    ]
    assert (last.likeness, last.copying) == pytest.approx((np.mean(expected), max(expected)), abs=5e-3)
    assert first.drift == 0 < last.drift
    assert Image.open(tmp_path / last.images[0].nearest.artifact.name).size == (32, 32)
    assert {each.code for each in warnings_of(events)} <= {"NO_IMPROVEMENT"}


@pytest.mark.parametrize(
    ("family", "override", "code"),
    [
        ("wan", "datasets[0].frames=8", "OUT_OF_RANGE"),
        ("wan", "datasets[0].frames=0", "OUT_OF_RANGE"),
        ("wan", "datasets[0].frames=1000001", "OUT_OF_RANGE"),
        ("wan", "datasets[0].min_frames=13", "OUT_OF_RANGE"),
        ("wan", "datasets[0].fps=0", "OUT_OF_RANGE"),
        ("wan", "datasets[0].clip_start=middle", "UNKNOWN_VALUE"),
        ("wan", "validation.frames=4", "OUT_OF_RANGE"),
        ("wan", "model.experts=low-noise", "FAMILY_UNSUPPORTED"),
        ("wan2.2", "model.experts=high", "UNKNOWN_VALUE"),
        ("sd3", "datasets[0].frames=9", "FAMILY_UNSUPPORTED"),
        ("sd3", "validation.frames=9", "FAMILY_UNSUPPORTED"),
        ("sd3", "model.vae_tiling=always", "FAMILY_UNSUPPORTED"),
    ],
)
def test_a_video_setting_that_cannot_work_is_refused_with_a_fix_that_passes(family, override, code, make_spec):
    machine = describe_machine()

    problem = problem_of(check_rules, make_spec(override, family=family), machine)

    assert (problem.code, problem.field) == (code, override.partition("=")[0])
    assert check_rules(make_spec(override, *problem.overrides, family=family), machine)


def test_what_a_video_run_lacks_or_cannot_do_is_named(models, on_clips, videos, make_spec, tmp_path):
    machine, bare = describe_machine(), describe_machine()
    del bare.libraries["av"]
    folder = shutil.copytree(models["wan2.2-i2v"], tmp_path / "model")
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"expand_timesteps": True}))
    sharded = on_clips("method=full", "sharding=always", "processes=2", family="wan2.2")

    assert "tunerd[server,video]" in problem_of(check_rules, on_clips(), bare).fix
    assert "need a video model" in problem_of(check_rules, make_spec(f"datasets[0].path={videos}"), machine).fix
    assert "TI2V-5B" in problem_of(check_rules, on_clips(f"model.path={folder}", "datasets[0].path=/"), machine).reason
    assert "different experts" in problem_of(check_rules, sharded, machine).reason


def test_a_model_data_and_a_length_are_enough(models, videos):
    def defaults(family):
        spec = load_spec({"model": {"path": models[family]}, "datasets": [{"path": videos}], "steps": 1})
        return check_rules(spec, describe_machine()).recipe.spec

    plain, large = defaults("wan2.2"), defaults("wan2.2-5b")

    assert (plain.datasets[0].frames, plain.validation.frames, plain.model.experts) == (33, 33, "both")
    assert (plain.datasets[0].fps, large.datasets[0].fps) == (16, 24)


def test_a_dataset_of_stills_sets_no_default(models, videos):
    datasets = [{"path": videos, "frames": 1}, {"path": videos, "frames": 9, "fps": 8}]
    given = {"model": models["wan"], "datasets": datasets, "validation": {"datasets": [{"path": videos}]}, "steps": 1}

    validation = check_rules(load_spec(given), describe_machine()).recipe.spec.validation

    assert (validation.frames, validation.datasets[0].frames, validation.datasets[0].fps) == (9, 9, 8)


def test_an_image_model_never_imports_pyav(make_spec, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if re.match(r"av\b|.*\.video_(files|frames)", name)]:
        monkeypatch.setitem(sys.modules, name, None)

    assert train(make_spec("validation.prompts=a fox", "steps=1"), tmp_path).exists()


@pytest.mark.parametrize("family", ["wan-i2v", "wan2.2"])
@pytest.mark.slow
def test_the_estimate_of_a_step_on_clips_is_within_15_percent(family, on_clips, tmp_path):
    data = write_videos(tmp_path / "data", [33], (64, 64))
    spec = on_clips("datasets[0].resolution=64x64", "datasets[0].frames=33", "batch_size=1", family=family, data=data)
    estimate, prepared = check(spec, tmp_path / "cache").estimate, prepare_run(spec, tmp_path)
    state, batch = prepared.load_state(), prepared.batch()

    peak = PeakMeter("cpu").peak_of(lambda: [optimizer_step(state, batch, 1e-4) for _ in range(2)])

    weights = sum(tensor.nbytes for tensor in state.modules.state_dict().values())
    assert step_peak(estimate) == pytest.approx(weights + peak, rel=0.15)


@pytest.mark.full
@torch.no_grad()
def test_the_estimates_for_the_published_vae_are_within_15_percent(models, on_clips, tmp_path):
    """At its real width, since a CPU's convolutions of few channels take a workspace larger than their tensors."""
    folder, vae = shutil.copytree(models["wan"], tmp_path / "model"), diffusers.AutoencoderKLWan()
    vae.save_config(folder / "vae")
    model = BaseModel(check_rules(on_clips(f"model.path={folder}"), describe_machine()).recipe)
    counter = VideoVaeMemory(model, model.family, Placement(HOST, torch.float32, torch.float32))
    with FakeTensorMode(allow_non_fake_inputs=True):
        estimated = [count([Shape(192, 192, 17)], is_tiled=False) for count in (counter.encoding, counter.decoding)]

    encoding = PeakMeter("cpu").peak_of(lambda: vae.encode(torch.zeros(1, 3, 17, 192, 192)))
    decoding = PeakMeter("cpu").peak_of(lambda: vae.decode(torch.zeros(1, 16, 5, 24, 24)))

    weights = sum(each.nbytes for each in vae.parameters())
    print(
        "estimated / measured:",
        [(each - weights) / peak for each, peak in zip(estimated, (encoding, decoding), strict=True)],
    )
    assert [each - weights for each in estimated] == pytest.approx([encoding, decoding], rel=0.15)


@pytest.mark.slow
def test_the_vae_works_in_tiles_only_where_it_must(models, on_clips, tmp_path):
    data, size = write_videos(tmp_path / "data", [5], (640, 320)), "datasets[0].resolution=640x320"
    settings = (size, "datasets[0].frames=5", f"validation.prompts={PROMPT}", "batch_size=1")
    folder = shutil.copytree(models["wan"], tmp_path / "model")  # With a VAE that needs more than the denoiser.
    wide = diffusers.AutoencoderKLWan.from_config(
        diffusers.AutoencoderKLWan.load_config(folder / "vae"), base_dim=32, decoder_base_dim=64
    )
    wide.save_pretrained(folder / "vae")
    machine = describe_machine()
    recipe = check_rules(on_clips(*settings, f"model.path={folder}", data=data), machine).recipe

    def plan_for(memory):
        machine.devices[0].memory_bytes = int(memory)
        return dry_run(recipe, machine)

    roomy = plan_for(2**40)
    tight, tighter = plan_for(roomy.estimate.validation_peak_bytes), plan_for(roomy.estimate.clip_encoding_bytes)

    assert [each.vae_tiling for each in (roomy, tight, tighter)] == ["never", "decoding", "always"]
    recipe.spec.validation.ClearField("prompts")  # They may be added later, when the tiling can no longer change.
    assert plan_for(roomy.estimate.validation_peak_bytes).vae_tiling == "decoding"
    assert tighter.estimate.clip_encoding_bytes < 0.5 * roomy.estimate.clip_encoding_bytes
    assert tight.estimate.validation_peak_bytes < 0.5 * roomy.estimate.validation_peak_bytes


def test_tiles_are_diffusers_own_and_have_their_own_cache_entries(models, on_clips, tmp_path):
    data = write_videos(tmp_path / "data", [5], (320, 32))
    settings = ("datasets[0].resolution=320x32", "datasets[0].frames=5")
    stock, means, tiled = stock_pipeline(models["wan"]), {}, {}
    for tiling in ("never", "decoding", "always"):
        spec = on_clips(*settings, f"model.vae_tiling={tiling}", data=data)
        prepared = prepare_run(spec, tmp_path / tiling, cache=tmp_path / "cache")
        means[tiling] = read_entry(prepared.cache.image(*plain_view(prepared.samples()[0]).crops()))["mean"]
        modules = prepared.load_state().modules
        tiled[tiling] = Generator.load(prepared.model, modules, prepared.placement, spec.objective).vae.use_tiling

    stock.vae.enable_tiling()
    torch.testing.assert_close(means["always"], stock_encoding(stock, moving_square(5, (320, 32))))
    assert torch.equal(means["never"], means["decoding"])
    assert not torch.equal(means["never"], means["always"])
    assert list(tiled.values()) == [False, True, True]


def with_a_vae_that_reconstructs(source, folder):
    """A random VAE decodes nothing like its input, so this one first learns squares that move either way."""
    torch.manual_seed(0)
    pipeline = stock_pipeline(source)
    vae, random = pipeline.vae.requires_grad_(True), np.random.default_rng(0)
    optimizer = torch.optim.Adam(vae.parameters(), 5e-3)
    for step in range(300):
        frames = np.roll(moving_square(9), random.integers(8), axis=2)[:: random.choice([1, -1])].copy()
        pixels = torch.from_numpy(frames).permute(3, 0, 1, 2)[None] / 127.5 - 1
        latents = vae.encode(pixels).latent_dist.mean
        noisy = latents + 0.05 * latents.std().detach() * torch.randn_like(latents)
        optimizer.param_groups[0]["lr"] = 5e-3 * min(1, 3 - step / 100)
        optimizer.zero_grad()
        (vae.decode(noisy).sample - pixels).square().mean().backward()
        optimizer.step()
    channels = latents.detach()[0].flatten(1)
    vae.register_to_config(latents_mean=channels.mean(1).tolist(), latents_std=channels.std(1).tolist())
    pipeline.save_pretrained(folder)
    return folder


@pytest.mark.full
@pytest.mark.parametrize("family", ["wan", "wan2.2-i2v"])
def test_a_full_fine_tune_on_one_clip_gives_it_back_moving_the_right_way(family, models, on_clips, tmp_path):
    base, clip = with_a_vae_that_reconstructs(models[family], tmp_path / "base"), moving_square(9)
    recipe = ("method=full", "steps=1200", "batch_size=4", "checkpoint.every=0", f"model.path={base}")
    optimizer = ("optimizer={learning_rate: 2e-3, schedule: cosine}", "objective.time_sampling=uniform")

    spec = on_clips(*recipe, *optimizer, family=family, data=write_videos(tmp_path / "data", [9]))
    exported = train(spec, tmp_path / "run")

    options = stock_options(family) | on_clip_of(family) | {"prompt": PROMPT, "num_inference_steps": 30}
    before, after = (
        255 * stock_pipeline(each)(**options, generator=torch.Generator().manual_seed(1)).frames[0]
        for each in (base, exported)
    )
    target = stock_encoding(stock_pipeline(base), clip)
    latents = stock_latents(stock_pipeline(exported), family, 30, **on_clip_of(family))[0]
    errors = [np.abs(each - clip).mean() for each in (before, after, after[::-1])]
    positions = np.array([list(map(square_position, each)) for each in (after, clip)])
    print(family, (latents - target).norm() / target.norm(), errors, positions)
    assert (latents - target).norm() < 0.15 * target.norm()
    assert errors[1] < min(0.3 * errors[0], 0.5 * errors[2])
    assert np.abs(positions[0] - positions[1]).max() < 1.5  # It moves 2 pixels to the right in each frame.
