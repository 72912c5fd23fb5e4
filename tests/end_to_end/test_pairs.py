"""Every pair of features, through the daemon. Each works, or the handshake refuses it."""

import itertools
import random

import pytest
import torch
from safetensors.torch import load_file

from tests.support.daemon import events_of, first_event
from tests.support.problems import problems_of
from tunerd_trainer.data.manifest import Manifest

# The first value of each is the plainest.
FEATURES = {
    "family": {"sdxl": [], "sd3": [], "f-lite": []},
    "method": {name: [f"method={name}"] for name in ("lora", "dora", "full", "bitfit", "controlnet")},
    "precision": {name: [f"precision={name}"] for name in ("fp32", "bf16", "fp16")}
    | {"pure-bf16": ["precision=pure-bf16", "optimizer.name=adamw-bf16"]},
    "quantization": {"": [], "int8": ["model.quantization=int8-quanto"], "nf4": ["model.quantization=nf4-bnb"]},
    "compile": {"": [], "compiled": ["compile=always"]},
    "processes": {"": [], "replicated": ["processes=2"], "sharded": ["processes=2", "sharding=always"]},
    "recomputing": {"": [], "recomputed": ["gradient_checkpointing=always"]},
    "ema": {"": [], "ema": ["ema.decay=0.9"]},
    "objective": {"": [], "huber": ["objective={loss: huber, noise_offset: 0.1}"]},
    "images": {
        "": [],
        "drawn": ["validation.prompts=a fox"],
        "scored": ["validation.prompts=a fox", "validation.drift_prompts=an owl"],
    },
    "held out": {"": [], "gated": ["validation.split=1", "gates.max_validation_loss=99", "early_stopping.patience=99"]},
    "tracker": {"": [], "tracked": ["tracking.trackers=tensorboard"]},
    "export": {"": [], "narrowed": ["export.dtype=bf16"]},
    "data": {"": [], "uploaded": [], "s3": []},
    "swap": {"": [], "swapped": []},
    "upset": {"": [], "killed": [], "paused": [], "forked": []},
}
CONFLICTS = {
    **dict.fromkeys(itertools.product(["sd3", "f-lite"], ["controlnet"]), "FAMILY_UNSUPPORTED"),
    **dict.fromkeys(itertools.product(["full", "sharded"], ["int8", "nf4"]), "FULL_NEEDS_UNQUANTIZED"),
    **dict.fromkeys(itertools.product(["sharded"], ["lora", "dora", "bitfit", "controlnet", "fp16"]), "CANNOT_SHARD"),
}


PLAINEST = {name: next(iter(values)) for name, values in FEATURES.items()}
# In CI, several processes meet only what changes a run's state. Precision and quantization are left to the grid.
IN_ONE_PROCESS = [
    name for name in FEATURES if name not in ("family", "compile", "processes", "precision", "quantization")
]
WITH_STATE = ["processes", "ema", "swap", "upset"]


def cases(features):
    """A few, in which every pair of these features but the conflicts occurs. The others are at their plainest."""

    def cost(case):
        """Compiling takes a minute, in each process, and longer for the families with more kinds of block."""
        return 1 + bool(case["compile"]) * (1 + bool(case["processes"])) * (1 + (case["family"] != "sdxl"))

    def pairs(case):
        return set(itertools.combinations(case.items(), 2))

    def is_possible(values):
        return not any(set(conflict) <= set(values) for conflict in CONFLICTS)

    def drawn():
        case = PLAINEST | {name: draw(list(FEATURES[name])) for name in features}
        case |= dict(min(missing))
        if "method" not in features and case["processes"] == "sharded":
            case["method"] = "full"
        if "family" not in features and case["method"] != "controlnet":
            case["family"] = "sd3"  # Its tiny model is the quicker, above all when sharded.
        return case

    values = [(feature, value) for feature in features for value in FEATURES[feature]]
    missing = {(a, b) for a, b in itertools.combinations(values, 2) if a[0] != b[0] and is_possible([a[1], b[1]])}
    draw, chosen = random.Random(0).choice, []
    while missing:
        tries = (drawn() for _ in range(1500 if len(features) == len(FEATURES) else 200))
        possible = [case for case in tries if is_possible(case.values())]
        chosen.append(max(possible, key=lambda case: len(pairs(case) & missing) / cost(case)))
        missing -= pairs(chosen[-1])
    return chosen


@pytest.fixture
def spec_for(daemon, s3, scorer, make_spec):
    def spec_for(case, images, *more):
        path = f"s3://{s3.bucket(images)}/data" if case["data"] == "s3" else images
        settings = [each for feature, value in case.items() for each in FEATURES[feature][value]]
        settings += [f"datasets[0].conditioning={path}"] * (case["method"] == "controlnet")
        settings += [f"validation.scorer={scorer}"] * (case["images"] == "scored")
        periodic = ("validation.every=4", "checkpoint={every: 3, weights_budget: 100MB}")
        spec = make_spec(*settings, *periodic, f"datasets[0].path={path}", *more, family=case["family"])
        return daemon.client.upload(spec) if case["data"] == "uploaded" else spec

    return spec_for


@pytest.mark.parametrize("pair", CONFLICTS, ids=" ".join)
def test_a_pair_that_cannot_work_is_refused_with_a_fix(pair, daemon, spec_for, images):
    case = PLAINEST | {"method": "full" if "sharded" in pair else "lora"}
    case |= {name: value for name, values in FEATURES.items() for value in pair if value in values}

    (problem,) = problems_of(daemon.client.start, spec_for(case, images))

    assert (problem.code, bool(problem.fix)) == (CONFLICTS[pair], True)


