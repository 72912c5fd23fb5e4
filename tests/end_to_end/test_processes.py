"""Runs of several real processes, over gloo."""

import time
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from tests.conftest import DEVICE
from tests.support.daemon import FaultyDaemon, events_of, eventually, first_event, is_gone
from tests.support.data import write_images
from tunerd import FailedError, RefusedError
from tunerd_proto.error_codes import kind_of
from tunerd_proto.internal.job_pb2 import Job
from tunerd_proto.v1.run_pb2 import RUN_STATE_PAUSED
from tunerd_server.worker.failures import failure_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(DEVICE != "cpu" and torch.cuda.device_count() < 3, reason="it needs three GPUs"),
]

COLLECTIVE_TIMEOUT = 8
WAYS = {"replicated": ("processes=2",), "sharded": ("processes=2", "method=full", "sharding=always")}
either_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.fixture(scope="module")
def faulty_daemon(tmp_path_factory):
    with closing(FaultyDaemon(tmp_path_factory.mktemp("ranks"), "--stall-timeout", str(COLLECTIVE_TIMEOUT))) as daemon:
        yield daemon


@pytest.fixture
def daemon(faulty_daemon):
    faulty_daemon.inject()
    yield faulty_daemon
    faulty_daemon.cancel_all()


@pytest.fixture
def own_faults(tmp_path):
    with closing(FaultyDaemon(tmp_path)) as daemon:
        yield daemon


def saved(daemon, run, name, ending=""):
    """One vector of the last checkpoint's tensors whose keys end so."""
    step = run.wait().step
    tensors = load_file(daemon.state / "runs" / run.id / "checkpoints" / f"step-{step:06d}" / f"{name}.safetensors")
    return torch.cat([tensors[key].flatten().double() for key in sorted(tensors) if key.endswith(ending)])


