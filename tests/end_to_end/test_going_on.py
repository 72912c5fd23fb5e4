"""Going on from a run: by a fork, by `train` again, by a resume, or out of a failure."""

import shutil
from pathlib import Path

import pytest

from tests.support.daemon import cli, events_of, first_event
from tests.support.data import picture, write_images
from tests.support.problems import problem_of
from tunerd import FailedError, GateError, load_spec
from tunerd.cli.resuming import start_or_resume
from tunerd_trainer.data.manifest import Manifest

LORA = "pytorch_lora_weights.safetensors"
EDITS = "1 new, 1 changed and 1 removed file"


@pytest.fixture
def data(tmp_path):
    return write_images(tmp_path / "data")


@pytest.fixture
def on_data(make_spec, data):
    return lambda *overrides: make_spec(f"datasets[0].path={data}", *overrides)


def edit(data):
    picture((32, 32), 77).save(data / "new.png")
    (data / "new.txt").write_text("a red owl")
    (data / "001.txt").write_text("a blue fox")
    (data / "002.png").unlink()


def finished(daemon, spec, **options):
    (run := daemon.client.start(spec, **options)).wait()
    return run


def train_again(daemon, run, spec, keep_data=False):
    """What `tunerd train` does on its private daemon."""
    return start_or_resume(daemon.client, spec, run.id, run.status(), keep_data=keep_data)[0]


def test_a_fork_reads_the_files_as_they_are_now_unless_it_keeps_the_data(daemon, on_data, data, tmp_path):
    parent = finished(daemon, on_data("steps=8", "checkpoint.every=4"))
    edit(data)
    elsewhere = f"datasets[0].path={shutil.copytree(data, tmp_path / 'copy')}"

    fresh, kept, twin = (
        daemon.client.run(daemon.cli("start", "--from", f"{parent.id}@4", *flags).stdout.strip())
        for flags in ([], ["--keep-data"], ["--set", elsewhere])
    )

    assert daemon.weights(fresh) == daemon.weights(twin) != daemon.weights(parent) == daemon.weights(kept)
    assert [event for event in events_of(fresh, "notice") if f"{EDITS} in {data}" in event.notice]
    other = on_data("steps=8", elsewhere)
    assert problem_of(lambda: daemon.client.start(other, origin=(parent.id, 4), keep_data=True)).code == "CANNOT_CHANGE"


def test_a_fork_gets_the_defaults_of_its_own_settings_and_keeps_what_was_written(daemon, make_spec):
    parent = daemon.client.start(make_spec("optimizer.learning_rate=null"), paused=True)
    parent.update({"optimizer.learning_rate": 0.01}, at_step=1)
    parent.update({"optimizer.learning_rate": None}, at_step=3)
    parent.resume()
    parent.wait()

    started = daemon.cli(
        "start", "--from", f"{parent.id}@last", "--set=optimizer.name=lion", "--set=steps=5", "--paused"
    )

    optimizer = daemon.client.run(started.stdout.strip()).status().spec.optimizer
    assert (optimizer.learning_rate, list(optimizer.betas)) == (2e-5, [0.9, 0.99])
    assert parent.written_spec(2).optimizer.learning_rate == 0.01
    assert f"tunerd start --from {parent.id}@last --set steps=8" in problem_of(parent.update, {"steps": 9}).fix


def test_a_fork_is_never_evaluated_on_what_its_ancestors_trained_on(daemon, on_data, data, other_images):
    grandparent = finished(daemon, on_data())
    parent = finished(daemon, on_data("steps=5", f"datasets[0].path={other_images}"), origin=(grandparent.id, "last"))
    grandparent.delete()

    def fork(*overrides):
        return daemon.client.start(
            on_data("steps=6", "gates.max_validation_loss=99", *overrides), origin=(parent.id, 5)
        )

    split, given = problem_of(fork, "validation.split=2"), problem_of(fork, f"validation.datasets=[{other_images}]")
    assert (split.code, given.code) == ("ALREADY_TRAINED_ON",) * 2
    assert fork("validation.split=2", *split.overrides).wait()
    write_images(data / "new", [(32, 32)] * 2, seed=5)
    run = fork("validation.split=2")
    assert run.wait().revisions[0].held_out == 2
    assert [path.parent for path in held_out_by(run, daemon)] == [data / "new"] * 2
    assert run.checkpoint_step("best") in (5, 6)


