import importlib
import itertools
import json
import os
import pkgutil
import re
import signal
import statistics
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import benchmarks
from benchmarks.gpu.__main__ import STAGES
from benchmarks.gpu.runner import Worker, attempt
from benchmarks.speed import cases, comparison, ours, peers
from tests.support.data import write_images
from tests.support.full_sizes import FULL_SIZES
from tunerd_trainer.library import check, train

ROOT = Path(__file__).parents[2]


def benchmark(name, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)])
def test_a_benchmark_finds_all_that_it_imports(name):
    assert callable(importlib.import_module(f"benchmarks.{name}").main)


def test_the_bare_loop_trains_the_weights_that_tunerd_does_on_the_same_shapes(tmp_path):
    case = cases.build("tiny", "cpu", tmp_path)
    shapes = set()

    def record(module, inputs):
        if type(module).__name__ == "AdaLayerNormContinuous" and module.training:
            shapes.add(inputs[0].shape)

    check(ours.spec_of(case, "steps=2"), tmp_path / "run" / "cache")  # So that the plan's passes are not recorded.
    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        exported = load_file(
            train(ours.spec_of(case, "steps=2"), tmp_path / "run") / "pytorch_lora_weights.safetensors"
        )
        our_shapes, pipeline = shapes.copy(), peers._pipeline(case)
        step = peers._step_of(pipeline, case)
        shapes.clear()
        step()

    trained = {name: each for name, each in pipeline.transformer.named_parameters() if each.requires_grad}
    assert sorted(each.shape for each in trained.values()) == sorted(each.shape for each in exported.values())
    assert all(each.any() for name, each in trained.items() if "lora_B" in name)
    assert our_shapes == shapes
    assert shapes


@pytest.mark.full
@pytest.mark.parametrize("family", ["sdxl", "flux"])
def test_both_sides_run_on_the_full_width_models_that_a_gpu_gets(family, tmp_path, monkeypatch):
    depths = {"num_layers": 1, "num_single_layers": 1, "num_hidden_layers": 2, "transformer_layers_per_block": 1}
    shallow = {
        part: {key: depths.get(key, value) for key, value in sizes.items()}
        for part, sizes in FULL_SIZES[family].items()
    }
    monkeypatch.setitem(FULL_SIZES, family, shallow)
    cases.write_full_size(family, tmp_path, "cpu")
    write_images(tmp_path / "images", [(64, 64)])
    case = cases.Case(tmp_path, "cpu", 64, 1, None if family == "sdxl" else 16)

    for kind in (ours.DaemonRun, peers.BareLoop):
        with closing(kind(case)) as side:
            assert side.turn() > 0


def test_the_sides_take_turns_until_their_ratio_is_known_though_the_machine_drifts():
    random, turns = Random(0), itertools.count()

    def side(seconds, noise):
        return SimpleNamespace(turn=lambda: seconds * (1 + next(turns) / 100) * random.lognormvariate(0, noise))

    def ratios(noise):
        sides = {"bare": side(2, noise), "ours": side(1, noise), "slow": side(90, noise)}
        seconds = comparison.take_turns(sides, [("ours", "bare"), ("ours", "slow")], 1000)
        assert len(seconds["slow"]) == 1
        return comparison.ratios(seconds, "ours", "bare")

    quiet, noisy = ratios(0.001), ratios(0.08)

    assert len(quiet) < 20 < len(noisy) < 1000
    assert [statistics.median(each) for each in (quiet, noisy)] == pytest.approx([0.5, 0.5], rel=0.03)


def test_a_case_that_fails_crashes_or_hangs_does_not_stop_the_next(tmp_path):
    log, works = tmp_path / "log", [(int, "x"), (os._exit, 1), (signal.pause,), (dict, {"peak": 1})]

    with closing(Worker(log)) as worker:
        results = [attempt(worker, "case", 3 if work == (signal.pause,) else 60, log, *work) for work in works]
        late = attempt(worker, "case", 0, log, dict)

    assert [each["outcome"] for each in (*results, late)] == ["FAILED"] * 3 + ["ok", "not run"]
    assert [results[2]["cause"], results[3]["figures"]] == ["it took more than 3 s", {"peak": 1}]
    assert "invalid literal" in log.read_text()


@pytest.mark.parametrize(
    ("stage", "only"),
    [
        pytest.param("memory", "flux LoRA, int8-w8a8", marks=pytest.mark.slow),
        *(pytest.param(stage, "", marks=[pytest.mark.full, pytest.mark.timeout(1800)]) for stage in STAGES),
    ],
)
def test_a_stage_of_the_gpu_benchmark_runs_on_the_cpu(stage, only, tmp_path):
    result = benchmark("gpu", stage, "--device=cpu", "--output", tmp_path, "--only", only)

    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads((tmp_path / f"{stage}.json").read_text())
    assert {case["outcome"] for case in report["cases"]} == {"ok"}
    assert report["cases"][-1]["name"] in result.stdout.splitlines()[-1]
    assert "CPU" in report["card"]
    assert f"{stage} on {report['card']}" in result.stdout


@pytest.mark.full
def test_the_speed_benchmark_prints_each_figure():
    printed = benchmark("speed", "--cases=tiny", "--max-rounds=1", "--set", "seed=1").stdout

    figures = {name: float(value) for name, value in re.findall(r"^  (.+?) +(\d+\.\d+) \(", printed, re.MULTILINE)}
    assert len(figures) == 5, printed
    assert 0.3 < figures["tunerd / bare"] < 5 < figures["start to the first step"]
