import json
import re
import signal
import statistics
import subprocess

import pytest
from markdown_it import MarkdownIt

from tests.support.daemon import TUNERD, cli, events_of
from tests.support.pages import HOSTILE, Page
from tests.support.problems import problem_of
from tunerd import FailedError, GateError, RefusedError
from tunerd_proto.v1.run_pb2 import RUN_STATE_CANCELLED, RUN_STATE_FAILED

LEARNS = ("validation.split=2", "steps=30", "optimizer.learning_rate=1e-2")
# It learns until step 10, where a rate that is far too high ruins it.
RUINED = (*LEARNS, "steps=200", "validation.every=5", "checkpoint={every: 5, keep: 1}", "early_stopping.patience=3")


def losses_of(run):
    return {event.validation.step: event.validation.loss for event in events_of(run, "validation")}


def ruined(daemon, spec):
    run = daemon.client.start(spec, paused=True)
    run.update({"optimizer.learning_rate": 3}, at_step=10).wait(applied=False)
    run.resume()
    return run


def test_a_gate_passes_or_fails_by_the_measured_loss_and_a_miss_is_not_published(daemon, s3, make_spec):
    (plain := daemon.client.start(make_spec(*LEARNS))).wait()
    base, last = losses_of(plain).values()
    gain, bucket = 1 - last / base, s3.bucket()

    def gated(name, slack):
        gates = f"gates={{max_validation_loss: {last + slack}, min_improvement: {gain - slack}}}"
        return daemon.client.start(make_spec(*LEARNS, gates, "validation.every=0", f"export=s3://{bucket}/{name}"))

    passed, missed = gated("passed", 1e-3), gated("missed", -1e-3)

    assert [(gate.value, gate.passed) for gate in passed.wait().outcome.gates] == [(last, True), (gain, True)]
    with pytest.raises(GateError) as raised:
        missed.wait()
    assert [problem.field for problem in raised.value.problems] == [
        "gates.max_validation_loss",
        "gates.min_improvement",
    ]
    assert (missed.status().state, daemon.cli("wait", missed.id).returncode) == (RUN_STATE_FAILED, 3)
    assert list(s3.objects(bucket, "")) == ["passed/README.md", "passed/pytorch_lora_weights.safetensors"]
    fork = daemon.client.start(make_spec(*LEARNS, "steps=31", "gates.min_improvement=0"), origin=(plain.id, 30))
    assert fork.wait().outcome.base_loss == base


def test_early_stopping_ends_at_the_same_step_after_kills_and_its_result_is_the_best_checkpoint(
    daemon, make_spec, tmp_path
):
    calm = ruined(daemon, make_spec(*RUINED))
    finished, losses = calm.wait(), losses_of(calm)
    killed = ruined(daemon, make_spec(*RUINED))
    for step in (10, 15):  # In a validation, or just after.
        killed.wait(step=step)
        for job in daemon.jobs("train"):
            job.kill()

    best = min(losses, key=losses.get)
    assert (finished.step, finished.outcome.step, finished.outcome.loss) == (best + 15, best, losses[best])
    assert (killed.wait().step, killed.wait().outcome) == (finished.step, finished.outcome)
    result, at_best = calm.download(tmp_path / "result"), killed.download(tmp_path / "best", step=best)
    assert result[0].read_bytes() == at_best[0].read_bytes()


@pytest.mark.parametrize(
    "overrides",
    [
        ["gates.max_validation_loss=1"],
        ["early_stopping.min_improvement=0.1", "validation.every=0"],
        ["gates.min_improvement=5", "validation.split=1"],
    ],
)
def test_a_gate_that_cannot_be_evaluated_is_refused_and_its_fix_passes(overrides, daemon, make_spec):
    with pytest.raises(RefusedError) as raised:
        daemon.client.check(make_spec(*overrides))

    assert daemon.client.check(
        make_spec(*overrides, *(fix for each in raised.value.problems for fix in each.overrides))
    )