def held_out_by(run, daemon):
    run.wait()
    return {
        Path(each.target.location.path): each.captions
        for each in Manifest(daemon.state / f"runs/{run.id}/revisions/0.arrow")
    }


def test_a_fork_holds_out_its_parents_images_as_they_are_now_and_only_those_of_its_own_data(
    daemon, on_data, other_images
):
    def fork_of(run, *overrides, **options):
        spec = on_data("validation.split=2", "steps=5", *overrides)
        return daemon.client.start(spec, origin=(run.id, 4), **options)

    parent = daemon.client.start(on_data("validation.split=2"))
    gone, kept = held_out_by(parent, daemon)
    gone.unlink()
    kept.with_suffix(".txt").write_text("a blue fox")

    unscanned = fork_of(parent, paused=True)
    assert held_out_by(fork_of(unscanned), daemon) == {kept: ("a blue fox",)}
    elsewhere = held_out_by(fork_of(parent, f"datasets[0].path={other_images}"), daemon)
    assert [path.parent for path in elsewhere] == [other_images] * 2


def test_forks_of_a_run_that_swapped_its_data_keep_its_held_out_images(daemon, make_spec, on_data, data):
    parent = daemon.client.start(make_spec("validation.split=2"), paused=True)
    write_images(data, seed=3)
    parent.swap(on_data(), at_step=2)
    parent.resume()
    held_out = held_out_by(parent, daemon)
    edit(data)

    fork = finished(daemon, on_data("validation.split=2", "steps=5"), origin=(parent.id, 4))
    second = finished(daemon, on_data("validation.split=2", "steps=6"), origin=(fork.id, 5))

    assert held_out_by(fork, daemon) == held_out_by(second, daemon) == held_out
    assert fork.status().revisions[0].images == len(list(data.glob("*.png")))


def test_a_finished_train_whose_held_out_files_have_changed_is_refused(daemon, make_spec, tmp_path):
    spec = make_spec(f"validation.datasets=[{write_images(tmp_path / 'held', seed=7)}]")
    run = train_again(daemon, finished(daemon, spec), spec)
    (tmp_path / "held" / "000.png").unlink()

    assert problem_of(train_again, daemon, run, spec).code == "DATA_CHANGED"
    assert train_again(daemon, run, spec, keep_data=True).wait()


def test_a_resume_keeps_its_data_and_says_how_the_files_differ(daemon, on_data, data):
    run = daemon.client.start(on_data("steps=1000000"))
    run.wait(step=1)
    paused = run.pause()
    edit(data)

    resumed = daemon.cli("resume", run.id)

    assert EDITS in resumed.stderr
    assert EDITS in first_event(run, "warning", paused.last_sequence).warning.reason
    assert run.wait(step=paused.step + 1).dataset_revision == 1


def test_train_again_takes_more_steps_and_changed_files(daemon, on_data, data):
    run, twin = finished(daemon, on_data()), finished(daemon, on_data("steps=6"))

    assert daemon.weights(train_again(daemon, run, on_data("steps=6"))) == daemon.weights(twin)
    edit(data)
    problem = problem_of(train_again, daemon, run, on_data("steps=6"))
    assert (problem.code, EDITS in problem.reason) == ("DATA_CHANGED", True)
    assert all(way in problem.fix for way in ("--set steps=12", "--output", "--keep-data"))
    assert train_again(daemon, run, on_data("steps=7"), keep_data=True).wait().dataset_revision == 1
    longer = train_again(daemon, run, on_data("steps=9")).wait()
    assert (longer.step, longer.dataset_revision, longer.revisions[-1].first_step) == (9, 2, 7)
    assert problem_of(train_again, daemon, run, on_data("steps=8")).code == "STEP_PASSED"