def upset(how, run, daemon):
    """Returns the run that goes on, and a step that it has not passed before."""
    run.wait(step=4)
    if how == "killed":
        daemon.jobs("train")[-1].kill()
        return run, first_event(run, "warning").step + 1
    if not how:
        return run, 4
    step = run.pause().step
    if how == "paused":
        assert run.validate(["an owl"]).step == step
        run.resume()
        return run, step + 1
    return daemon.client.start(run.spec_at(step), origin=(run.id, step)), step + 1


def marked(mark, features):
    """Sharded cases take the longest, and are left out of CI."""
    return [
        pytest.param(
            case,
            marks=pytest.mark.full if case["processes"] == "sharded" else mark,
            id=" ".join(filter(None, case.values())),
        )
        for case in cases(features)
    ]


def traces_of(case, run, daemon, processes, exported):
    """Each feature's value, as told from what the run did and left, and not from its spec."""
    status, folder = run.status(), daemon.state / "runs" / run.id
    weights, state = (
        load_file(max(folder.glob(f"checkpoints/*/{name}.safetensors"))) for name in ("weights", "optimizer")
    )
    marks = {
        "dora": "lora_magnitude",
        "lora": "lora_A",
        "controlnet": "controlnet.",
        "full": ".weight",
        "bitfit": ".bias",
    }
    trained = {tensor.dtype for tensor in weights.values()}
    phases = {event.progress.phase for event in events_of(run, "progress")}
    sample = next(iter(Manifest(max(folder.glob("revisions/*.arrow")))))
    return {
        "method": next(name for name, mark in marks.items() if any(mark in key for key in weights)),
        "pure-bf16": trained == {torch.bfloat16},
        "compiled": "compile" in phases,
        "processes": processes > 1,
        "ema": any(key.endswith("/ema") for key in state),
        "drawn": bool(status.last_validation.images) and status.last_validation.step == status.step,
        "scored": run.status().last_scores.HasField("drift"),
        "gated": [gate.passed for gate in status.outcome.gates] == [True],
        "tracked": any(b"train/loss" in path.read_bytes() for path in folder.glob("tensorboard/*")),
        "narrowed": {tensor.dtype for tensor in exported} == {torch.bfloat16} and case["precision"] != "pure-bf16",
        "data": {"s3": "s3", "upload": "uploaded"}.get(sample.target.location.path.partition("://")[0], ""),
        "swapped": status.dataset_revision == 2,
    }


@pytest.mark.parametrize(
    "case",
    [
        *marked(pytest.mark.slow, IN_ONE_PROCESS),
        *marked(pytest.mark.slow, WITH_STATE),
        *marked(pytest.mark.full, FEATURES),
    ],
)
def test_features_together_train_export_and_end_on_the_bits_of_a_calm_twin(
    case, daemon, spec_for, images, other_images, tmp_path
):
    def start(steps):
        run = daemon.client.start(spec_for(case, images, f"steps={steps}"), paused=True)
        if case["swap"]:
            run.swap(spec_for(case, other_images), at_step=2)
        run.resume()
        return run

    run, step = upset(case["upset"], start(10**6), daemon)
    run.wait(step=step)
    steps, processes = run.pause(hold=True).step + 2, len(daemon.jobs("train"))
    run.update({"steps": steps})
    run.resume()

    assert daemon.weights(run) == daemon.weights(start(steps))
    warnings = {event.warning.code for event in events_of(run, "warning")} - {"NO_IMPROVEMENT"}
    assert (warnings, run.status().skipped_steps) == ({"WORKER_DIED"} if case["upset"] == "killed" else set(), 0)
    (denoiser, *_) = sorted(
        (path for path in run.download(tmp_path) if path.suffix == ".safetensors"), key=is_a_copied_part
    )
    exported = [tensor for name, tensor in load_file(denoiser).items() if is_a_weight(name)]
    assert all(tensor.isfinite().all() for tensor in exported)
    traces = traces_of(case, run, daemon, processes, exported)
    asked = {name: name in case.values() for name in traces} | {name: case[name] for name in ("method", "data")}
    asked |= {"processes": bool(case["processes"]), "narrowed": bool(case["export"]) and not asked["pure-bf16"]}
    assert traces == asked | {"drawn": bool(case["images"])}


def is_a_weight(name):
    return not name.startswith("rope.") and not name.endswith(".alpha")


def is_a_copied_part(path):
    return path.parent.name.startswith(("vae", "text_encoder"))


@pytest.mark.slow
def test_each_feature_that_leaves_no_file_changes_the_loss_or_the_memory(daemon, spec_for, images):
    def first_step(**features):
        return daemon.client.start(spec_for(PLAINEST | features, images, "steps=1")).wait()

    plain, recomputed = first_step(), first_step(recomputing="recomputed")
    changes = {"precision": ["bf16", "fp16"], "quantization": ["int8", "nf4"], "objective": ["huber"]}
    others = [first_step(**{name: value}) for name, values in changes.items() for value in values]

    assert len({run.last_step.loss for run in (plain, *others)}) == 6
    assert recomputed.last_step.loss == plain.last_step.loss
    assert recomputed.estimate.activations_bytes < 0.8 * plain.estimate.activations_bytes