@pytest.mark.slow
def test_train_exits_with_3_and_leaves_a_report_but_no_weights(spec_file, tmp_path):
    settings = ("--set=validation.split=2", "--set=gates.min_improvement=0.9")
    # In a container these are set for the shared daemon, and must not lock out the private one's own client.
    env = {"TUNERD_TOKEN_FILE": "absent", "TUNERD_ALLOW_PATH": "/absent", "TUNERD_CA_FILE": "absent"}

    result = cli("train", spec_file, "--output=out", "--report=out", *settings, cwd=tmp_path, env=env)

    assert (result.returncode, "The gate requires 90.00%" in result.stderr) == (3, True)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [".tunerd", "report.html", "summary.md"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_cancelled_job_takes_its_run_with_it(number, daemon, spec_file):
    command = [
        *TUNERD,
        "start",
        spec_file,
        "--server",
        daemon.address,
        "--set=steps=100000",
        "--wait",
        "--cancel-on-exit",
    ]

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as job:
        run = daemon.client.run(job.stdout.readline().strip())
        job.send_signal(number)

    assert (job.returncode, run.status().state) == (130, RUN_STATE_CANCELLED)


@pytest.mark.full
def test_a_job_that_is_killed_outright_takes_its_run_with_it(daemon, spec_file):
    command = [*TUNERD, "start", spec_file, "--server", daemon.address, "--set=steps=1e6", "--wait", "--cancel-on-exit"]

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as job:
        run = daemon.client.run(job.stdout.readline().strip())
        job.kill()

    with pytest.raises(FailedError, match="was cancelled"):
        run.wait(timeout=120)


def test_a_report_draws_the_run_and_keeps_its_text_as_text(daemon, make_spec, other_images, tmp_path):
    prompt = HOSTILE
    run = daemon.client.start(
        make_spec("steps=8", "validation={prompts: a fox, every: 4, split: 2, inference_steps: 2}"), paused=True
    )
    run.swap([{"path": other_images}], at_step=2)
    run.update({"validation.prompts": ["a fox", prompt]}, at_step=6)
    run.resume()
    run.wait()

    saved = json.loads(daemon.cli("report", run.id, "--output", tmp_path, "--json").stdout)["artifacts"]

    assert [each["name"] for each in saved] == [str(tmp_path / name) for name in ("report.html", "summary.md")]
    page = Page((tmp_path / "report.html").read_text())
    assert [image["alt"] for image in page.all("img")] == ["a fox"] * 3 + [prompt]
    assert all(
        value.startswith("data:") for _, each in page.tags for name, value in each.items() if name in ("src", "href")
    )
    assert not page.all("script")
    points = [tuple(map(float, point.split(","))) for point in page.all("polyline")[0]["points"].split()]
    losses = [event.step_done.loss for event in events_of(run, "step_done")]
    assert sorted(range(8), key=lambda index: -points[index][1]) == sorted(range(8), key=losses.__getitem__)
    marks = [float(re.match(r"M([\d.]+)", each["d"])[1]) for each in page.all("path") if each["class"] == "mark"]
    assert marks[:2] == [points[1][0], points[5][0]]
    assert all(word in page.text for word in ("base model", str(other_images), "torch 2.", "learning_rate: 0.001"))
    summary = Page(MarkdownIt().enable("table").render((tmp_path / "summary.md").read_text()))
    assert prompt in summary.text
    assert not {"a", "img", "script", "strong"} & {tag for tag, _ in summary.tags}


def test_a_run_from_a_checkpoint_that_only_gets_worse_has_that_checkpoint_as_its_result(daemon, make_spec):
    (parent := daemon.client.start(make_spec(*LEARNS))).wait()

    fork = daemon.client.start(make_spec(*RUINED, "optimizer.learning_rate=3"), origin=(parent.id, 30))

    assert (fork.wait().outcome.step, fork.wait().outcome.loss) == (30, losses_of(parent)[30])


def test_the_list_ranks_by_the_held_out_loss_and_only_what_beats_the_base_is_the_best(daemon, make_spec, tmp_path):
    (good := daemon.client.start(make_spec(*LEARNS))).wait()
    bad = daemon.client.start(
        make_spec(*LEARNS, f"lora.init={good.download(tmp_path)[0]}", "optimizer.learning_rate=3")
    )
    results = [run.wait() for run in (good, bad)]

    rows = {line.split()[0]: line.split() for line in daemon.cli("list").stdout.splitlines()}

    for run, result in zip((good, bad), results, strict=True):
        mean = statistics.fmean(event.step_done.loss for event in events_of(run, "step_done"))
        assert rows[run.id][3:5] == [f"{result.outcome.loss:.4f}", f"{mean:.4f}"]
    assert ["best so far" in events_of(run, "checkpoint")[-1].message for run in (good, bad)] == [True, False]


def test_a_pause_at_the_step_where_the_cadence_changes_does_not_move_the_end(daemon, make_spec):
    rule = "early_stopping={patience: 3, min_improvement: 0.5}"
    run = daemon.client.start(make_spec("validation.split=2", "steps=100000", "validation.every=50000", rule))
    run.wait(step=1)
    step = run.pause().step

    run.update({"validation.every": 1}, at_step=step).wait(applied=False)
    run.resume()

    assert (run.wait().step, list(losses_of(run))) == (step + 3, [0, step + 1, step + 2, step + 3])


@pytest.mark.slow
def test_train_does_not_blame_the_spec_for_an_outage(spec_file, tmp_path):
    result = cli("train", spec_file, "--output", tmp_path, "--set=model.path=some/model")

    assert (result.returncode, "the Hub cannot be reached" in result.stderr) == (1, True)


def test_a_gate_requires_doing_no_worse_than_another_run_on_the_same_images(daemon, make_spec):
    main = daemon.client.start(make_spec(*LEARNS, "steps=10"), id="main-run", paused=True)
    gate = "gates.no_worse_than=main-run"
    assert problem_of(daemon.client.check, make_spec(*LEARNS, gate)).code == "WRONG_STATE"
    main.resume()
    loss = main.wait().outcome.loss

    same, worse, other_images = (
        daemon.client.start(make_spec(*LEARNS, gate, *more))
        for more in (["steps=10"], ["steps=2"], ["steps=2", "validation.split=3", "gates.tolerance=1"])
    )
    main.delete()

    assert [(each.limit, each.value, each.passed) for each in same.wait().outcome.gates] == [(loss, loss, True)]
    assert "from run main-run" in problem_of(worse.wait).reason
    assert "other held-out images" in problem_of(other_images.wait).reason
    assert [(each.step, each.warning.code) for each in events_of(other_images, "warning")] == [(0, "NOT_COMPARABLE")]
    worse.update({"gates.tolerance": worse.status().outcome.loss / loss - 1 + 1e-6}).wait(applied=False)
    worse.resume()
    assert worse.wait().outcome.gates[0].passed
    assert problem_of(daemon.client.start, make_spec(*LEARNS, gate)).code == "RUN_NOT_FOUND"


def test_a_gate_on_a_run_that_the_database_has_lost_is_missed(own_daemon, make_spec):
    own_daemon.client.start(make_spec("validation.split=2"), id="main").wait()
    run = own_daemon.client.start(
        make_spec("validation.split=2", "gates.no_worse_than=main"), paused=True, labels={"a": "b"}
    )
    pausing = run.pause_at(2)
    run.resume()
    pausing.wait()
    own_daemon.stop()
    (own_daemon.state / "tunerd.db").unlink()
    own_daemon.start()

    assert run.resume().labels == {"a": "b"}

    assert "no longer has the result of run main" in problem_of(run.wait).reason
