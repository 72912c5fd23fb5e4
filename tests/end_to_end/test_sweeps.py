"""Labels, sweeps and comparisons."""

import json
import os
import shutil
import subprocess
from statistics import fmean

import pytest
from markdown_it import MarkdownIt

from tests.support.daemon import TUNERD, events_of, eventually
from tests.support.data import picture
from tests.support.pages import HOSTILE, Page
from tests.support.problems import problem_of
from tunerd import load_spec
from tunerd.client.sweeps import plan_trials
from tunerd_proto.v1 import RUN_STATE_CANCELLED, RUN_STATE_PAUSED, RUN_STATE_SUCCEEDED, ListRunsRequest, RunSpec

JUDGED = ("steps=8", "validation.split=2", "validation.every=2", "validation.prompts=a red fox")
SETTINGS = [f"--set={each}" for each in JUDGED]


@pytest.fixture
def name():
    return f"s{os.urandom(3).hex()}"


def states(daemon, name):
    return {run.id: run.state for run in daemon.client.list(labels={"sweep": name})}


def test_runs_are_listed_awaited_cancelled_and_deleted_by_label(daemon, spec_file, name):
    team, note = f"--label=team={name}", f"--label=note={HOSTILE}\x1b[2J"
    done = daemon.cli("start", spec_file, team, note, "--wait").stdout.strip()
    endless = [daemon.cli("start", spec_file, team, "--set=steps=100000").stdout.strip() for _ in range(2)]
    other = daemon.client.start(spec_file, paused=True, labels={"team": f"{name}x"})

    assert daemon.cli("list", "-q", team).stdout.split() == [*endless[::-1], done]
    assert daemon.cli("list", "-q", team, "--state=succeeded", "--state=PAUSED").stdout.split() == [done]
    assert f"note={HOSTILE}\\x1b[2J" in daemon.cli("list", team, note).stdout
    assert daemon.cli("wait", team, "--timeout=1").returncode == 5
    assert (daemon.cli("delete", team).returncode, len(daemon.cli("list", "-q", team).stdout.split())) == (2, 3)
    cancelled = json.loads(daemon.cli("cancel", team, "--json").stdout)["runs"]
    assert [run["state"] for run in cancelled] == ["RUN_STATE_SUCCEEDED", *["RUN_STATE_CANCELLED"] * 2]
    assert cancelled[2]["attempt"] == 0  # It never got the device that the first one freed.
    assert [daemon.cli("wait", *ids).returncode for ids in ([done, done], [done, endless[0]])] == [0, 1]
    assert daemon.cli("delete", done, "no-such-run").returncode == 2
    assert daemon.cli("delete", team).returncode == 0
    assert (daemon.cli("wait", team).returncode, other.status().state) == (2, RUN_STATE_PAUSED)
    assert problem_of(lambda: daemon.client.start(spec_file, labels={"a b": "c"})).code == "BAD_LABEL"


def test_a_filter_finds_runs_beyond_the_first_page(daemon, spec_file, name):
    ids = [daemon.client.start(spec_file, paused=True, labels={name: str(index % 2)}).id for index in range(5)]
    connection, request = daemon.client._connection, ListRunsRequest(page_size=2, labels={name: "0"})

    pages = [[run.id for run in page.runs] for page in connection.pages(connection.stub.ListRuns, request)]

    assert pages == [[ids[4], ids[2]], [ids[0]]]


def test_values_may_have_commas_and_each_combination_is_a_trial():
    variations = ["optimizer.betas=[0.9,0.99],null", 'datasets[0].caption="a fox, red",sks']

    trials = plan_trials("x", RunSpec(datasets=[{"path": "/a"}]), variations)

    assert [(list(each.spec.optimizer.betas), each.spec.datasets[0].caption) for each in trials] == [
        (betas, caption) for betas in ([0.9, 0.99], []) for caption in ("a fox, red", "sks")
    ]


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--vary=lora.rank=2,0"], "-2, with lora.rank=0"),
        (["--vary=lora.rnak=2,4"], "no such key"),
        (["--vary=lora.rank=2,2.0"], "Two trials are the same"),
        (["--vary=lora.rank=2,"], "empty value"),
        (["--vary=lora.rank=2,4", "--halve-at=3"], "validation.every=3"),
        (["--vary=lora.rank=2,4", "--vary=export.path=s3://bucket/a,s3://bucket/b"], "same export.path"),
        (["--vary=lora.rank=2,4", "--label=a b=c"], "cannot be a label's key"),
        ([f"--vary={key}=1,2,3,4,5,6,7" for key in ("seed", "steps", "batch_size")], "limit is 256"),
    ],
)
def test_a_sweep_with_one_bad_trial_starts_none(flags, says, daemon, spec_file, name):
    result = daemon.cli("sweep", spec_file, *SETTINGS, f"--id={name}", *flags)

    assert (result.returncode, says in result.stderr, states(daemon, name)) == (2, True, {})