def test_train_again_names_the_setting_that_changed_the_data_and_shows_what_it_skips(daemon, on_data, data):
    picture((24, 24), 77).save(data / "small.png")
    (data / "small.txt").write_text("a red owl")
    run, stricter = finished(daemon, on_data()), "datasets[0].min_size=30"

    problem = problem_of(train_again, daemon, run, on_data(stricter))
    _, seen = start_or_resume(daemon.client, on_data(stricter, "steps=6"), run.id, run.status(), keep_data=False)

    assert "as read with other settings (min_size)" in problem.reason
    assert run.wait().step == 6
    assert "small.png is skipped" in first_event(run, "warning", seen).warning.reason


@pytest.mark.full
def test_the_same_at_the_prompt(spec_file, data, tmp_path):
    command = ("train", spec_file, f"--set=datasets[0].path={data}", "--output", tmp_path / "out")
    assert cli(*command).returncode == 0
    first = (tmp_path / "out" / LORA).read_bytes()
    edit(data)

    refused, longer = cli(*command), cli(*command, "--set=steps=6")

    assert (refused.returncode, EDITS in refused.stderr) == (2, True)
    assert (longer.returncode, "Resuming at step 4." in longer.stderr, EDITS in longer.stderr) == (0, True, True)
    assert (tmp_path / "out" / LORA).read_bytes() != first


@pytest.mark.parametrize("by_train", [False, True])
def test_the_fix_for_a_divergence_can_be_applied(by_train, daemon, make_spec):
    settings = ("steps=12", "checkpoint.every=1", "optimizer.schedule=linear")
    run = daemon.client.start(make_spec(*settings), paused=True)
    run.update({"optimizer": {"learning_rate": 1e30, "min_learning_rate": 1}}, at_step=4)
    run.resume()
    problem = problem_of(run.wait)
    twin = daemon.client.start(make_spec(*settings), paused=True)
    twin.update(problem.overrides, at_step=4)
    twin.resume()

    if by_train:
        train_again(daemon, run, load_spec(make_spec(*settings), problem.overrides))
    else:
        run.update(problem.overrides)
        run.resume()

    assert (problem.code, daemon.weights(run)) == ("NOT_FINITE", daemon.weights(twin))


def test_a_lower_rate_also_replaces_the_update_that_made_the_run_diverge(daemon, make_spec, tmp_path):
    run = daemon.client.start(make_spec("steps=12", "checkpoint.every=4"), paused=True)
    run.update({"optimizer.learning_rate": 1e30}, at_step=6)
    run.resume()

    fix, failed = problem_of(run.wait).overrides, run.status()
    assert (problem_of(lambda: run.update(fix, at_step=500)).code, run.status()) == ("STEP_PASSED", failed)
    assert run.download(tmp_path)[-1].read_text().count("the weights of step 4.") == 1
    run.update(fix).wait(applied=False)
    run.resume()

    assert (run.wait().step, run.status().last_step.learning_rate) == (12, 1e-4)


def test_ruined_weights_are_not_forked_and_are_downloaded_with_a_warning(daemon, make_spec, tmp_path):
    run = daemon.client.start(make_spec("steps=30", "optimizer.learning_rate=1e30", "checkpoint.every=1"))
    assert problem_of(run.wait).code == "NOT_FINITE"

    fork = problem_of(lambda: daemon.client.start(make_spec("steps=30"), origin=(run.id, "last")))

    assert "diverged" in fork.reason
    assert "may be ruined" in daemon.cli("download", run.id, tmp_path).stderr


def test_a_moved_project_keeps_its_data_or_says_that_its_model_is_elsewhere(daemon, models, on_data, data, tmp_path):
    run = finished(daemon, on_data())
    edit(data)
    moved = f"datasets[0].path={data.rename(tmp_path / 'moved')}"
    model = f"model.path={shutil.copytree(models['sd3'], tmp_path / 'model')}"

    assert train_again(daemon, run, on_data(moved), keep_data=True).wait().dataset_revision == 1
    assert f"link {models['sd3']}" in problem_of(train_again, daemon, run, on_data(moved, model)).fix


