import copy
import json
import shutil
from collections import namedtuple

import pytest
import torch

from tests.support.data import write_images
from tests.support.full_sizes import full_size_configs
from tests.support.memory import PeakMeter
from tests.support.problems import problem_of
from tests.support.steps import prepare_run
from tunerd_trainer.core.choices import COMFORTABLE_SHARE, Weights
from tunerd_trainer.engine.step import optimizer_step
from tunerd_trainer.handshake.check import check_rules
from tunerd_trainer.handshake.dry_run import dry_run
from tunerd_trainer.handshake.memory_plan import fit
from tunerd_trainer.handshake.memory_sizes import Counts, step_peak
from tunerd_trainer.handshake.memory_timeline import MemoryTimeline
from tunerd_trainer.handshake.result import check_result
from tunerd_trainer.handshake.step_time import Work
from tunerd_trainer.hardware.known_devices import assumed_machine
from tunerd_trainer.hardware.machine import describe_machine
from tunerd_trainer.hardware.placement import HOST
from tunerd_trainer.library import check, train

GIB = 2**30


def dry_run_on(machine, spec, memory=None):
    machine = copy.deepcopy(machine)
    for device in machine.devices if memory else ():
        device.memory_bytes = int(memory)
    return dry_run(check_rules(spec, machine).recipe, machine)


def measured_peak(prepared):
    """The weights, and the most that torch's allocator handed out beyond them over two steps."""
    state = prepared.load_state()
    batch = prepared.batch()
    peak = PeakMeter("cpu").peak_of(lambda: [optimizer_step(state, batch, 1e-4) for _ in range(2)])
    return sum(tensor.nbytes for tensor in state.modules.denoiser.state_dict().values()) + peak


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param("method=lora microbatch_size=4", marks=pytest.mark.full),
        pytest.param("method=full microbatch_size=2 gradient_checkpointing=always", marks=pytest.mark.full),
        "precision=bf16 microbatch_size=3",
        pytest.param("method=full microbatch_size=4 gradient_checkpointing=1", marks=pytest.mark.slow),
    ],
)
@pytest.mark.full_unless(family=["flux", "sd"])
def test_the_estimate_is_within_15_percent_of_the_measured_peak(family, settings, make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(128, 128)] * 4)  # References of other shapes would split the microbatch.
    for caption in data.glob("*.txt"):  # The estimate is for the longest captions.
        caption.write_text("a red fox " * 20)
    dataset = (f"datasets[0].path={data}", "datasets[0].resolution=128x128", "caption_dropout=0")
    spec = make_spec(*dataset, "batch_size=4", *settings.split(), family=family)

    estimated, measured = (
        step_peak(check(spec, tmp_path / "cache").estimate),
        measured_peak(prepare_run(spec, tmp_path)),
    )

    print(f"{family} {settings}: estimated / measured = {estimated / measured:.3f}")
    assert estimated == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize("family", ["krea2", "z-image", "flux2-klein", "flux2", "qwen-image", "qwen-image-2.1"])
@pytest.mark.full_unless(family=["flux2-klein"])
def test_the_estimate_covers_what_a_language_model_needs_to_encode_the_longest_caption(family, make_spec, tmp_path):
    spec = make_spec("model.max_text_tokens=256", family=family)
    model = prepare_run(spec, tmp_path).model
    parts = {part: model.load(part, torch.float32, HOST) for part in model.layout.family.text_parts}
    pipeline = model.family.pipeline(**parts)

    with torch.no_grad():
        peak = PeakMeter("cpu").peak_of(lambda: model.family.encode_text(pipeline, "a red fox " * 100))

    measured = peak + sum(weight.nbytes for weight in parts["text_encoder"].parameters())
    estimated = check(spec, tmp_path / "cache").estimate.text_encoders_bytes
    print(f"{family}: estimated / measured = {estimated / measured:.3f}")
    assert 0.85 * measured < estimated < 4 * measured  # It allows for a longer template than these have.