def distance(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def losses(run):
    return [event.step_done.loss for event in events_of(run, "step_done")]


@pytest.mark.parametrize(
    ("family", "method", "sharding", "batch_size"),
    [
        ("sd3", "lora", "never", 5),
        ("flux", "full", "never", 2),
        ("sd3", "full", "always", 2),
        ("flux", "full", "always", 5),
        ("sdxl", "full", "always", 5),
        ("qwen-image", "lora", "never", 2),  # Its last block's text layers get no gradient.
        ("qwen-image-edit-plus", "full", "always", 2),
        ("z-image", "full", "always", 5),
        ("wan-i2v", "full", "always", 2),
        ("wan2.2", "lora", "never", 5),  # Only some of the processes have a sample for the high-noise expert.
    ],
)
@pytest.mark.full_unless(family=["sd3", "wan2.2"])
def test_one_two_and_three_processes_give_one_gradient(daemon, make_spec, family, method, sharding, batch_size):
    """Neither batch divides by three, and the smaller leaves a process with no sample."""
    settings = (f"method={method}", f"batch_size={batch_size}", "steps=1", "optimizer.max_grad_norm=0.01")
    runs = [
        daemon.client.start(
            make_spec(*settings, f"processes={count}", f"sharding={sharding if count > 1 else 'never'}", family=family)
        )
        for count in (1, 2, 3)
    ]

    # After one step, Adam's first moment is a tenth of the clipped gradient.
    alone, *others = (saved(daemon, run, "optimizer", "/exp_avg") for run in runs)

    assert alone.norm().item() == pytest.approx(0.001, rel=1e-3)
    print([distance(each, alone) for each in others])
    assert all(distance(each, alone) < 1e-5 for each in others)
    for measure in ("loss", "gradient_norm"):
        first, *rest = (getattr(run.status().last_step, measure) for run in runs)
        assert rest == pytest.approx([first] * 2, rel=1e-5)


@pytest.mark.parametrize("way", [*WAYS.values(), (*WAYS["sharded"], "optimizer.name=lion")], ids=[*WAYS, "lion"])
@pytest.mark.full_unless(way=[WAYS["sharded"]])
def test_a_checkpoint_of_two_processes_goes_on_in_one_and_the_reverse(daemon, make_spec, way):
    settings = ("steps=12", "batch_size=3", "checkpoint={every: 4, keep: 9}", "optimizer.schedule=cosine", *way)
    two, one = make_spec(*settings), make_spec(*settings, "processes=1", "sharding=never")
    whole, first = daemon.client.start(one), daemon.client.start(two)
    first.wait()

    (second := daemon.client.start(one, origin=(first.id, 4))).wait()
    third = daemon.client.start(two, origin=(second.id, 8))

    assert distance(saved(daemon, third, "optimizer", "/exp_avg"), saved(daemon, whole, "optimizer", "/exp_avg")) < 1e-3
    assert losses(first)[:4] + losses(second)[:4] + losses(third) == pytest.approx(losses(whole), rel=1e-4)


@either_way
@pytest.mark.full_unless(way=[WAYS["sharded"]])
def test_schedule_free_averages_are_those_of_one_process_and_survive_validation_and_a_fork(daemon, make_spec, way):
    settings = ("optimizer.name=adamw-schedule-free", "steps=6", "checkpoint.every=3", "validation.split=1", *way)
    spec = make_spec(*settings, "validation.every=2")
    one = daemon.client.start(make_spec(*settings, "processes=1", "sharding=never"))
    (two := daemon.client.start(spec)).wait()

    fork = daemon.client.start(make_spec(*settings), origin=(two.id, 3))

    assert daemon.weights(fork) == daemon.weights(two)
    assert two.wait().last_validation.loss == pytest.approx(one.wait().last_validation.loss, rel=1e-4)


def test_shards_that_the_host_cannot_hold_are_streamed_to_the_same_checkpoint(daemon, make_spec):
    spec = make_spec(*WAYS["sharded"], "checkpoint.every=2")
    (copied := daemon.client.start(spec)).wait()
    daemon.inject(small_host=True)

    streamed = daemon.client.start(spec)

    assert all(
        torch.equal(*(saved(daemon, run, part) for run in (copied, streamed))) for part in ("weights", "optimizer")
    )
    assert not events_of(streamed, "warning")


@either_way
@pytest.mark.full_unless(way=[WAYS["replicated"]])
def test_every_control_works_and_a_killed_process_loses_nothing(daemon, make_spec, other_images, way):
    def start(*overrides):
        run = daemon.client.start(make_spec("steps=80", "batch_size=3", *way, *overrides), paused=True)
        run.swap([{"path": other_images}], at_step=20)
        run.update(["optimizer.learning_rate=3e-4"], at_step=30)
        run.resume()
        return run

    undisturbed = daemon.weights(start())
    run = start("checkpoint.every=15", "validation={prompts: [a fox], every: 25, inference_steps: 2}")

    run.wait(step=2)
    assert len(run.validate(["an owl"]).images) == 1
    assert run.checkpoint().step >= 2
    assert run.pause().state == RUN_STATE_PAUSED
    assert not daemon.jobs("train")
    assert len(run.validate(["an owl"]).images) == 1
    run.resume()
    run.wait(step=35)
    processes = daemon.jobs("train")
    max(processes, key=lambda process: process.pid).kill()

    assert daemon.weights(run) == undisturbed
    assert [event.warning.reason for event in events_of(run, "warning")] == ["Process 1 was ended by SIGKILL."]
    assert len(processes) == 2
    assert all(map(is_gone, processes))


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        "precision=fp16 model.quantization=int8-quanto",
        "precision=pure-bf16 optimizer.name=adamw8bit-torchao lora.rank=64",
        "method=full optimizer.name=prodigy optimizer.learning_rate=1",
        "method=full sharding=always compile=always gradient_checkpointing=1",
    ],
)
def test_the_processes_do_not_drift_apart(shared_daemon, make_spec, settings):
    """A resume gives all of them the saved weights, so any drift would change the result."""
    spec = make_spec("processes=2", "steps=30", "validation.prompts=a fox", *settings.split(), family="sdxl")
    whole = shared_daemon.weights(shared_daemon.client.start(spec))
    run = shared_daemon.client.start(spec)
    run.wait(step=4)

    assert run.pause().step < 30
    run.resume()

    assert shared_daemon.weights(run) == whole
    assert not events_of(run, "warning")


@pytest.mark.full
def test_a_held_pause_outlasts_the_collective_timeout(daemon, make_spec):
    run = daemon.client.start(make_spec("steps=100000", *WAYS["sharded"]))
    run.wait(step=2)
    held, until = run.pause(hold=True), time.monotonic() + 1.5 * COLLECTIVE_TIMEOUT

    eventually(lambda: time.monotonic() > until)
    run.resume()

    assert run.wait(step=held.step + 2).attempt == 1


def test_they_listen_only_on_loopback(daemon, make_spec):
    daemon.client.start(make_spec("steps=100000", "processes=2")).wait(step=1)

    sockets = [each for job in daemon.jobs() for each in job.net_connections() if each.status == "LISTEN"]

    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}


