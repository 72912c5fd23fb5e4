"""Updates, held pauses, priorities, and runs that begin at another's checkpoint."""

import signal
from itertools import takewhile

import grpc
import pytest
from safetensors.torch import load_file

from tests.support.daemon import events_of, eventually, first_event
from tests.support.data import write_images
from tunerd import FailedError, RefusedError, load_spec
from tunerd_proto.v1 import run_pb2
from tunerd_proto.v1.service_pb2 import PauseRunRequest
from tunerd_proto.v1.service_pb2_grpc import TunerServiceStub

ENDLESS = "steps=1000000"


def refusal_of(action):
    with pytest.raises(RefusedError) as raised:
        action()
    return raised.value.problems


def test_updates_hold_from_their_steps(daemon, make_spec):
    run = daemon.client.start(make_spec("steps=6", "optimizer.schedule=linear", "checkpoint.every=0"), paused=True)

    run.update({"optimizer.learning_rate": 0.5}, at_step=2)
    run.update(["steps=10", "checkpoint={every: 4, keep: 9}"], at_step=4)
    run.update({"validation": {"prompts": ["an owl"], "every": 3}}, at_step=5).wait(applied=False)
    assert [(change.state, change.step) for change in run.status().changes] == [
        (run_pb2.OPERATION_STATE_SCHEDULED, step) for step in (2, 4, 5)
    ]
    run.resume()

    finished = run.wait()
    peaks, lengths = [1e-3] * 2 + [0.5] * 8, [6] * 4 + [10] * 6
    rates = [peak * (1 - step / length) for step, (peak, length) in enumerate(zip(peaks, lengths, strict=True))]
    rates[4] = (rates[3] + rates[4]) / 2  # The one step of the rewarm.
    assert [event.step_done.learning_rate for event in events_of(run, "step_done")] == pytest.approx(rates)
    assert [checkpoint.step for checkpoint in finished.checkpoints] == [8, 10]
    assert [event.step for event in events_of(run, "validation")] == [6, 9, 10]
    assert {change.state for change in finished.changes} == {run_pb2.OPERATION_STATE_SUCCEEDED}
    assert (finished.spec.steps, run.spec_at(3).steps, run.spec_at(3).optimizer.learning_rate) == (10, 6, 0.5)


def test_live_updates_and_a_kill_give_the_bits_of_the_same_updates_scheduled(daemon, make_spec, images, tmp_path):
    many = write_images(tmp_path, [(32, 32)] * 40, seed=21)
    spec = make_spec(
        ENDLESS, f"datasets=[{{path: {images}, resolution: 32}}, {{path: {many}, resolution: 32, weight: 0}}]"
    )
    live = daemon.client.start(spec)
    live.wait(step=2)
    updates = [{"optimizer.learning_rate": 0.01}, {"datasets[1].weight": 3}]
    steps = [live.update(update).wait().step for update in updates]
    updates.append({"steps": live.pause(hold=True).step + 30})
    steps.append(live.update(updates[-1]).wait(applied=False).step)

    daemon.jobs("train")[0].kill()
    eventually(lambda: not live.status().device)
    live.resume()

    twin = daemon.client.start(spec, paused=True)
    for update, step in zip(updates, steps, strict=True):
        twin.update(update, at_step=step)
    twin.resume()
    assert daemon.weights(live) == daemon.weights(twin)
    assert [revision.samples for revision in live.status().revisions] == [7, 53]
    assert [event.warning.code for event in events_of(live, "warning")] == ["WORKER_DIED"]


def test_a_longer_run_gets_the_samples_that_it_now_reaches_and_a_shorter_one_ends(daemon, make_spec, tmp_path):
    data = write_images(tmp_path, [(32, 32)] * 30, seed=22)
    run = daemon.client.start(make_spec(f"datasets[0].path={data}", "steps=3"), paused=True)
    blocker = run.swap(
        [{"path": write_images(tmp_path.with_name(f"{tmp_path.name}-b"), [(32, 32)] * 200, seed=23)}], at_step=2
    )
    preparer = eventually(lambda: daemon.jobs("encode"))[0]
    preparer.send_signal(signal.SIGSTOP)
    run.resume()
    run.wait(step=2)

    assert run.update({"optimizer.learning_rate": 0.1}).wait(applied=False).step == 2  # It does not wait for the swap.
    longer = run.update({"steps": 1000000}, at_step=2)
    preparer.send_signal(signal.SIGCONT)

    blocker.wait()
    longer.wait()
    run.wait(step=20)
    end = run.pause(hold=True).step
    run.update({"steps": end}).wait(applied=False)
    run.resume()
    assert (run.wait().step, run.status().attempt) == (end, 1)
    assert not events_of(run, "warning")


