"""Faults inside the worker, and on the daemon's disk."""

import shutil
import signal
import subprocess
import threading
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.daemon import Daemon, FaultyDaemon, events_of, eventually, first_event
from tests.support.data import write_images
from tunerd import FailedError
from tunerd_proto.v1.run_pb2 import RUN_STATE_PAUSED, RUN_STATE_RUNNING


@pytest.fixture(scope="module")
def faulty_daemon(tmp_path_factory):
    with closing(FaultyDaemon(tmp_path_factory.mktemp("faulty"), "--stall-timeout", "3")) as daemon:
        yield daemon


@pytest.fixture
def inject(faulty_daemon):
    faulty_daemon.inject()
    yield faulty_daemon.inject
    faulty_daemon.cancel_all()


@pytest.fixture
def start(faulty_daemon, make_spec):
    return lambda *overrides: faulty_daemon.client.start(
        make_spec("steps=12", "batch_size=1", "checkpoint.every=2", *overrides)
    )


def failure_of(run):
    with pytest.raises(FailedError) as raised:
        run.wait()
    return raised.value.problems[0]


@pytest.mark.slow
def test_a_worker_that_always_crashes_fails_with_its_stack_and_resumes_once_fixed(faulty_daemon, inject, start):
    expected = faulty_daemon.weights(start())
    inject(segfault_after=0)
    run = start()

    problem = failure_of(run)

    assert problem.reason == "The worker was ended by SIGSEGV. It was tried 4 times."
    assert "in faulty" in problem.stack
    assert "in accumulate" in faulty_daemon.cli("status", run.id).stdout
    inject()
    run.resume()
    assert faulty_daemon.weights(run) == expected


@pytest.mark.slow
def test_a_job_whose_fork_cannot_use_cuda_starts_a_new_interpreter(faulty_daemon, inject, start):
    run = start("steps=1000000")
    run.wait(step=1)
    run.pause(hold=True)
    inject(bad_fork=True)

    checking = threading.Thread(target=run.download, args=[faulty_daemon.state.parent / "download"])
    checking.start()

    def has_a_new_interpreter():
        with suppress(psutil.NoSuchProcess):  # A job may end while we look.
            return any("--job" in child.cmdline() for child in faulty_daemon.process.children(recursive=True))

    eventually(has_a_new_interpreter)
    checking.join()
    assert list((faulty_daemon.state.parent / "download").iterdir())


def test_progress_resets_the_count_of_crashes(faulty_daemon, inject, start):
    expected = faulty_daemon.weights(start("steps=30"))
    inject(segfault_after=6)

    run = start("steps=30")

    assert faulty_daemon.weights(run) == expected
    assert run.status().attempt >= 5


@pytest.mark.slow
def test_a_worker_that_always_hangs_fails_with_its_stack(inject, start):
    inject(hang_after=0)

    problem = failure_of(start())

    assert (problem.code, problem.reason) == ("WORKER_HUNG", "The worker was silent for 3 s. It was tried 4 times.")
    assert "in faulty" in problem.stack


def test_a_held_run_is_not_taken_for_a_hung_one(faulty_daemon, inject, start):
    run = start("steps=1000000")
    run.wait(step=1)
    last = run.pause(hold=True).last_sequence

    with pytest.raises(TimeoutError):
        next(run.watch(after=last, timeout=4.5))

    assert run.status().device