def test_a_large_microbatch_is_not_underestimated_where_the_weights_set_the_peak_of_a_small_one(make_spec, tmp_path):
    settings = ("method=full", "gradient_checkpointing=always", "datasets[0].resolution=16x16", "batch_size=96")
    spec = make_spec(*settings, family="sd")

    estimated = step_peak(check(spec, tmp_path / "cache").estimate)

    assert estimated == pytest.approx(measured_peak(prepare_run(spec, tmp_path)), rel=0.15)


def test_one_pass_gives_the_peak_of_a_smaller_batch_even_for_a_model_that_loops_over_its_samples():
    layer = torch.nn.Linear(64, 256)

    def timeline_of(samples):
        layer.zero_grad()
        timeline = MemoryTimeline(list(layer.parameters()))
        inputs = timeline.add(torch.zeros(samples, 8, 64))
        with timeline:
            layer(torch.stack([each.tanh() for each in inputs])).sin().sum().backward()
        return timeline

    largest = timeline_of(12)

    for samples in (1, 3, 6):  # At 1, the weight's gradient sets the peak.
        assert largest.peak(samples / 12) == pytest.approx(timeline_of(samples).peak(), rel=0.02)


def test_the_checkpoint_and_cache_sizes_are_those_on_disk(make_spec, tmp_path):
    spec = make_spec("method=full", "datasets[0].resolution=128x128", "model.max_text_tokens=64")
    estimate = check(spec, tmp_path / "cache").estimate

    train(spec, tmp_path)

    assert sum(path.stat().st_size for path in tmp_path.glob("checkpoints/*/*")) == pytest.approx(
        estimate.checkpoint_bytes, rel=0.05
    )
    for kind, size in (("latents", estimate.cached_image_bytes), ("texts", estimate.cached_caption_bytes)):
        assert next(tmp_path.glob(f"cache/{kind}/*/*")).stat().st_size == pytest.approx(size, rel=0.05)


def test_less_memory_means_smaller_microbatches_then_recomputation_then_a_refusal(make_spec):
    machine, spec = describe_machine(), make_spec("datasets[0].resolution=128x128", "batch_size=6")
    one = step_peak(dry_run_on(machine, make_spec("datasets[0].resolution=128x128", "microbatch_size=1")).estimate)

    choices = [dry_run_on(machine, spec, one * share) for share in (10, 4, 1.2, 1.0)]

    assert [(each.microbatch_size, each.gradient_checkpointing) for each in choices] == [
        (6, "never"),
        (3, "never"),
        (1, "never"),
        (1, "1"),
    ]
    assert problem_of(lambda: dry_run_on(machine, spec, one / 20)).code == "MEMORY_TOO_SMALL"
    spec.microbatch_size, spec.gradient_checkpointing = 6, "never"
    assert (
        problem_of(lambda: dry_run_on(machine, spec, one * 1.2)).fix
        == "--set gradient_checkpointing=auto --set microbatch_size=null"
    )


def test_only_as_many_blocks_are_recomputed_as_the_memory_demands(make_spec, tmp_path):
    machine, settings = describe_machine(), ("method=full", "datasets[0].resolution=128x128", "batch_size=1")
    spec = make_spec(*settings, family="sdxl")
    memory = step_peak(dry_run_on(machine, spec).estimate) * 0.85 / COMFORTABLE_SHARE

    blocks = int(dry_run_on(machine, spec, memory).gradient_checkpointing)

    chosen, fewer = (
        measured_peak(
            prepare_run(make_spec(*settings, f"gradient_checkpointing={count}", family="sdxl"), tmp_path / str(count))
        )
        for count in (blocks, blocks - 2)
    )
    assert chosen < 1.02 * COMFORTABLE_SHARE * memory < fewer