def test_what_cannot_change_is_refused_by_name(daemon, make_spec):
    run = daemon.client.start(make_spec(ENDLESS))
    run.wait(step=5)

    frozen = refusal_of(lambda: run.update(["batch_size=4", "lora.rank=2", "datasets[0].path=x", "steps=9"]))

    assert [(each.code, each.field) for each in frozen] == [
        ("CANNOT_CHANGE", key) for key in ("batch_size", "lora.rank", "datasets.0.path")
    ]
    for changes, at_step, code in [
        ({"optimizer.learning_rate": -1}, None, "OUT_OF_RANGE"),
        ({"datasets[1].weight": 1}, None, "OUT_OF_RANGE"),
        ({"datasets[0].weight": 0}, None, "OUT_OF_RANGE"),
        ({"validation.resolution": "33x33"}, None, "RESOLUTION"),
        ({"steps": 2}, None, "STEP_PASSED"),
        ({"checkpoint.keep": 1}, 1, "STEP_PASSED"),
        ({}, None, "REQUIRED"),
    ]:
        assert refusal_of(lambda changes=changes, at_step=at_step: run.update(changes, at_step=at_step))[0].code == code
    assert not run.status().changes


def test_a_change_that_the_run_never_reaches_fails(daemon, make_spec):
    run = daemon.client.start(make_spec("steps=9"), paused=True)
    late = run.update({"checkpoint.keep": 1}, at_step=8)
    late.wait(applied=False)
    run.update({"steps": 3}, at_step=0)

    run.resume()

    assert run.wait().step == 3
    with pytest.raises(FailedError, match="reached its last step before"):
        late.wait()


def test_a_held_run_keeps_its_worker_and_device_until_a_plain_pause(daemon, make_spec):
    run = daemon.client.start(make_spec(ENDLESS))
    run.wait(step=2)
    queued = daemon.client.start(make_spec())

    held = run.pause(hold=True)

    assert (held.state, bool(held.device)) == (run_pb2.RUN_STATE_PAUSED, True)
    assert run.validate(["a new prompt"]).step == run.checkpoint().step == held.step
    assert run.resume().state == run_pb2.RUN_STATE_RUNNING
    assert run.wait(step=held.step + 2).attempt == 1
    run.pause(hold=True)
    assert queued.status().state == run_pb2.RUN_STATE_QUEUED
    assert not run.pause().device
    queued.wait()
    assert run.validate(["while paused"]).step == run.status().step


def test_a_higher_priority_goes_first(daemon, make_spec):
    first = daemon.client.start(make_spec(ENDLESS))
    runs = {priority: daemon.client.start(make_spec(), priority=priority) for priority in (0, -1, 5)}

    first.cancel()

    assert sorted(runs, key=lambda priority: runs[priority].wait().end_time.ToNanoseconds()) == [5, 0, -1]


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_base_models_images_are_those_of_step_0(method, daemon, make_spec):
    run = daemon.client.start(make_spec(f"method={method}", "validation.prompts=a fox", "optimizer.learning_rate=0.05"))
    first, last = (event.validation.images[0].artifact for event in events_of(run, "validation"))

    base = run.validate(base=True)

    assert base.step == 0
    assert base.images[0].artifact.sha256 == first.sha256 != last.sha256
    assert run.status().last_validation.step == 4


@pytest.mark.parametrize("method", ["lora", "dora"])
def test_a_loaded_run_shows_its_base_by_switching_its_adapter_off_and_trains_on_unchanged(method, daemon, make_spec):
    settings = (f"method={method}", "validation.prompts=a fox", "optimizer.learning_rate=0.05")
    run = daemon.client.start(make_spec(*settings, ENDLESS))
    run.wait(step=2)
    length = f"steps={run.pause(hold=True).step + 3}"

    base, trained = (run.validate(base=each).images[0].artifact.sha256 for each in (True, False))
    run.update([length]).wait(applied=False)
    run.resume()

    assert daemon.weights(run) == daemon.weights(daemon.client.start(make_spec(*settings, length)))
    assert run.validate(base=True).images[0].artifact.sha256 == base != trained  # This one loads the base afresh.