@pytest.mark.slow
def test_out_of_memory_shrinks_that_buckets_microbatch_then_recomputes_and_a_replay_does_the_same(
    faulty_daemon, inject, start, tmp_path
):
    data = write_images(tmp_path, [(32, 32)] * 4 + [(64, 32)] * 4)  # Latents 8 and 10 wide.
    settings = (f"datasets[0].path={data}", "batch_size=4", "microbatch_size=4", "steps=150", "checkpoint.every=0")
    inject(training_room=16)
    whole = start(*settings)
    expected = faulty_daemon.weights(whole)
    killed = start(*settings)
    killed.wait(step=4)
    inject()  # With room again, only the journal can make the replay split its batches as before.

    faulty_daemon.jobs("train")[0].kill()

    assert faulty_daemon.weights(killed) == expected != faulty_daemon.weights(start(*settings))
    recoveries = [event.memory_relief for event in events_of(whole, "memory_relief")]
    assert sorted((each.bucket, each.microbatch_size) for each in recoveries) == [
        ("32x32", 2),
        ("40x24", 1),
        ("40x24", 2),
    ]
    assert len(events_of(whole, "step_done")) == 150


def test_out_of_memory_with_one_sample_turns_on_checkpointing_and_then_fails_with_advice(faulty_daemon, inject, start):
    expected = faulty_daemon.weights(start("datasets[0].resolution=32x32"))
    inject(training_room=4)
    recomputed = start("datasets[0].resolution=32x32")
    assert faulty_daemon.weights(recomputed) == expected
    assert [event.memory_relief.gradient_checkpointing for event in events_of(recomputed, "memory_relief")] == [True]

    inject(training_room=1)
    problem = failure_of(start())

    assert problem.code == "OUT_OF_MEMORY"
    assert "lower the resolution" in problem.fix


def test_steps_that_are_not_finite_are_counted_and_several_fail_the_run_with_its_checkpoint_valid(
    inject, start, tmp_path
):
    inject(nan_calls=[2, 5, 6, 7, 8, 9])
    run = start()

    problem = failure_of(run)

    status = run.status()
    assert (problem.code, status.skipped_steps, status.step) == ("NOT_FINITE", 6, 9)
    assert [checkpoint.step for checkpoint in status.checkpoints] == [4]
    assert run.download(tmp_path)


@pytest.mark.slow
def test_validation_that_runs_out_of_memory_fails_alone(faulty_daemon, inject, start):
    expected = faulty_daemon.weights(start("steps=200"))
    run = start("steps=200")
    run.wait(step=1)
    run.pause(hold=True)
    inject(validation_room=0)

    with pytest.raises(FailedError, match="can't allocate memory"):
        run.validate(["a fox"])

    run.resume()
    assert faulty_daemon.weights(run) == expected
    assert run.status().attempt == 1


@pytest.mark.slow
def test_sigterm_saves_the_last_whole_step_though_the_next_never_ends(faulty_daemon, inject, start):
    expected = faulty_daemon.weights(start("checkpoint.every=0"))
    paused = start("steps=1000000")
    paused.wait(step=1)
    paused.pause()
    inject(hang_after=5)
    run = start("checkpoint.every=0")
    run.wait(step=5)

    assert faulty_daemon.stop() == 0

    assert (faulty_daemon.state / "runs" / run.id / "checkpoints" / "step-000005").exists()
    inject()
    faulty_daemon.start()
    assert faulty_daemon.weights(run) == expected
    assert [event.step for event in events_of(run, "step_done")] == list(range(1, 13))
    assert paused.status().state == RUN_STATE_PAUSED


@pytest.mark.full
def test_a_run_that_cannot_be_saved_in_time_falls_back_on_its_last_checkpoint(daemon, make_spec, tmp_path):
    spec = make_spec("steps=200", "checkpoint.every=0")
    own = Daemon(tmp_path, "--stop-deadline", "1.5", "--keep-runs", "1")
    old = own.client.start(make_spec())
    run = own.client.start(spec)
    run.wait(step=2)
    own.jobs("train")[0].send_signal(signal.SIGSTOP)

    assert own.stop() == 0

    assert not (own.state / "runs" / run.id / "checkpoints").exists()
    own.start()
    assert own.weights(run) == daemon.weights(daemon.client.start(spec))
    eventually(lambda: [each.id for each in own.client.list()] == [run.id])  # The retention setting at work.
    eventually(lambda: not list((own.state / "runs").glob(f"*{old.id}*")))
    own.close()


