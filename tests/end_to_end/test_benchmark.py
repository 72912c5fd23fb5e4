import importlib
import json
import os
import pkgutil
import re
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import benchmarks
from benchmarks.gpu.__main__ import STAGES
from benchmarks.gpu.runner import Worker, attempt
from benchmarks.speed import cases, ours, peers
from tests.support.data import write_images
from tests.support.full_sizes import FULL_SIZES
from tunerd_proto.v1.run_pb2 import StepReport
from tunerd_trainer.library import check, train

ROOT = Path(__file__).parents[2]


def benchmark(name, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)])
def test_a_benchmark_finds_all_that_it_imports(name):
    assert callable(importlib.import_module(f"benchmarks.{name}").main)


def test_the_bare_loop_trains_the_weights_that_tunerd_does_on_the_same_shapes(tmp_path):
    case = replace(cases.build("tiny", "cpu", tmp_path), steps=2)
    shapes = set()

    def record(module, inputs):
        if type(module).__name__ == "AdaLayerNormContinuous" and module.training:
            shapes.add(inputs[0].shape)

    check(ours.spec_of(case), tmp_path / "run" / "cache")  # So that the plan's passes are not recorded.
    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        exported = load_file(train(ours.spec_of(case), tmp_path / "run") / "pytorch_lora_weights.safetensors")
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
    case = cases.Case(tmp_path, "cpu", 64, 1, None if family == "sdxl" else 16, 1, 0)

    assert all(side(case).seconds > 0 for side in (ours.as_library, peers.bare))


def test_a_steps_time_leaves_out_the_warm_up_and_counts_the_gaps_between_steps():
    ends = [10, 11, 12, 14, 16, 18, 24]
    reports = [StepReport(seconds=1, data_wait_seconds=0.3, memory_peak_bytes=end) for end in ends]
    reports[0].checkpoint_wait_seconds, reports[5].checkpoint_wait_seconds = 9, 0.5

    measured = ours._measured(list(zip(ends, reports, strict=True)), cases.Case(None, "cpu", 32, 2, 6, 4, 0))

    assert measured == cases.Measured(3, 24, pytest.approx(0.1), 0.5)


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
        pytest.param("memory", "flux LoRA, int8", marks=pytest.mark.slow),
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
    printed = benchmark("speed", "--cases=tiny", "--rounds=1", "--set", "seed=1").stdout

    figures = {name: float(value) for name, value in re.findall(r"^  (.+?) +(\d+\.\d+) \(", printed, re.MULTILINE)}
    assert len(figures) == 11, printed
    assert figures["arithmetic / bare loop"] < 1 < figures["start to the first step"]
