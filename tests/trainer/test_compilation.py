import shutil
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file
from torch._dynamo.utils import counters

from tests.support.daemon import Daemon
from tests.support.data import write_images
from tunerd_trainer.data.batches import BatchLoader
from tunerd_trainer.families.catalog import FAMILIES
from tunerd_trainer.library import prepare, train
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.training import loop
from tunerd_trainer.training.steering import Steering
from tunerd_trainer.training.step import Learner
from tunerd_trainer.training.stepper import Stepper

SHAPES = [(64, 64), (32, 128), (128, 32), (48, 84), (84, 48), (56, 72), (72, 56), (40, 104), (104, 40)]


@pytest.fixture(autouse=True)
def no_graphs():
    torch.compiler.reset()
    counters.clear()


@pytest.fixture
def fresh_daemon(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)  # torch sets it in this process.
    with closing(Daemon(tmp_path)) as daemon:
        yield daemon


def graphs():
    return counters["stats"]["unique_graphs"]


def gradient(learner, batch):
    learner.gradient(batch)
    return torch.cat([weight.grad.flatten() for weight in learner.parameters.values()])


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "flux" else pytest.mark.full)
        for name, facts in FAMILIES.items()
        if facts.compiles
    ],
)
def test_compiled_blocks_give_the_same_gradient_and_no_bucket_needs_a_new_graph(family, make_spec, tmp_path):
    data = write_images(tmp_path / "data", SHAPES * 3)
    settings = (f"datasets=[{{path: {data}, resolution: 64}}]", "steps=14", "tf32=false", "gradient_checkpointing=1")
    context = prepare(make_spec(*settings, family=family), tmp_path)
    plain, compiled, shapes = Learner.load(context), Learner.load(context), set()
    context.spec.compile = "always"
    with closing(Stepper(context, compiled)) as stepper:
        stepper.warm_up()
    warm = graphs()

    with closing(BatchLoader(context)) as batches:
        for step in range(14):
            batch = batches.get(step, context.recipe.journal.changes[0])
            shapes |= {each.targets.shape for each in batch}
            ours, theirs = gradient(compiled, batch), gradient(plain, batch)
            assert (ours - theirs).norm() < 1e-4 * theirs.norm()

    print(f"{family}: {warm} graphs for {len(shapes)} shapes")
    assert len(shapes) >= 12
    assert 0 < graphs() == warm <= 6


def broken(*arguments, **named):
    raise RuntimeError("not aligned")


@pytest.mark.parametrize(
    ("mode", "compiler"),
    [("auto", broken), ("always", broken), ("auto", lambda *arguments, **named: broken)],
    ids=["auto", "always", "its code fails"],
)
def test_when_compiling_fails_auto_goes_on_aloud_and_always_stops(mode, compiler, make_spec, tmp_path, monkeypatch):
    spec, events = make_spec("gradient_checkpointing=always"), []
    expected = load_file(train(spec, tmp_path / "plain") / "pytorch_lora_weights.safetensors")
    context = prepare(spec, tmp_path / "run", on_event=events.append)
    context.spec.compile = mode
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compiler)

    if mode == "always":
        with pytest.raises(ProblemError, match=r"cannot be compiled: .*not aligned.*compile=never"):
            loop.train(context, Steering(context.recipe.journal))
        return
    loop.train(context, Steering(context.recipe.journal))

    assert [event.warning.code for event in events if event.HasField("warning")] == ["COMPILE_FAILED"]
    weights = load_file(context.folder.checkpoint(4) / "weights.safetensors")
    assert all(map(torch.equal, weights.values(), expected.values()))


@pytest.mark.full
def test_a_full_pure_bf16_sdxl_run_trains_compiled_over_buckets_and_resumes_exactly(fresh_daemon, make_spec, tmp_path):
    daemon = fresh_daemon
    settings = (
        "objective={prediction: v, zero_terminal_snr: true}",
        f"datasets=[{{path: {write_images(tmp_path / 'data', SHAPES)}, resolution: 64}}]",
        *("method=full", "precision=pure-bf16", "optimizer.name=adamw-bf16", "gradient_checkpointing=always"),
        *("steps=40", "batch_size=1", "validation={prompts: [a fox], every: 10, inference_steps: 2}"),
    )
    eager, whole = (
        daemon.client.start(make_spec(*settings, f"compile={mode}", family="sdxl")) for mode in ("never", "always")
    )
    compiled = daemon.weights(whole)
    eager.wait()
    shutil.rmtree(daemon.state / "cache" / "compiled")  # So that the next run compiles afresh.

    run = daemon.client.start(make_spec(*settings, "compile=always", family="sdxl"))
    run.wait(step=3)
    run.pause()
    run.resume()

    assert daemon.weights(run) == compiled != daemon.weights(eager)
    ours, theirs = (
        [event.step_done.loss for event in each.watch() if event.HasField("step_done")] for each in (run, eager)
    )
    assert ours == pytest.approx(theirs, rel=0.05)
    assert not [event for event in run.watch() if event.HasField("warning")]
    assert run.status().revisions[0].buckets >= 7
