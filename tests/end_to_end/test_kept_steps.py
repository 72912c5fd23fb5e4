"""Any pictured step can be had: from a daemon, and from the output folder of `train`."""

import json
import signal
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from tests.support.daemon import TUNERD, cli, events_of, eventually
from tests.support.problems import problem_of
from tests.support.scorers import DEFAULT_SCORER

PICTURED = ("steps=8", "validation.prompts=a red fox", "validation.every=2", "checkpoint={every: 0, keep: 1}")
NO_DAEMON = {"TUNERD_SERVER": "unix:/nonexistent/socket"}


def tensors_of(path):
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(path).items())])


@pytest.mark.parametrize("more", [[], ["ema.decay=0.5"]])
def test_a_pictured_step_is_exported_generated_from_and_trained_on(more, daemon, make_spec, tmp_path):
    run, short = (daemon.client.start(make_spec(*PICTURED, *more, f"steps={steps}")) for steps in (8, 4))
    finished, pictured = run.wait(), {each.step: each.images[0].artifact.sha256 for each in run.validations()}
    short.wait()

    again = run.validate(step=4)
    fork = daemon.client.start(run.written_spec(), origin=(run.id, 4))

    assert ([each.step for each in finished.checkpoints], finished.kept_steps) == ([8], [2, 4, 6, 8])
    assert tensors_of(run.download(tmp_path / "a", step=4)[0]).equal(tensors_of(short.download(tmp_path / "b")[0]))
    assert (again.images[0].artifact.sha256, run.status().last_validation.step) == (pictured[4], 8)
    assert fork.wait().step == 8
    assert next(fork.validations()).images[0].artifact.sha256 == pictured[4] != pictured[8]
    assert any("only the weights of step 4" in event.notice for event in fork.watch())
    assert "Use one of: 2, 4, 6, 8" in problem_of(lambda: run.validate(step=3)).fix


def test_a_requested_picture_of_a_paused_run_outlives_its_checkpoint(daemon, make_spec, tmp_path):
    run = daemon.client.start(make_spec(*PICTURED, "validation.every=0", "ema.decay=0.5"), paused=True)
    pausing = run.pause_at(3)
    run.resume()
    pausing.wait()
    before = run.download(tmp_path / "before", dtype="fp16")[0]

    run.validate()
    run.resume()

    assert run.wait().kept_steps == [3, 8]
    assert tensors_of(run.download(tmp_path / "after", step=3)[0]).half().equal(tensors_of(before))


def test_a_full_fine_tune_keeps_within_its_budget_and_its_report_says_which_steps_remain(daemon, make_spec, tmp_path):
    size = daemon.client.check(make_spec("method=full")).estimate.step_weights_bytes
    run = daemon.client.start(make_spec(*PICTURED, "method=full", f"checkpoint.weights_budget={int(2.5 * size)}"))

    assert run.wait().kept_steps == [4, 8]
    files = (daemon.state / "runs" / run.id).glob("weights/*/*")
    assert 2 * size <= sum(file.stat().st_size for file in files) <= 2.5 * size
    daemon.cli("report", run.id, "--output", tmp_path)
    assert (
        "| weights kept of steps | 4, 8 |\n| validated, but not kept | 2, 6 |" in (tmp_path / "summary.md").read_text()
    )


def test_a_gate_fetches_the_default_scorer_and_best_means_its_score(daemon, hub, scorer, make_spec, tmp_path):
    hub.repos[DEFAULT_SCORER] = scorer
    hub.fetched.clear()
    daemon.client.start(make_spec(*PICTURED)).wait()
    assert not hub.fetched

    run = daemon.client.start(make_spec(*PICTURED, "gates.min_likeness=-1", "optimizer.learning_rate=0.1"))
    finished, (_, *validations) = run.wait(), run.validations()
    best = max(validations, key=lambda each: each.likeness)
    own_prompt = run.validate(["a blue owl"], step="best")

    assert (finished.best.step, finished.best.likeness, len(best.drift_images)) == (best.step, best.likeness, 4)
    assert {each.step for each in finished.checkpoints} == {best.step, 8}
    assert f"{best.step} (best)" in daemon.cli("status", run.id).stdout
    assert f"step is {best.step}." in daemon.cli("download", run.id, tmp_path, "--step=best").stderr
    assert (own_prompt.step, own_prompt.HasField("likeness"), own_prompt.HasField("drift")) == (best.step, True, False)
    assert run.status().best == finished.best
    for name in ("likeness", "drift", "copying"):
        assert daemon.metrics()[f"tunerd_{name}", run.id] == getattr(validations[-1], name)
    fork = daemon.client.start(make_spec(*PICTURED, "steps=9", "validation.scores=true"), origin=(run.id, 4))
    fork.wait()
    assert next(fork.validations()).drift == validations[1].drift > 0  # From the base model, not from step 4.


