"""TensorBoard's own reader, and Weights & Biases' client in its offline mode, check what is logged."""

import json
from contextlib import closing

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.daemon import Daemon, events_of, eventually, is_gone
from tests.support.problems import warnings_of
from tunerd_trainer.library import train

VALIDATION = ("validation.prompts=a fox", "validation.split=2")
ENDLESS = ("steps=1000000", "validation.every=1000000", "tracking.trackers=tensorboard")
# Nothing leaves this machine, whatever the client is asked to do.
OFFLINE = {"WANDB_MODE": "offline", "WANDB_BASE_URL": "http://127.0.0.1:9", "WANDB_ERROR_REPORTING": "false"}


def board_of(daemon, run):
    return EventAccumulator(str(daemon.state / "runs" / run.id / "tensorboard"), {"images": 0}).Reload()


def assert_every_step_is_there_once(board, run):
    assert [(each.step, each.value) for each in board.Scalars("train/loss")] == [
        (event.step, pytest.approx(event.step_done.loss)) for event in events_of(run, "step_done")
    ]


def test_tensorboard_gets_every_step_once_across_a_pause(daemon, make_spec):
    run = daemon.client.start(make_spec(*VALIDATION, *ENDLESS))
    run.wait(step=3)
    paused = run.pause().step
    at_the_pause = board_of(daemon, run)
    run.update({"steps": (last := paused + 5)})
    run.resume()
    run.wait()

    assert [each.step for each in at_the_pause.Scalars("train/loss")] == list(range(1, paused + 1))
    assert_every_step_is_there_once(board := board_of(daemon, run), run)
    assert [each.step for each in board.Scalars("validation/loss")] == [0, last]
    assert [(each.step, each.width) for each in board.Images("validation/00-a-fox")] == [(0, 32), (last, 32)]


@pytest.mark.full
def test_and_across_a_restart_of_the_daemon_up_to_a_cancel(own_daemon, make_spec):
    run = own_daemon.client.start(make_spec(*ENDLESS))
    run.wait(step=3)
    own_daemon.stop()
    own_daemon.start()
    run.wait(step=run.status().step + 3)
    run.cancel()

    assert_every_step_is_there_once(board_of(own_daemon, run), run)


@pytest.mark.slow
def test_a_tracker_that_hangs_holds_up_neither_a_pause_nor_a_shutdown_for_good(make_spec, tmp_path):
    with closing(Daemon(tmp_path, "--stop-deadline=2s")) as daemon:

        def hang_the_tracker():
            run.wait(step=run.status().step + 2)
            (tracker,) = eventually(lambda: daemon.jobs("track"))
            tracker.suspend()
            return tracker

        run = daemon.client.start(make_spec(*ENDLESS))
        first = hang_the_tracker()
        run.pause()
        assert is_gone(first)
        run.resume()
        second = hang_the_tracker()

        assert daemon.stop() == 0
        assert is_gone(second)


@pytest.mark.slow
def test_wandb_gets_the_run_and_a_tracker_that_dies_changes_nothing(make_spec, tmp_path):
    home = {name: str(tmp_path / "wandb") for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")}
    spec = make_spec(*VALIDATION, "steps=60", "tracking={trackers: wandb, project: foxes}")
    with closing(Daemon(tmp_path, env=OFFLINE | home)) as daemon:
        whole = daemon.client.start(spec)
        expected = daemon.weights(whole)
        run = daemon.client.start(spec)
        eventually(lambda: daemon.jobs("track"))[0].kill()

        assert daemon.weights(run) == expected
        assert [[event.warning.code for event in events_of(each, "warning")] for each in (whole, run)] == [
            [],
            ["TRACKER_FAILED"],
        ]
        (folder,) = daemon.state.glob(f"runs/{whole.id}/wandb/offline-run-*")
        logged = next(folder.glob("*.wandb")).read_bytes()
        assert b"foxes" in logged
        assert json.dumps(whole.status().last_step.loss).encode() in logged
        assert len(list(folder.rglob("*.png"))) == 2


def test_a_tracker_that_cannot_start_is_a_warning(make_spec, tmp_path):
    (tmp_path / "tensorboard").write_text("not a folder")
    events = []

    exported = train(make_spec("tracking.trackers=tensorboard"), tmp_path, on_event=events.append)

    assert [warning.code for warning in warnings_of(events)] == ["TRACKER_FAILED"]
    assert exported.name == "step-000004"