def test_a_full_fine_tune_is_sharded_only_if_it_must_be_and_can_be(make_spec):
    cards, settings = assumed_machine("h100", describe_machine(), 4), ("device=cuda", "method=full", "processes=4")
    whole = dry_run_on(cards, make_spec(*settings, family="sdxl"))
    less = step_peak(whole.estimate) * 0.9

    sharded = dry_run_on(cards, make_spec(*settings, family="sdxl"), less)

    assert (whole.sharding, sharded.sharding, sharded.gradient_checkpointing) == ("never", "always", "never")
    assert sharded.estimate.optimizer_bytes == whole.estimate.optimizer_bytes // 4
    assert sharded.estimate.checkpoint_bytes == whole.estimate.checkpoint_bytes
    assert dry_run_on(cards, make_spec(*settings, "optimizer.name=adafactor", family="sdxl"), less).sharding == "never"


@pytest.mark.full
def test_a_full_flux_on_eight_cards_is_offered_an_optimizer_that_shards(models, make_spec, tmp_path):
    model, cards = (
        full_size_configs("flux", models["flux"], tmp_path / "model"),
        assumed_machine("a100-40g", describe_machine(), 8),
    )
    settings = (
        f"model={{path: {model}}}",
        "device=cuda",
        "precision=auto",
        "datasets[0].resolution=1024",
        "method=full",
    )
    settings += ("processes=8", "batch_size=8", "optimizer.name=adamw8bit-bnb")

    problem = problem_of(lambda: dry_run_on(cards, make_spec(*settings)))
    fixed = dry_run_on(cards, make_spec(*settings, *problem.overrides))

    print(problem.fix, fixed)
    assert "optimizer.name=adamw" in problem.overrides
    assert fixed.sharding == "always"
    assert fixed.estimate.optimizer_bytes == pytest.approx(11.9e9 * 8 / 8, rel=0.02)


@pytest.mark.parametrize(
    ("overrides", "chosen"),
    [
        ((), "auto"),
        (("steps=50",), "never"),
        (("deterministic=true",), "never"),
        (("model.quantization=int8-quanto", "model.offload=true"), "auto"),
        (("device=cpu", "tf32=false"), "never"),
    ],
)
def test_auto_compiles_only_a_long_run_on_a_gpu(overrides, chosen, make_spec):
    spec = make_spec("device=cuda", "deterministic=false", "steps=5000", *overrides)
    checked = check_rules(spec, assumed_machine("h100", describe_machine()))

    assert check_result(checked, dry_run(checked.recipe, checked.machine), None).spec.compile == chosen


def test_auto_does_not_compile_a_family_without_transformer_blocks(make_spec):
    spec = make_spec("device=cuda", "deterministic=false", "steps=5000", family="deepfloyd-if")

    assert check_rules(spec, assumed_machine("h100", describe_machine())).recipe.spec.compile == "never"


@pytest.mark.full
def test_flux_on_a_small_card_is_offered_quantization_or_offloading(models, make_spec, tmp_path):
    model, card = (
        full_size_configs("flux", models["flux"], tmp_path / "model"),
        assumed_machine("rtx4090", describe_machine()),
    )
    settings = (f"model={{path: {model}}}", "device=cuda", "precision=auto", "datasets[0].resolution=1024")

    problem = problem_of(lambda: dry_run_on(card, make_spec(*settings)))
    estimate = dry_run_on(card, make_spec(*settings, "model.offload=true")).estimate

    assert problem.fix == "--set model.quantization=int8-quanto, or --set model.offload=true"
    assert step_peak(estimate) <= COMFORTABLE_SHARE * estimate.device_memory_bytes
    assert 0 < estimate.offloaded_bytes < 11.9e9 * 2 < estimate.offloaded_bytes + estimate.weights_bytes


def flux_counts():
    """About those of a rank-16 LoRA for FLUX.1 at 1024 pixels."""
    weights = {"base": Weights(11_840_000_000, 60_000_000), "text_encoders": Weights(4_700_000_000, 200_000_000)}
    forward = Work(frozen_flops=60e12, other_flops=15e12, elementwise_bytes=200e9, frozen_weights=11.8e9)
    return Counts(
        **weights,
        trained_shapes=[(19_000_000,)],
        activations=lambda blocks, samples, _: samples * int((28 - 26 * min(blocks, 57) / 57) * GIB),
        blocks=lambda: 57,
        gathered=0,
        validation=0,
        block_weights=[340_000_000] * 19 + [141_500_000] * 38,
        work=lambda blocks, samples: (
            forward.for_samples(samples),
            forward.plus(forward, 0.3 + min(blocks, 57) / 57).for_samples(samples),
        ),
    )