def test_a_sweep_stops_its_weakest_trials_goes_on_after_a_kill_and_has_the_bits_of_lone_runs(daemon, spec_file, name):
    rates = ["1e-2", "1e-5", "3e-2", "1e-3"]
    command = ["sweep", spec_file, *SETTINGS, f"--id={name}", f"--vary=optimizer.learning_rate={','.join(rates)}"]
    command += ["--halve-at=2", "--halve-at=4"]
    with subprocess.Popen([*TUNERD, *command, f"--server={daemon.address}"], stderr=subprocess.DEVNULL) as first:
        eventually(lambda: any(run.step for run in daemon.client.list(labels={"sweep": name})))
        first.kill()

    result, again = (daemon.cli(*command, "--json") for _ in range(2))

    trials = [daemon.client.run(f"{name}-{number}") for number in (1, 2, 3, 4)]
    losses = {run: {each.step: each.loss for each in run.validations()} for run in trials}
    weakest = sorted(trials, key=lambda run: losses[run][2])[2:]
    winner, second = sorted(set(trials) - set(weakest), key=lambda run: losses[run][4])
    ends = [(run.status().state, run.status().step) for run in (winner, second, *weakest)]
    assert ends == [(RUN_STATE_SUCCEEDED, 8), (RUN_STATE_CANCELLED, 4), *[(RUN_STATE_CANCELLED, 2)] * 2]
    assert (result.returncode, json.loads(result.stdout)["best"], again.stdout) == (0, winner.id, result.stdout)
    rate = winner.status().labels["optimizer.learning_rate"]
    alone = daemon.client.start(load_spec(spec_file, [*JUDGED, f"optimizer.learning_rate={rate}"]))
    assert daemon.weights(winner) == daemon.weights(alone)
    assert not [each for each in events_of(trials[3], "progress") if each.progress.phase == "encode images"]
    changed = daemon.cli(*command, "--set=batch_size=1")
    assert (changed.returncode, "it is not this trial" in changed.stderr) == (2, True)


def test_a_comparison_ranks_draws_and_keeps_its_text_as_text(daemon, make_spec, scorer, tmp_path):
    def start(rate, caption):
        spec = make_spec(*JUDGED, f"validation.scorer={scorer}", f"optimizer.learning_rate={rate}")
        spec.validation.prompts[:], spec.validation.drift_prompts[:], spec.tracking.name = [HOSTILE], ["a fox"], caption
        return daemon.client.start(spec)

    runs = slow, fast = start(1e-4, "plain"), start(1e-2, HOSTILE[:48])
    losses = [[each.loss for each in run.validations()] for run in runs if run.wait()]

    result = daemon.cli("compare", slow.id, fast.id, "--output", tmp_path, "--json")

    first, second = json.loads(result.stdout)["runs"]
    assert [(each["name"], each["rank"]) for each in (first, second)] == [(fast.id, "1"), (slow.id, "2")]
    assert first["scores"]["loss"] == min(losses[1][1:]) < second["scores"]["loss"] == min(losses[0][1:])
    assert first["settings"] == {"optimizer.learning_rate": "0.01", "tracking.name": HOSTILE[:48]}
    page = Page((tmp_path / "comparison.html").read_text())
    assert len(page.all("polyline")) == 2 * 7
    alts = [image["alt"] for image in page.all("img")]
    assert (alts.count(HOSTILE), alts.count("a fox"), len(alts)) == (2 * 6, 2 * 6, 2 * 13)  # With the nearest ones.
    assert all(image["src"].startswith("data:") for image in page.all("img"))
    assert not page.all("script")
    summary = Page(MarkdownIt().enable("table").render((tmp_path / "comparison.md").read_text()))
    assert HOSTILE[:48] in summary.text
    assert not {"a", "img", "script", "strong"} & {tag for tag, _ in summary.tags}
    at_step = json.loads(daemon.cli("compare", slow.id, fast.id, "--by=drift", "--step=4", "--json").stdout)
    assert (at_step["best"], [each["scores"]["step"] for each in at_step["runs"]]) == (slow.id, [4, 4])


