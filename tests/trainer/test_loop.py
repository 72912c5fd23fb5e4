"""The loop and its checkpoints, through the library."""

import hashlib
import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support.problems import warnings_of
from tests.support.resuming import interrupt, last_state
from tests.support.steps import prepare_run
from tunerd_proto.v1.run_pb2 import Validation
from tunerd_trainer.core.tensor_files import TYPE_NAMES, write_tensors
from tunerd_trainer.library import train
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.run.checkpoints import writer as checkpoint_writer
from tunerd_trainer.run.checkpoints.snapshot import Snapshot
from tunerd_trainer.run.validation.validator import Validator

SETTINGS = ("steps=7", "checkpoint.every=2", "optimizer.schedule=cosine", "optimizer.warmup_steps=2")


@pytest.mark.parametrize("settings", [("method=lora",), ("method=full", "precision=fp16")], ids=str)
@pytest.mark.full_unless(family=["sd3", "sd"])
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
    write, events = checkpoint_writer.write_checkpoint, []

    def write_only_the_last(path, step, *arguments):
        if step < 7:
            raise OSError(5, "Input/output error")
        write(path, step, *arguments)

    monkeypatch.setattr(checkpoint_writer, "write_checkpoint", write_only_the_last)
    monkeypatch.setattr(Validator, "validate", lambda self, modules, step, *rest: 1 / 0 if step else Validation())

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
    monkeypatch.setattr(Validator, "_generate", lambda *arguments: 1 / 0)
    events = []

    with pytest.raises(ProblemError, match="Validation failed before the first step: ZeroDivisionError"):
        train(make_spec("validation.prompts=a fox"), tmp_path, on_event=events.append)

    assert not any(event.HasField("step_done") for event in events)


def test_a_run_that_diverges_fails_and_exports_nothing(make_spec, tmp_path):
    with pytest.raises(ProblemError, match="not finite in 5 steps in a row"):
        train(make_spec("method=full", "steps=50", "optimizer.learning_rate=1e30"), tmp_path)

    assert not (tmp_path / "exports").exists()


def test_resuming_with_another_spec_is_refused_by_name(make_spec, tmp_path):
    interrupt(make_spec(*SETTINGS), tmp_path, 3)

    with pytest.raises(ProblemError, match=r"differs in: optimizer\.weight_decay"):
        train(make_spec(*SETTINGS, "optimizer.weight_decay=0.5"), tmp_path)


def test_the_held_out_loss_is_the_same_question_at_every_step_and_the_best_checkpoint_stays(
    make_spec, other_images, tmp_path
):
    settings = (
        "method=full",
        "steps=60",
        "optimizer.learning_rate=3e-2",
        "checkpoint={every: 5, keep: 1}",
        "validation.every=5",
    )
    spec, events = make_spec(*settings, f"validation.datasets=[{other_images}]"), []

    train(spec, tmp_path / "run", on_event=events.append)
    train(
        make_spec(*settings, f"validation.datasets=[{other_images}]", "seed=1", "batch_size=3", "steps=1"),
        tmp_path / "other",
        on_event=events.append,
    )

    *ours, first_again, _ = (event.validation for event in events if event.HasField("validation"))
    best = min(ours[1:], key=lambda validation: validation.loss)
    assert first_again.loss == pytest.approx(ours[0].loss, rel=1e-5)
    assert best.loss < ours[0].loss
    kept = {path.name for path in (tmp_path / "run" / "checkpoints").iterdir()}
    assert kept == {f"step-{step:06d}" for step in (best.step, 60)}


def test_a_checkpoint_with_a_lower_loss_outlives_newer_ones(make_spec, other_images, tmp_path, monkeypatch):
    losses = iter([9, 5, 3, 4, 6, 7, 8, 8])
    monkeypatch.setattr(Validator, "held_out_loss", lambda *arguments: next(losses))

    train(
        make_spec(
            "steps=7", "checkpoint={every: 3, keep: 2}", "validation.every=1", f"validation.datasets=[{other_images}]"
        ),
        tmp_path,
    )

    assert sorted(path.name[-1] for path in (tmp_path / "checkpoints").iterdir()) == ["2", "6", "7"]


def test_a_validation_that_was_cut_short_is_done_when_asked(make_spec, tmp_path):
    spec, events = make_spec(*SETTINGS, "validation.prompts=a fox", "validation.every=4"), []
    interrupt(spec, tmp_path, 5)
    prepared = prepare_run(spec, tmp_path, on_event=events.append)

    prepared.changed(train={"validate_if_due": True}).train()

    assert [event.step for event in events if event.HasField("validation")] == [4, 7]


def test_held_out_images_are_never_trained_on(make_spec, other_images, tmp_path):
    train(make_spec(*SETTINGS), tmp_path / "plain")

    train(make_spec(*SETTINGS, f"validation.datasets=[{other_images}]", "validation.every=2"), tmp_path / "measured")

    assert last_state(tmp_path / "measured") == last_state(tmp_path / "plain")


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit-bnb"])
def test_a_checkpoint_that_the_host_cannot_hold_is_streamed_to_the_same_bytes(
    optimizer, make_spec, tmp_path, monkeypatch
):
    spec = make_spec(*SETTINGS, "method=full", f"optimizer.name={optimizer}")
    train(spec, tmp_path / "copied")
    monkeypatch.setattr(checkpoint_writer, "host_has_room", lambda size: False)
    prepare_run(spec, tmp_path / "streamed")  # The probe copies its miniature.
    monkeypatch.delattr(Snapshot, "copied")

    train(spec, tmp_path / "streamed")

    for name in (
        f"checkpoints/step-00000{step}/{part}.safetensors" for step in "467" for part in ("weights", "optimizer")
    ):
        assert (tmp_path / "streamed" / name).read_bytes() == (tmp_path / "copied" / name).read_bytes()


def test_the_safetensors_library_reads_every_kind_of_tensor_that_we_write(tmp_path):
    tensors = {f"{dtype} é": torch.arange(15).reshape(3, 5).to(dtype) for dtype in TYPE_NAMES}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3), "turned": torch.rand(2, 3).T}

    digest = write_tensors(tmp_path / "file", tensors, lambda key, tensor: tensor)

    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)
    assert digest == hashlib.sha256((tmp_path / "file").read_bytes()).hexdigest()


def test_the_library_says_how_to_start_several_processes(make_spec, tmp_path):
    with pytest.raises(ProblemError, match="torchrun --nproc-per-node 2"):
        train(make_spec("processes=2"), tmp_path)