def planned_for(machine, spec):
    return fit(check_rules(spec, real_machine(*machine)).recipe.spec, real_machine(*machine), flux_counts())


def real_machine(card, host_gib, *, without=""):
    machine = assumed_machine(card, describe_machine())
    machine.compiler, machine.devices[-1].memory_bytes = "g++", host_gib * GIB
    machine.libraries.pop(without, None)
    return machine


@pytest.mark.parametrize(
    ("machine", "settings", "fix"),
    [
        (("rtx4090", 64), "", "--set model.quantization=int8-quanto, or --set model.offload=true"),
        (("rtx4090", 12), "", "--set model.quantization=int8-quanto, or --set model.offload=true"),
        (
            ("t4", 8),
            "",
            "--set model.quantization=nf4-bnb, or --set model.offload=true --set model.quantization=int8-quanto",
        ),
        (("rtx4090", 2), "model.offload=true", "--set model.quantization=int8-quanto"),
        (("rtx4090", 16), "model.offload=true model.offloaded_blocks=57", "--set model.offloaded_blocks=null"),
        (("rtx4090", 64), "model.offload=true model.offloaded_blocks=3", "--set model.offloaded_blocks=null"),
    ],
)
def test_a_fix_fits_the_card_and_the_host(machine, settings, fix, make_spec):
    def planned(*overrides):
        spec = make_spec("device=cuda", "precision=auto", *settings.split(), *overrides, family="flux")
        return planned_for(machine, spec)

    assert problem_of(planned).fix == fix
    for suggestion in fix.split(", or "):
        estimate = planned(*suggestion.replace("--set ", "").split()).estimate
        assert step_peak(estimate) < estimate.device_memory_bytes
        assert estimate.offloaded_bytes < 0.8 * machine[1] * GIB


def test_only_as_many_blocks_are_offloaded_as_the_memory_demands(make_spec):
    def planned(card, *overrides):
        settings = ("device=cuda", "precision=auto", "batch_size=1", "model.offload=true")
        return planned_for((card, 64), make_spec(*settings, *overrides, family="flux"))

    plan = planned("rtx4090", "gradient_checkpointing=always")
    fewer = planned("rtx4090", "gradient_checkpointing=always", f"model.offloaded_blocks={plan.offloaded_blocks - 1}")

    assert step_peak(plan.estimate) <= COMFORTABLE_SHARE * plan.estimate.device_memory_bytes < step_peak(fewer.estimate)
    assert 2 < plan.offloaded_blocks < 20
    assert planned("h100").offloaded_blocks == 0


def test_the_plan_offloads_in_place_of_recomputing_only_while_the_copies_keep_up(make_spec):
    def planned(card, *overrides):
        settings = ("device=cuda", "precision=auto", "batch_size=1", "compile=never", "model.offload=true")
        return planned_for((card, 64), make_spec(*settings, *overrides, family="flux"))

    slow, fast = planned("rtx3090"), planned("h100-24g")

    assert slow.offloaded_blocks > 50 > 35 > fast.offloaded_blocks
    assert int(slow.gradient_checkpointing) < int(fast.gradient_checkpointing)
    for card, plan in (("rtx3090", slow), ("h100-24g", fast)):
        others = [planned(card, each) for each in ("gradient_checkpointing=always", "model.offloaded_blocks=57")]
        assert plan.eager.planned <= min(each.eager.planned for each in others)