@pytest.mark.parametrize("by_train", [False, True])
def test_a_missed_gate_can_be_relaxed(by_train, daemon, make_spec):
    run = daemon.client.start(make_spec("validation.split=2", "gates.min_improvement=0.9"))
    with pytest.raises(GateError):
        run.wait()

    if by_train:
        train_again(daemon, run, make_spec("validation.split=2", "gates.min_improvement=-1"))
    else:
        run.update({"gates.min_improvement": -1})
        run.resume()

    assert [(gate.limit, gate.passed) for gate in run.wait().outcome.gates] == [(-1, True)]
    assert len(events_of(run, "step_done")) == 4


@pytest.mark.parametrize(
    ("method", "name"), [("lora", LORA), ("full", "transformer/diffusion_pytorch_model.safetensors")]
)
def test_a_damaged_export_is_made_again(method, name, daemon, make_spec, tmp_path):
    run = finished(daemon, make_spec(f"method={method}"))
    intact = (stored := daemon.state / "runs" / run.id / "exports" / "step-000004" / name).read_bytes()
    stored.write_bytes(intact[:-1] + bytes([intact[-1] ^ 1]))

    run.download(tmp_path)

    assert (tmp_path / name).read_bytes() == intact


def test_a_download_while_training_keeps_its_checkpoint_from_being_removed(daemon, make_spec, tmp_path):
    run = daemon.client.start(make_spec("steps=1000000", "checkpoint={every: 1, keep: 1}"))
    first_event(run, "checkpoint")

    assert all(run.download(tmp_path)[0].stat().st_size for _ in range(6))
    run.checkpoint()
    assert len(run.pause().checkpoints) == 1


def test_a_retried_start_follows_the_run_if_the_spec_and_the_data_are_the_same(daemon, spec_file, data):
    command = ("start", spec_file, f"--set=datasets[0].path={data}", "--id=retried", "--wait", "--cancel-on-exit")

    first, again, other = daemon.cli(*command), daemon.cli(*command), daemon.cli(*command, "--set=seed=1")
    edit(data)
    edited = daemon.cli(*command)

    assert [result.returncode for result in (first, again, other, edited)] == [0, 0, 2, 2]
    assert "differ in: seed" in other.stderr
    assert (daemon.client.run("retried").status().attempt, EDITS in edited.stderr) == (1, True)


def test_a_retried_start_resumes_a_failed_run_and_says_how_to_go_on_from_a_cancelled_one(daemon, make_spec, spec_file):
    settings = ("validation.split=2", "gates.min_improvement=0.9")
    problem_of((failed := daemon.client.start(make_spec(*settings))).wait)
    (cancelled := daemon.client.start(make_spec("steps=1000000"))).wait(step=1)
    cancelled.cancel()

    again = daemon.cli("start", spec_file, f"--id={failed.id}", "--wait", *(f"--set={each}" for each in settings))
    refused = daemon.cli("start", spec_file, f"--id={cancelled.id}", "--wait", "--set=steps=1000000")

    assert (again.returncode, failed.status().attempt) == (3, 2)
    assert (refused.returncode, f"--from {cancelled.id}@last" in refused.stderr) == (2, True)


def test_a_lease_that_runs_out_cancels_its_run_also_after_a_restart(own_daemon, make_spec):
    released = own_daemon.client.start(make_spec(), paused=True, lease_seconds=2)
    released.renew_lease(0)
    run = own_daemon.client.start(make_spec("steps=1000000"), lease_seconds=600)
    run.wait(step=1)
    run.renew_lease(3)

    own_daemon.stop()
    own_daemon.start()

    with pytest.raises(FailedError, match="was cancelled"):
        run.wait()
    assert (run.status().last_warning.warning.code, run.status().checkpoints[-1].step) == (
        "LEASE_EXPIRED",
        run.status().step,
    )
    assert not released.status().HasField("end_time")
