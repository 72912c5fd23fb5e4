"""Urgent runs, a queued run's place, and the drain."""

import pytest

from tests.support.daemon import events_of, eventually
from tunerd_proto.text import state_name
from tunerd_proto.v1 import RUN_STATE_PAUSED, RUN_STATE_QUEUED


def end_soon(run):
    """Returns the run's length."""
    run.update({"steps": (steps := run.pause().step + 10)}).wait(applied=False)
    run.resume()
    return steps


def test_a_preempted_run_resumes_by_itself_on_the_same_bits_and_redoes_no_step(daemon, make_spec, spec_file):
    settings = ("checkpoint.every=0", "ema.decay=0.9")
    long = daemon.client.start(make_spec("steps=100000", *settings))
    long.wait(step=5)

    started = daemon.cli("start", spec_file, "--priority", "1000")
    urgent, waiting = daemon.client.run(started.stdout.strip()), long.status()
    assert f"It waits for a cpu device: run {long.id} has cpu." in started.stderr
    assert f"tunerd priority {urgent.id} 1000 --preempt" in daemon.cli("status", urgent.id).stdout
    queue = urgent.status().queue
    assert queue.place == 1
    assert queue.wait_seconds == pytest.approx((100000 - waiting.step) * waiting.last_step.seconds, rel=30)
    assert daemon.cli("priority", urgent.id, "1000", "--preempt").returncode == 0
    urgent.wait()
    long.wait(step=long.status().step + 5)
    steps = end_soon(long)

    assert daemon.weights(long) == daemon.weights(daemon.client.start(make_spec(f"steps={steps}", *settings)))
    assert [event.step for event in events_of(long, "step_done")] == list(range(1, steps + 1))
    assert sum(f"Pre-empted by run {urgent.id}, of priority 1000" in each.notice for each in long.watch()) == 1
    states = [state_name(event.state) for event in events_of(long, "state")]
    assert states[:6] == ["QUEUED", "PREPARING", "RUNNING"] * 2


def test_a_held_run_gives_its_device_to_an_urgent_one_and_stays_paused(daemon, make_spec):
    held = daemon.client.start(make_spec("steps=100000"))
    held.wait(step=1)
    step = held.pause(hold=True).step

    daemon.client.start(make_spec(), priority=1, preempt=True).wait(timeout=120)

    assert (held.status().state, held.status().device, held.status().step) == (RUN_STATE_PAUSED, "", step)


def test_a_run_that_cannot_be_saved_is_not_preempted(daemon, make_spec):
    long = daemon.client.start(make_spec("steps=100000", "checkpoint.every=0"))
    long.wait(step=1)
    (daemon.state / "runs" / long.id / "checkpoints").write_text("in the way")

    urgent = daemon.client.start(make_spec(), priority=1, preempt=True)

    warned = next(each for each in long.watch(timeout=120) if "keeps it, since it cannot be saved" in each.message)
    assert long.wait(step=warned.step + 5).attempt == 1
    assert urgent.status().state == RUN_STATE_QUEUED


def test_a_new_priority_changes_the_order_at_once(daemon, make_spec):
    long = daemon.client.start(make_spec("steps=100000"))
    long.wait(step=1)
    first, second = (daemon.client.start(make_spec()) for _ in range(2))

    lowered = daemon.cli("priority", first.id, "-5")

    assert "Place 2 in the queue" in lowered.stdout
    assert second.status().queue.place == 1
    long.cancel()
    assert second.wait().end_time.ToNanoseconds() < first.wait().end_time.ToNanoseconds()


@pytest.mark.slow
def test_a_drain_saves_everything_outlasts_a_restart_and_ends_with_the_same_bits(own_daemon, make_spec):
    daemon = own_daemon
    (ended := daemon.client.start(make_spec("validation.prompts=a fox"), id="ended")).wait()
    run = daemon.client.start(make_spec("steps=100000", "checkpoint.every=0"))
    run.wait(step=3)

    drained = daemon.cli("drain", "--reason", "new driver")

    saved = run.status()
    assert (drained.returncode, daemon.jobs("train")) == (0, [])
    assert (saved.state, saved.device, saved.checkpoints[-1].step) == (RUN_STATE_QUEUED, "", saved.step)
    before = {key: value for key, value in daemon.metrics().items() if "ended" in key}
    daemon.process.kill()
    daemon.process.wait()
    daemon.start()
    late = daemon.client.start(make_spec())
    assert "drained (new driver)" in eventually(lambda: late.status().queue.reason)
    assert (run.status().attempt, daemon.metrics()["tunerd_drained",]) == (saved.attempt, 1)
    after = daemon.metrics()
    assert before.keys() <= after.keys()
    assert after["tunerd_loss", "ended"] == ended.status().last_step.loss
    assert after["tunerd_run_state", "ended", "succeeded"] == 1

    daemon.client.drain(undo=True)
    run.wait(step=saved.step + 1)
    steps = end_soon(run)

    assert daemon.weights(run) == daemon.weights(daemon.client.start(make_spec(f"steps={steps}")))
    assert not events_of(run, "warning")