def test_a_run_from_a_checkpoint_goes_on_as_its_parent_did_and_outlives_it(daemon, make_spec, other_images):
    parent = daemon.client.start(make_spec("steps=12", "checkpoint.every=4"), paused=True)
    parent.swap([{"path": other_images}], at_step=3)
    parent.update({"optimizer.learning_rate": 0.01}, at_step=2)
    parent.resume()
    expected = daemon.weights(parent)

    child = daemon.client.start(parent.spec_at(8), origin=(parent.id, 8), paused=True)
    parent.delete()
    child.resume()

    assert daemon.weights(child) == expected
    assert first_event(child, "step_done").step == 9


def test_a_run_from_a_checkpoint_takes_other_settings_but_not_another_adapter(
    daemon, make_spec, other_images, tmp_path
):
    parent = daemon.client.start(make_spec())
    parent.wait()

    def start(*overrides, step=4):
        return daemon.client.start(load_spec(make_spec("steps=5"), overrides), origin=(parent.id, step))

    child = start(
        "optimizer={name: lion, learning_rate: 1e-5, weight_decay: 0}",
        f"datasets[0].path={other_images}",
        "batch_size=3",
    )

    assert child.wait().revisions[0].first_step == 4
    before, after = (load_file(run.download(tmp_path / run.id)[0]) for run in (parent, child))
    assert max((after[name] - before[name]).abs().max() for name in before) == pytest.approx(
        1e-5, rel=0.01
    )  # One step of Lion.
    assert any("starts afresh" in event.notice for event in events_of(child, "notice"))
    assert refusal_of(lambda: start("lora={rank: 2, alpha: 16}"))[0].field == "lora.rank"
    assert refusal_of(lambda: start("steps=4"))[0].code == "LENGTH"
    assert refusal_of(lambda: start(step=3))[0].code == "NO_CHECKPOINT"


def test_pending_weights_never_bring_back_the_data_of_before_a_swap(daemon, make_spec, other_images):
    run = daemon.client.start(make_spec("steps=8"), paused=True)
    remix = run.update({"datasets[0].repeats": 2}, at_step=5)
    remix.wait(applied=False)

    run.swap([{"path": other_images}], at_step=2)
    run.resume()

    assert run.wait().spec.datasets[0].path == str(other_images)
    with pytest.raises(FailedError, match="are for datasets that change"):
        remix.wait()


def test_a_run_from_a_checkpoint_counts_its_parents_epochs(daemon, make_spec, tmp_path):
    parent = daemon.client.start(make_spec("steps=null", "epochs=2", "checkpoint.every=4"), paused=True)
    parent.swap([{"path": write_images(tmp_path, [(32, 32)] * 3)}], at_step=2)
    parent.resume()
    expected = daemon.weights(parent)

    assert daemon.weights(daemon.client.start(parent.spec_at(4), origin=(parent.id, 4))) == expected


def test_a_resume_during_the_pause_of_a_held_run_is_kept(daemon, make_spec):
    run = daemon.client.start(make_spec(ENDLESS))
    run.wait(step=1)
    run.pause(hold=True)
    with grpc.insecure_channel(daemon.address) as channel:
        pause = TunerServiceStub(channel).PauseRun(PauseRunRequest(run_id=run.id))

    resumed = run.resume()

    daemon.client.operation(pause.id).wait()
    run.wait(step=resumed.step + 1)
    states = [
        event.state
        for event in takewhile(lambda event: not event.HasField("step_done"), run.watch(after=resumed.last_sequence))
    ]
    assert run_pb2.RUN_STATE_PAUSED not in states


def test_a_new_negative_prompt_and_prompt_library_are_encoded_and_used(daemon, make_spec):
    run = daemon.client.start(make_spec("validation.prompts=a fox", "validation.every=2"), paused=True)
    changes = {"negative_prompt": "an owl that is new", "prompt_library": {"bird": "a new owl"}, "images_per_prompt": 2}

    run.update({"validation": changes}, at_step=3)
    run.resume()
    run.wait()

    assert [len(event.validation.images) for event in events_of(run, "validation")] == [1, 1, 4]
    assert [image.prompt for image in run.validate().images] == ["a fox"] * 2 + ["a new owl"] * 2