def test_new_photos_that_change_the_held_out_set_are_noticed(daemon, make_spec, images, tmp_path):
    photos, moved = shutil.copytree(images, tmp_path / "photos"), shutil.copytree(images, tmp_path / "moved")
    spec = make_spec("validation.split=2", f"datasets[0].path={photos}")
    before, elsewhere = daemon.client.start(spec), daemon.client.start(load_spec(spec, [f"datasets[0].path={moved}"]))
    named_before = daemon.client.inspect(spec).held_out_files
    before.wait()
    for index in range(4):
        picture((32, 32), index).save(photos / f"new-{index}.png")
        (photos / f"new-{index}.txt").write_text("a red fox")
    (after := daemon.client.start(spec)).wait()

    compared = json.loads(daemon.cli("compare", before.id, elsewhere.id, after.id, "--json").stdout)

    assert before.history().held_out_files == named_before != after.history().held_out_files
    assert ([each["rank"] for each in compared["runs"]], compared["best"]) == (["A1", "A1", "B1"], None)
    for path in set(named_before) ^ set(after.history().held_out_files):
        assert path.rpartition("/")[2] in " ".join(compared["notes"])
    daemon.cli("report", before.id, "--output", tmp_path)
    assert all(path in (tmp_path / "summary.md").read_text() for path in named_before)


def test_curves_are_the_means_of_the_steps_and_count_a_redone_step_once(daemon, make_spec):
    run = daemon.client.start(make_spec("steps=100", "checkpoint.every=0"))
    run.wait(step=5)
    run.history()  # The daemon now remembers steps that are about to be lost.
    for job in daemon.jobs("train"):
        job.kill()
    run.wait()

    history, steps = run.history(max_points=7), events_of(run, "step_done")

    losses = list({event.step: event.step_done.loss for event in steps}.values())
    assert (history.steps, len(steps) > 100) == (100, True)
    assert history.series[0].values == pytest.approx([fmean(losses[start : start + 15]) for start in range(0, 100, 15)])
    assert history.series[0].steps == [8, 23, 38, 53, 68, 83, 95.5]


def test_halving_drops_the_trials_that_diverged(daemon, spec_file, name):
    rates = "--vary=optimizer.learning_rate=1e20,1e-3,1e30,1e-2"

    result = daemon.cli("sweep", spec_file, *SETTINGS, f"--id={name}", rates, "--halve-at=2")

    assert [run_id for run_id, state in states(daemon, name).items() if state == RUN_STATE_SUCCEEDED] == [
        f"{name}-4",
        f"{name}-2",
    ]
    assert f"Not ranked: {name}-1, {name}-3. No trained step has" in result.stdout


def test_a_run_that_missed_a_gate_is_not_recommended_whatever_the_order_of_the_ids(daemon, make_spec, scorer):
    scored = (f"validation.scorer={scorer}", "validation.drift_prompts=a fox", "validation.best_by=likeness")
    gated = daemon.client.start(make_spec(*JUDGED, "optimizer.learning_rate=1e-2", "gates.max_validation_loss=0"))
    (plain := daemon.client.start(make_spec(*JUDGED, *scored))).wait()
    assert problem_of(gated.wait).code == "GATE_MISSED"

    forward, backward = (daemon.cli("compare", *ids).stdout for ids in ([gated.id, plain.id], [plain.id, gated.id]))

    assert "missed max_validation_loss" in next(line for line in forward.splitlines() if line.startswith("1 "))
    assert f"tunerd download {plain.id} " in forward.splitlines()[-1] == backward.splitlines()[-1]
    assert "held-out loss are 2, 4, 6, 8." in daemon.cli("compare", gated.id, "--step=3").stdout