def test_a_lost_cache_entry_whose_source_changed_holds_the_run_and_names_the_file(daemon, make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(32, 32)], seed=77)
    spec = make_spec(f"datasets[0].path={data}", "steps=200")
    expected = daemon.weights(daemon.client.start(spec))
    run = daemon.client.start(spec)
    run.wait(step=1)
    run.pause()
    shutil.rmtree(daemon.state / "cache" / "latents")
    write_images(data, [(32, 32)], seed=78)

    run.resume()

    assert str(data / "000.png") in first_event(run, "waiting_for").waiting_for.reason
    assert "000.png must be encoded" in daemon.cli("status", run.id).stdout
    write_images(data, [(32, 32)], seed=77)
    assert daemon.weights(run) == expected
    assert not run.status().HasField("waiting_for")


def test_a_model_that_changed_since_the_checkpoint_is_refused_by_name(daemon, models, make_spec, tmp_path):
    model = shutil.copytree(models["sd3"], tmp_path / "model")
    run = daemon.client.start(make_spec(f"model.path={model}", "steps=1000000"))
    run.wait(step=1)
    run.pause()
    weights = model / "transformer" / "diffusion_pytorch_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")

    run.resume()

    assert failure_of(run).reason.endswith(
        "changed since the run began: transformer/diffusion_pytorch_model.safetensors."
    )


def can_mount():
    return (
        shutil.which("unshare")
        and not subprocess.run(["unshare", "-rm", "mount", "-t", "tmpfs", "none", "/tmp"]).returncode
    )


@pytest.mark.skipif(not can_mount(), reason="a small disk needs Linux's user namespaces")
@pytest.mark.slow
def test_a_full_disk_holds_the_run_until_there_is_room(daemon, make_spec, tmp_path):
    (tmp_path / "state").mkdir()
    mount = ("unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m none state && exec "$@"', "sh")
    small = Daemon(tmp_path, prefix=mount)
    small.state = Path(f"/proc/{small.process.pid}/root", small.state.relative_to("/"))
    spec = make_spec("steps=300", "checkpoint.every=20")
    run = small.client.start(spec)
    run.wait(step=1)

    with (filler := small.state / "filler").open("wb", buffering=0) as file:
        while not run.status().HasField("waiting_for"):  # Again and again, since old checkpoints give room back.
            with pytest.raises(OSError, match="No space left"):
                file.writelines(iter(lambda: bytes(4096), None))

    held = run.status()
    assert (held.state, held.waiting_for.code) == (RUN_STATE_RUNNING, "DISK_FULL")
    assert small.metrics()["tunerd_waiting", run.id] == 1
    with pytest.raises(TimeoutError):
        run.wait(step=held.step + 3, timeout=1)
    filler.unlink()
    assert small.weights(run) == daemon.weights(daemon.client.start(spec))
    assert [event.step for event in events_of(run, "step_done")] == list(range(1, 301))
    small.close()


def test_a_death_in_a_validation_neither_moves_a_pause_nor_leaves_a_stale_export(
    inject, faulty_daemon, make_spec, tmp_path
):
    inject(segfault_validating_after=6)
    settings = ("steps=8", "batch_size=1", "validation.prompts=a fox", "validation.every=2", "checkpoint.every=0")
    run = faulty_daemon.client.start(make_spec(*settings), paused=True)
    halfway, pausing = run.pause_at(4, hold=True), run.pause_at(6)
    run.resume()
    halfway.wait()
    shutil.rmtree(faulty_daemon.state / "runs" / run.id / "checkpoints")  # So that the death loses every step.
    run.download(tmp_path, step=2)
    run.resume()

    pausing.wait()

    assert (run.status().step, run.status().last_validation.step, run.status().attempt) == (6, 6, 2)
    run.download(tmp_path, step=2)
    run.cancel()
    assert [event.export.step for event in events_of(run, "export")] == [2, 2]
