"""Steering runs through the `Client`."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tests.support.daemon import events_of, eventually
from tests.support.data import write_images
from tests.support.models import ALWAYS_EDITING
from tunerd import FailedError, NotFoundError, RefusedError, TimedOutError
from tunerd_proto.v1 import run_pb2

ENDLESS = "steps=1000000"


@pytest.fixture
def running(daemon, make_spec):
    run = daemon.client.start(make_spec(ENDLESS))
    run.wait(step=2)
    return run


def code_of(action):
    with pytest.raises(RefusedError) as raised:
        action()
    return raised.value.problems[0].code


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.full_unless(family=["sd3", "f-lite", "ddpm"])
def test_each_family_trains_validates_and_downloads(family, method, daemon, make_spec, tmp_path):
    prompt, name = ("images_per_prompt=1", "image") if family == "ddpm" else ("prompts=A red fox!", "a-red-fox")
    run = daemon.client.start(make_spec(f"method={method}", f"validation.{prompt}", family=family))

    finished = run.wait()

    states = [run_pb2.RunState.Name(event.state).removeprefix("RUN_STATE_") for event in events_of(run, "state")]
    assert states == ["QUEUED", "PREPARING", "RUNNING", "SUCCEEDED"]
    assert (finished.family, finished.step, finished.device) == (family, 4, "")
    endings = (".png", ".reference-1.png") if family in (*ALWAYS_EDITING, "wan-i2v") else (".png",)
    saved = [tmp_path / "images" / f"step-00000{step}" / f"00-{name}{ending}" for step in (0, 4) for ending in endings]
    assert run.save_images(tmp_path / "images") == saved
    assert Image.open(tmp_path / "images" / "step-000004" / f"00-{name}.png").size == (32, 32)
    expected = "pytorch_lora_weights.safetensors" if method == "lora" else "model_index.json"
    assert tmp_path / expected in run.download(tmp_path)
    assert not events_of(run, "warning")


@pytest.mark.full
def test_each_family_trains_quantized_and_a_kill_changes_no_bit(family, daemon, make_spec):
    spec = make_spec("model.quantization=int8-quanto", "steps=40", "checkpoint.every=3", family=family)
    whole = daemon.client.start(spec)
    expected = daemon.weights(whole)
    killed = daemon.client.start(spec)

    killed.wait(step=4)
    daemon.jobs("train")[0].kill()

    assert (daemon.weights(killed), killed.status().attempt) == (expected, 2)
    assert all(event.step_done.gradient_norm > 0 for event in events_of(whole, "step_done"))


def test_training_keeps_stepping_while_a_swap_is_prepared(daemon, running, tmp_path):
    swap = running.swap([{"path": write_images(tmp_path, [(32, 32)] * 300, seed=5)}])
    preparer = eventually(lambda: daemon.jobs("encode"))[0]

    preparer.send_signal(signal.SIGSTOP)
    meanwhile = running.wait(step=running.status().step + 10)
    assert (meanwhile.dataset_revision, swap.status().state) == (1, run_pb2.OPERATION_STATE_ACCEPTED)
    preparer.kill()  # It is started again, and keeps what it had encoded.

    revision = swap.wait().revision
    assert (revision.number, revision.images, running.status().dataset_revision) == (2, 300, 2)
    assert revision.first_step >= meanwhile.step


def test_a_run_waits_at_a_swaps_step_until_the_data_is_ready(daemon, make_spec, tmp_path):
    run = daemon.client.start(make_spec(ENDLESS), paused=True)
    swap = run.swap([{"path": write_images(tmp_path, [(32, 32)] * 300, seed=6)}], at_step=3)
    preparer = eventually(lambda: daemon.jobs("encode"))[0]
    preparer.send_signal(signal.SIGSTOP)

    run.resume()
    run.wait(step=3)

    assert run.checkpoint().step == run.checkpoint().step == 3
    preparer.send_signal(signal.SIGCONT)
    assert swap.wait().revision.first_step == 3


def test_a_swap_to_bad_data_fails_with_its_cause_and_the_run_goes_on(running, tmp_path):
    (write_images(tmp_path, [(32, 32)]) / "000.png").write_text("not an image")

    assert code_of(lambda: running.swap([{"path": tmp_path / "absent"}])) == "DATASET_NOT_FOUND"
    with pytest.raises(FailedError, match=r"000\.png: the file is not an image"):
        running.swap([{"path": tmp_path}]).wait()

    later = running.wait(step=running.status().step + 5)
    assert (later.dataset_revision, len(later.revisions)) == (1, 1)


def test_a_swap_needs_a_step_that_is_still_to_come(running, other_images):
    for step in (1, 1_000_000):
        assert code_of(lambda step=step: running.swap([{"path": other_images}], at_step=step)) == "STEP_PASSED"


def test_runs_queue_for_the_device_and_a_pause_frees_it(daemon, running, make_spec):
    second, third = (daemon.client.start(make_spec()) for _ in range(2))
    with pytest.raises(TimedOutError):
        second.wait(timeout=0.05)
    assert second.status().state == run_pb2.RUN_STATE_QUEUED
    assert daemon.metrics()["tunerd_queue_depth",] == 2

    running.pause()

    assert second.wait().end_time.ToNanoseconds() < third.wait().end_time.ToNanoseconds()


def test_a_finished_run_generates_what_it_did_live_and_exports_any_kept_step(daemon, make_spec, tmp_path):
    run = daemon.client.start(make_spec("steps=6", "checkpoint={every: 2, keep: 2}", "validation.prompts=a red fox"))
    live = run.wait().last_validation

    again = run.validate()

    first, second = (
        Image.open(run.save_images(tmp_path / str(index), each)[0]) for index, each in enumerate((live, again))
    )
    assert again.step == 6
    assert max(abs(a - b) for a, b in zip(first.tobytes(), second.tobytes(), strict=True)) <= 1
    assert run.download(tmp_path / "4", step=4)[0].read_bytes() != run.download(tmp_path / "6")[0].read_bytes()
    assert code_of(lambda: run.download(tmp_path, step=2)) == "NO_CHECKPOINT"


def test_cancel_ends_even_a_frozen_worker_and_what_waited_for_it(daemon, running, other_images):
    swap = running.swap([{"path": other_images}], at_step=999_999)
    daemon.jobs("train")[0].send_signal(signal.SIGSTOP)

    with ThreadPoolExecutor() as threads:  # Both wait for it to save, until it is found to be frozen.
        cancels = [threads.submit(running.cancel) for _ in range(2)]

    assert [cancel.result().state for cancel in cancels] == [run_pb2.RUN_STATE_CANCELLED] * 2
    assert not daemon.jobs("train")
    with pytest.raises(FailedError, match="cancelled"):
        swap.wait()
    with pytest.raises(FailedError, match="was cancelled at step"):
        running.wait()


def test_illegal_transitions_are_refused_and_delete_leaves_nothing(daemon, running, make_spec):
    assert code_of(running.resume) == code_of(running.delete) == "WRONG_STATE"
    assert code_of(lambda: daemon.client.start(make_spec(), id=running.id.upper())) == "RUN_EXISTS"
    assert code_of(lambda: daemon.client.start(make_spec(), id="../out")) == "BAD_ID"
    assert code_of(running.validate) == "REQUIRED"
    running.cancel()
    assert code_of(running.pause) == code_of(running.resume) == code_of(running.cancel) == "WRONG_STATE"

    running.delete()

    with pytest.raises(NotFoundError):
        running.status()
    assert not list((daemon.state / "runs").glob(f"*{running.id}*"))
    assert not [key for key in daemon.metrics() if running.id in key]
    assert daemon.client.start(make_spec(), id=running.id).wait().last_sequence < 40


def test_a_failed_run_frees_the_device_and_can_be_resumed_once_fixed(daemon, make_spec, tmp_path):
    (write_images(tmp_path, [(32, 32)]) / "000.png").write_text("not an image")
    run = daemon.client.start(make_spec(f"datasets[0].path={tmp_path}"))
    after = daemon.client.start(make_spec())

    with pytest.raises(FailedError) as raised:
        run.wait()

    assert [problem.code for problem in raised.value.problems] == ["DATASET_UNUSABLE"]
    assert after.wait().step == 4
    write_images(tmp_path, [(32, 32)])
    run.resume()
    assert not run.wait().problems


def test_a_download_that_does_not_match_its_checksum_leaves_no_file(daemon, make_spec, tmp_path):
    run = daemon.client.start(make_spec("validation.prompts=a"))
    run.wait()
    artifact, _ = run.artifacts("validations/")
    stored = daemon.state / "runs" / run.id / artifact.name
    stored.write_bytes(stored.read_bytes()[:-1] + b"?")

    with pytest.raises(FailedError, match="does not match its checksum"):
        run.save_images(tmp_path)

    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_metrics_tell_what_the_events_tell(daemon, make_spec, other_images):
    run = daemon.client.start(make_spec("steps=6", "validation.prompts=a fox"), paused=True)
    run.swap([{"path": other_images}], at_step=3)
    run.resume()
    last = run.wait().last_step
    steps = [event.step_done for event in events_of(run, "step_done")]

    metrics = daemon.metrics()

    expected = {
        "step": 6,
        "total_steps": 6,
        "loss": last.loss,
        "learning_rate": 1e-3,
        "gradient_norm": last.gradient_norm,
        "samples_total": 12,
        "step_duration_seconds_count": 6,
        "step_duration_seconds_sum": sum(step.seconds for step in steps),
        "data_wait_seconds_total": sum(step.data_wait_seconds for step in steps),
        "memory_peak_bytes": last.memory_peak_bytes,
        "checkpoint_step": 6,
        "validations_total": 2,
        "validation_step": 6,
        "dataset_revision": 2,
    }
    assert {name: metrics[f"tunerd_{name}", run.id] for name in expected} == pytest.approx(expected)
    assert [metrics["tunerd_run_state", run.id, state] for state in ("running", "succeeded")] == [0, 1]
    assert (
        0 < metrics["tunerd_checkpoint_age_seconds", run.id] < daemon.metrics()["tunerd_checkpoint_age_seconds", run.id]
    )
    assert metrics["tunerd_rpc_requests_total", "OK", "SwapDatasets"] >= 1
    assert metrics["tunerd_rpc_duration_seconds_count", "SwapDatasets"] >= 1
    assert last.memory_peak_bytes > 50e6
