"""The encoders, the step, checkpoints and validation on a device other than the host, without a GPU."""

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import _disable_current_modes

from tests.support.pretend_device import DEVICE, PretendDevice
from tests.support.steps import prepare_run
from tunerd_proto.internal.job_pb2 import Encode
from tunerd_trainer.engine.step import optimizer_step
from tunerd_trainer.hardware.placement import HOST
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.run.stages import encode

# torch's fused AdamW asks for a real device by name.
SETTINGS = (
    "optimizer.name=adamw-bf16",
    "validation.prompts=a fox",
    "checkpoint.every=2",
    "batch_size=3",
    "microbatch_size=2",
)
# diffusers' code for these denoisers makes tensors on the host or reads a mask's values, at each call.
WAITING_DENOISERS = ("chroma", "z-image", "qwen-image", "qwen-image-edit", "qwen-image-edit-plus", "qwen-image-2.1")


def waits_of(device, family):
    return [file for file in device.waits if family not in WAITING_DENOISERS or "diffusers" not in file.parts]


@pytest.fixture
def moved(monkeypatch):
    """Gives a run the pretend device."""
    load = BaseModel.load

    def load_then_move(self, part, dtype, device):  # Loaders take `meta` to mean "read nothing".
        with _disable_current_modes():
            loaded = load(self, part, dtype, HOST)
        return loaded.to(device) if isinstance(loaded, torch.nn.Module) else loaded

    def move(prepared, **changes):
        monkeypatch.setattr(BaseModel, "load", load_then_move)  # Not before, since the dry run is truly on `meta`.
        return prepared.changed(device=str(DEVICE), **changes)

    monkeypatch.setattr("tunerd_trainer.data.cache_filler.release_memory", lambda device: None)
    monkeypatch.setattr("tunerd_trainer.run.class_images.release_memory", lambda device: None)
    monkeypatch.setattr("tunerd_trainer.run.validation.evaluator.release_memory", lambda device: None)
    return move


def test_the_pretend_device_catches_a_stray_tensor_and_a_wait():
    with PretendDevice() as device:
        placed = torch.ones(2, device=DEVICE)
        with pytest.raises(RuntimeError, match="mixes the device with a CPU tensor"):
            placed + torch.ones(2)
        assert (placed.sum().item(), len(device.waits)) == (2, 1)


@pytest.mark.parametrize(("method", "cache"), [("lora", "cold"), pytest.param("full", "warm", marks=pytest.mark.slow)])
@pytest.mark.full_unless(family=["flux"])
def test_a_run_and_its_resume_keep_every_tensor_in_its_place(
    family, method, cache, moved, make_spec, other_images, tmp_path
):
    events = []
    on_host = prepare_run(
        make_spec(*SETTINGS, f"method={method}", f"validation.datasets=[{other_images}]", family=family),
        tmp_path,
        on_event=events.append,
    )
    on_host.train()
    last = on_host.folder.checkpoint(4)
    expected = load_file(last.rename(tmp_path / "expected") / "weights.safetensors")
    prepared = moved(on_host, cache_folder=str(tmp_path / "cold") if cache == "cold" else None)
    events.clear()

    with PretendDevice() as device:
        encode(prepared.job, Encode(from_step=0, prompts=["a fox"]), prepared.reporter)
        prepared.train()

    assert device.operations > 1000
    assert not [event.warning for event in events if event.HasField("warning")]
    assert [event.step for event in events if event.HasField("validation")] == [4]
    assert any(event.progress.phase == "encode images" for event in events) == (cache == "cold")
    ours, theirs = (
        torch.cat([each.flatten() for each in side.values()])
        for side in (load_file(last / "weights.safetensors"), expected)
    )
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.full_unless(family=["flux", "sd"])
def test_a_step_waits_for_the_device_once(family, moved, make_spec, tmp_path):
    prepared = moved(prepare_run(make_spec(*SETTINGS, "gradient_checkpointing=always", family=family), tmp_path))
    batch = prepared.batch()

    with PretendDevice() as device:
        state = prepared.load_state()
        device.waits.clear()
        optimizer_step(state, batch, 1e-3)

    assert len(batch) > 1
    assert len(waits_of(device, family)) == 1


@pytest.mark.parametrize("quantization", ["none", "int8-w8a8"])
@pytest.mark.parametrize("family", [name for name, facts in FAMILIES.items() if facts.transformer_blocks])
@pytest.mark.full_unless(family=["flux"])
def test_offloaded_blocks_change_no_bit_and_add_no_wait(family, quantization, moved, make_spec, tmp_path):
    settings = (f"model.quantization={quantization}", "gradient_checkpointing=1")
    prepared = moved(prepare_run(make_spec(*SETTINGS, *settings, family=family), tmp_path))
    batch, results = prepared.batch(), {}

    for prepared.spec.model.offload in (False, True):
        with PretendDevice() as device:
            state = prepared.load_state()
            device.waits.clear()
            results[prepared.spec.model.offload] = [optimizer_step(state, batch, 1e-3).gradient_norm for _ in range(2)]
            assert len(waits_of(device, family)) == 2

    assert results[True] == results[False]
    assert state.modules.offloader.offloaded


@pytest.mark.parametrize(("family", "method"), [("flux", "lokr"), ("sdxl", "lora"), ("sd3", "dora"), ("sd", "lokr")])
@pytest.mark.full_unless(family=["flux"])
def test_the_recipes_keep_every_tensor_in_its_place_with_offloaded_blocks(
    family, method, moved, images, make_spec, tmp_path
):
    classes = "{generate: 1, caption: a fox, prior_preservation: 1, prior_target: base}"
    datasets = f"datasets=[{{path: {images}, resolution: 32, masks: {images}, shuffle_tags: true}}, {classes}]"
    recipes = (datasets, f"method={method}", "lora.text_encoders=true", "optimizer.name=adamw-schedule-free", "steps=2")
    on_host = prepare_run(make_spec(*SETTINGS, *recipes, family=family), tmp_path)
    on_host.train()
    last = on_host.folder.checkpoint(2)
    expected = load_file(last.rename(tmp_path / "expected") / "weights.safetensors")
    prepared = moved(on_host, cache_folder=str(tmp_path / "cold"))
    prepared.spec.model.offload = True

    with PretendDevice():
        encode(prepared.job, Encode(from_step=0, prompts=["a fox"]), prepared.reporter)
        prepared.train()

    ours = load_file(last / "weights.safetensors")
    assert torch.cat([(ours[name] - each).flatten() for name, each in expected.items()]).abs().mean() < 1e-5