def test_the_4_bit_fix_is_quantos_where_bitsandbytes_is_missing(make_spec):
    machine = real_machine("t4", 1, without="bitsandbytes")
    spec = check_rules(make_spec("device=cuda", "precision=auto", family="flux"), machine).recipe.spec

    assert problem_of(fit, spec, machine, flux_counts()).fix == "--set model.quantization=int4-quanto"


def test_every_lora_target_must_name_layers(make_spec, tmp_path):
    problem = problem_of(lambda: check(make_spec("lora.targets=[to_q, to_kk, attn]"), tmp_path))

    assert problem.field == "lora.targets"
    assert "to_kk or attn matches" in problem.reason
    assert "to_k, to_out.0, to_q" in problem.fix


def test_parts_that_do_not_belong_together_are_refused(models, make_spec, tmp_path):
    config = shutil.copytree(models["sd3"], tmp_path / "model") / "vae" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"latent_channels": 16}))

    assert problem_of(lambda: check(make_spec(f"model.path={tmp_path / 'model'}"), tmp_path)).code == "SHAPE_MISMATCH"


def test_a_disk_that_is_too_small_is_refused_but_not_for_repeated_captions(make_spec, tmp_path, monkeypatch):
    data = write_images(tmp_path / "data", [(32, 32)] * 60)
    spec = make_spec(f"datasets[0].path={data}", "steps=100", "checkpoint.every=10", "model.max_text_tokens=512")
    estimate = check(spec, tmp_path).estimate

    def leave(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(free))

    rest = estimate.export_bytes + 3 * estimate.cached_caption_bytes + 60 * estimate.cached_image_bytes
    leave(5 * estimate.checkpoint_bytes + rest)
    check(spec, tmp_path)
    leave(3 * estimate.checkpoint_bytes + rest)
    assert problem_of(lambda: check(spec, tmp_path)).fix == "--set checkpoint.keep=1"
    leave(estimate.checkpoint_bytes)
    assert problem_of(lambda: check(spec, tmp_path)).code == "DISK_TOO_SMALL"


def test_the_disk_check_counts_the_export_and_credits_only_this_datas_cache(make_spec, tmp_path, monkeypatch):
    settings = ("method=full", "steps=1", "batch_size=7", "model.max_text_tokens=512")
    ours, theirs = (
        make_spec(*settings),
        make_spec(*settings, f"datasets[0].path={write_images(tmp_path / 'b', seed=9)}"),
    )
    exported = train(ours, tmp_path / "run", cache=tmp_path)
    estimate = check(ours, tmp_path).estimate

    free = estimate.checkpoint_bytes + estimate.export_bytes + estimate.cached_caption_bytes // 2
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(free))

    size = sum(path.stat().st_size for path in exported.rglob("*") if path.is_file())
    assert estimate.export_bytes == pytest.approx(size, rel=0.1)
    assert check(ours, tmp_path)
    assert problem_of(check, theirs, tmp_path).code == "DISK_TOO_SMALL"


@pytest.mark.full
@pytest.mark.parametrize(("family", "billions"), [("flux", 11.9), ("sd3", 8.1), ("sdxl", 2.57)])
def test_a_full_fine_tune_of_a_real_model_on_a_small_card_is_refused_with_a_fix_that_passes(
    family, billions, models, make_spec, tmp_path
):
    model = full_size_configs(family, models[family], tmp_path / "model")
    card = assumed_machine("rtx4090", describe_machine())
    settings = [
        f"model={{path: {model}}}",
        "device=cuda",
        "precision=auto",
        "method=full",
        "datasets[0].resolution=1024",
        "validation.prompts=a fox",
    ]

    problem = problem_of(lambda: dry_run_on(card, make_spec(*settings, family=family)))
    fixed = dry_run_on(card, make_spec(*settings, *problem.overrides, family=family))

    print(family, problem.reason, problem.fix, fixed)
    weights = float(problem.reason.partition("(weights ")[2].split()[0])
    assert weights * GIB == pytest.approx(billions * 1e9 * 4, rel=0.02)
    assert step_peak(fixed.estimate) < 0.9 * 24 * GIB