@either_way
@pytest.mark.full_unless(way=[WAYS["replicated"]])
def test_one_process_that_runs_out_of_memory_costs_no_sample(daemon, make_spec, tmp_path, way):
    data = write_images(tmp_path, [(32, 32)] * 8)
    settings = ("batch_size=8", f"datasets[0].path={data}", "checkpoint.every=1", *way)
    twin = daemon.weights(daemon.client.start(make_spec(*settings, "microbatch_size=1")))
    daemon.inject(rank=1, training_room=8)

    run = daemon.client.start(make_spec(*settings))

    assert daemon.weights(run) == twin
    assert [event.memory_relief.microbatch_size for event in events_of(run, "memory_relief")] == [2, 1]


def test_a_process_that_hangs_is_replaced(daemon, make_spec):
    spec = make_spec("steps=6", "processes=2", "checkpoint.every=1")
    twin = daemon.weights(daemon.client.start(spec))
    daemon.inject(rank=1, hang_after=4)

    run = daemon.client.start(spec)

    assert daemon.weights(run) == twin
    assert run.status().attempt == 2


def test_a_sharded_validation_matches_one_process_and_may_fail_midway(daemon, make_spec, other_images):
    settings = ("method=full", f"validation={{datasets: [{other_images}], every: 2}}", "steps=100000")
    sharded = daemon.client.start(make_spec(*settings, *WAYS["sharded"], "validation.every=0"))
    sharded.wait(step=1)
    daemon.inject(rank=0, validation_room=0)

    with pytest.raises(FailedError, match="Validation failed at step"):
        sharded.validate()
    daemon.inject()
    held = sharded.pause(hold=True)
    together = sharded.validate()
    sharded.pause()

    assert held.attempt == 1
    assert together.step == held.step
    assert together.loss == pytest.approx(sharded.validate().loss, rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "pure-bf16"])
@pytest.mark.full
def test_sharding_in_bf16_agrees_with_one_process_to_rounding(daemon, make_spec, precision):
    settings = ("method=full", f"precision={precision}", "optimizer.name=adamw-bf16", "validation.prompts=a fox")
    runs = [
        daemon.client.start(make_spec(*settings, *way, "gradient_checkpointing=1")) for way in ((), WAYS["sharded"])
    ]

    alone, sharded = (saved(daemon, run, "optimizer", "/exp_avg") for run in runs)

    assert distance(sharded, alone) < 0.05


def test_more_processes_than_the_machine_takes_are_refused(daemon, make_spec):
    with pytest.raises(RefusedError) as refused:
        daemon.client.check(make_spec("processes=1000"))

    (problem,) = refused.value.problems
    assert problem.code == "TOO_FEW_DEVICES"
    daemon.client.check(make_spec(*problem.overrides))


def test_a_validation_that_cannot_gather_a_block_restarts_the_run_at_once(daemon, make_spec):
    run = daemon.client.start(make_spec("steps=100000", *WAYS["sharded"]))
    run.wait(step=1)
    held = run.pause(hold=True)
    daemon.inject(no_room_to_gather=True)

    with pytest.raises(FailedError, match="The worker failed before it answered"):
        run.validate(["a fox"])
    daemon.inject()
    run.resume()

    assert run.wait(step=held.step + 2).attempt == 2
    assert "was not gathered" in first_event(run, "warning").message


@pytest.mark.full
def test_where_a_fork_cannot_use_the_device_the_processes_are_spawned(own_faults, make_spec):
    spec = make_spec("processes=2")
    forked = own_faults.weights(own_faults.client.start(spec))
    own_faults.inject(bad_fork=True)

    assert own_faults.weights(own_faults.client.start(spec)) == forked


def test_a_small_shared_memory_is_not_taken_for_a_full_disk():
    error = torch.distributed.DistBackendError("segment /dev/shm/nccl-a (size 9637888): No space left on device (28)")

    result = failure_of(error, Job())

    assert (result.problems[0].code, kind_of(result.problems).retryable) == ("SHARED_MEMORY_FULL", False)


def test_a_sharded_ema_is_validated_and_saved_as_one_process_would(daemon, other_images, make_spec):
    settings = ("method=full", "ema.decay=0.9", f"validation.datasets=[{other_images}]", "validation.every=2")

    alone, sharded = (daemon.client.start(make_spec(*settings, *way)) for way in ((), WAYS["sharded"]))

    assert distance(*(saved(daemon, run, "optimizer", "/ema") for run in (sharded, alone))) < 1e-4
    assert distance(*(saved(daemon, run, "weights") for run in (sharded, alone))) < 1e-4
    assert sharded.status().last_validation.loss == pytest.approx(alone.status().last_validation.loss, rel=1e-4)
