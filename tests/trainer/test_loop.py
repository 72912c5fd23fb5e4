"""The loop and its checkpoints, through the library."""

import json

import pytest

from tunerd_proto.v1.run_pb2 import Validation
from tunerd_trainer.library import train
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.training import checkpoints, loop, validation

SETTINGS = ("steps=7", "checkpoint.every=2", "optimizer.schedule=cosine", "optimizer.warmup_steps=2")


def last_state(folder):
    return {path.name: path.read_bytes() for path in (folder / "checkpoints" / "step-000007").glob("*.safetensors")}


def interrupt(spec, folder, step):
    def on_event(event):
        if event.HasField("step_done") and event.step == step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(spec, folder, on_event=on_event)


def warnings_of(events):
    return [event.warning for event in events if event.HasField("warning")]


@pytest.mark.parametrize("settings", [("method=lora",), ("method=full",), ("precision=fp16",)], ids=str)
def test_a_resumed_run_ends_on_the_same_bits(family, settings, make_spec, tmp_path):
    spec, events = make_spec(*SETTINGS, *settings, family=family), []
    train(spec, tmp_path / "whole")
    interrupt(spec, tmp_path / "broken", 5)

    train(spec, tmp_path / "broken", on_event=events.append)

    assert [event.step for event in events if event.HasField("step_done")] == [5, 6, 7]
    assert last_state(tmp_path / "broken") == last_state(tmp_path / "whole") != {}
    assert sorted(path.name for path in (tmp_path / "whole" / "checkpoints").iterdir()) == [
        f"step-00000{n}" for n in (4, 6, 7)
    ]


@pytest.mark.parametrize("name", ["weights.safetensors", "optimizer.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(name, make_spec, tmp_path):
    spec, events = make_spec(*SETTINGS), []
    train(spec, tmp_path / "whole")
    interrupt(spec, tmp_path / "broken", 5)
    path = tmp_path / "broken" / "checkpoints" / "step-000004" / name
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)

    train(spec, tmp_path / "broken", on_event=events.append)

    assert [warning.code for warning in warnings_of(events)] == ["CHECKPOINT_DAMAGED"]
    assert last_state(tmp_path / "broken") == last_state(tmp_path / "whole")


def test_a_checkpoint_describes_itself_and_a_newer_format_is_refused(make_spec, tmp_path):
    spec = make_spec(*SETTINGS)
    interrupt(spec, tmp_path, 3)
    path = tmp_path / "checkpoints" / "step-000002" / "checkpoint.json"
    record = json.loads(path.read_text())
    assert record["recipe"]["spec"]["lora"]["rank"] == 16
    assert record["recipe"]["journal"]["changes"][0]["revision"]["images"] == 7
    path.write_text(json.dumps(record | {"format_version": 2}))

    with pytest.raises(ProblemError, match="has format 2, and this tunerd reads up to 1"):
        train(spec, tmp_path)


def test_failed_validations_and_checkpoints_neither_end_nor_change_a_run(make_spec, tmp_path, monkeypatch):
    train(make_spec(*SETTINGS), tmp_path / "plain")
    write, events = checkpoints.write_checkpoint, []

    def write_only_the_last(path, step, *arguments):
        if step < 7:
            raise OSError(28, "No space left on device")
        write(path, step, *arguments)

    monkeypatch.setattr(checkpoints, "write_checkpoint", write_only_the_last)
    monkeypatch.setattr(loop, "validate", lambda context, denoiser, step, draw: 1 / 0 if step else Validation())

    train(
        make_spec(*SETTINGS, "validation.prompts=a fox", "validation.every=3"),
        tmp_path / "faulty",
        on_event=events.append,
    )

    assert (
        sorted(warning.code for warning in warnings_of(events)) == ["CHECKPOINT_FAILED"] * 3 + ["VALIDATION_FAILED"] * 3
    )
    assert last_state(tmp_path / "faulty") == last_state(tmp_path / "plain")


def test_validation_that_cannot_work_fails_before_the_first_step(make_spec, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "size_for", lambda *arguments: 1 / 0)
    events = []

    with pytest.raises(ProblemError, match="Validation does not work: ZeroDivisionError"):
        train(make_spec("validation.prompts=a fox"), tmp_path, on_event=events.append)

    assert not any(event.HasField("step_done") for event in events)


def test_a_run_that_diverges_fails_and_exports_nothing(make_spec, tmp_path):
    with pytest.raises(ProblemError, match="not finite in 5 steps in a row"):
        train(make_spec("method=full", "steps=50", "optimizer.learning_rate=1e30"), tmp_path)

    assert not (tmp_path / "exports").exists()


def test_resuming_with_another_spec_is_refused_by_name(make_spec, tmp_path):
    interrupt(make_spec(*SETTINGS), tmp_path, 3)

    with pytest.raises(ProblemError, match="differs in: optimizer"):
        train(make_spec(*SETTINGS, "optimizer.learning_rate=0.5"), tmp_path)