def test_a_run_stops_early_by_likeness_and_ends_alike_after_a_kill(daemon, scorer, make_spec):
    rule = ("steps=200", "early_stopping.patience=2", "optimizer.learning_rate=0.1", "checkpoint.every=2")
    spec = make_spec(*PICTURED, *rule, f"validation.scorer={scorer}", "validation.drift_prompts=a picture")
    calm, killed = daemon.client.start(spec), daemon.client.start(spec)
    killed.wait(step=3)
    for job in daemon.jobs("train"):
        job.kill()

    outcome, likeness = calm.wait().outcome, {each.step: each.likeness for each in calm.validations() if each.step}

    assert (outcome.stopped_early, outcome.step) == (True, max(likeness, key=likeness.get))
    assert killed.wait().outcome == outcome
    assert [each.step for each in killed.validations()] == [0, *likeness]


def test_scores_cannot_be_turned_on_in_a_run(daemon, make_spec):
    run = daemon.client.start(make_spec(*PICTURED), paused=True)

    for change in ({"gates.max_drift": 0.2}, {"validation.scores": True}):
        assert problem_of(run.update, change).code == "CANNOT_CHANGE"


def test_a_pause_at_a_step_survives_a_killed_daemon(own_daemon, make_spec):
    run = own_daemon.client.start(make_spec(*PICTURED, "steps=400", "validation.every=100"))
    pausing = run.pause_at(200)
    run.wait(step=1)
    own_daemon.process.kill()
    own_daemon.process.wait()
    own_daemon.start()

    pausing.wait()

    assert (run.status().step, run.status().last_validation.step) == (200, 200)
    assert [problem_of(run.pause_at, step).code for step in (199, 400)] == ["STEP_PASSED"] * 2
    run.update({"steps": 202}).wait(applied=False)
    run.resume()
    assert run.wait().step == max(event.step for event in events_of(run, "step_done")) == 202


@pytest.mark.slow
def test_the_reading_commands_take_the_output_of_train_while_it_runs_and_after(spec_file, tmp_path):
    settings = [f"--set={each}" for each in (*PICTURED, "validation.split=2")]

    def tunerd(*arguments):
        result = cli(*arguments, cwd=tmp_path, env=NO_DAEMON)
        assert result.returncode == 0, result.stderr
        return result.stdout

    long = [*TUNERD, "train", spec_file, "--output=long", "--state-dir=state", *settings, "--set=steps=100000"]
    with subprocess.Popen(long, cwd=tmp_path, stderr=subprocess.DEVNULL) as training:
        try:
            eventually(lambda: any(tmp_path.glob("state/runs/*/weights/step-000004")))
            assert json.loads(tunerd("status", "long", "--json"))["state"] == "RUN_STATE_RUNNING"
            subprocess.run(["cp", "-r", "state", "copied-state"], cwd=tmp_path, capture_output=True)
            (copy := tmp_path / "copy").mkdir()
            pointer = (tmp_path / "long" / ".tunerd-run").read_text()
            (copy / ".tunerd-run").write_text(pointer.replace('/state"', '/copied-state"'))
            assert json.loads(tunerd("status", "copy", "--json"))["state"] == "RUN_STATE_PAUSED"
        finally:
            training.send_signal(signal.SIGTERM)
    tunerd("train", spec_file, "--output=out", *settings)

    stopped = json.loads(tunerd("status", "long", "--json"))
    assert stopped["state"] == "RUN_STATE_PAUSED"
    assert "Validated step 4" in tunerd("logs", "./long", "--follow")
    tunerd("download", "out", "picked", "--step=4")
    tunerd("report", "out/")
    compared = json.loads(tunerd("compare", "out", "long", "--step=4", "--json"))["runs"]
    assert [each["name"] for each in compared] == ["out", "long"]
    assert compared[0]["scores"] == compared[1]["scores"]
    assert b'"ss_steps":"4"' in (tmp_path / "picked" / "pytorch_lora_weights.safetensors").read_bytes()
    assert (tmp_path / "out-report" / "report.html").exists()
    assert json.loads(tunerd("status", "long", "--json"))["step"] == stopped["step"]
    refused = cli("status", "./picked", cwd=tmp_path, env=NO_DAEMON)
    assert (refused.returncode, "is not the output of `tunerd train`" in refused.stderr) == (2, True)
