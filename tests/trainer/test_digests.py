import hashlib
import shutil

import pytest

from tests.support.steps import prepare_run
from tunerd_trainer.models import pinning
from tunerd_trainer.storage.allowed import ANYWHERE

WEIGHTS = "vae/diffusion_pytorch_model.safetensors"


@pytest.fixture
def model(models, tmp_path):
    return shutil.copytree(models["sd"], tmp_path / "model")


@pytest.fixture
def hashed(model, make_spec, tmp_path):
    """Prepares a run in a new folder. Gives how many files it hashed, and its recipe."""

    def hashed(output, cache=None):
        events = []
        spec = make_spec(f"model.path={model}", family="sd")
        recipe = prepare_run(spec, tmp_path / output, cache=cache, on_event=events.append).recipe
        counts = (event.progress.total for event in events if event.progress.phase == "hash model files")
        return max(counts, default=0), recipe

    return hashed


def test_a_new_output_hashes_only_the_files_that_have_changed(hashed, model, models):
    (first, recipe), (second, _) = hashed("first"), hashed("second")
    shutil.copyfile(models["sdxl"] / WEIGHTS, model / WEIGHTS)

    third, changed = hashed("third")

    assert (first, second, third) == (len(recipe.model.files), 0, 1)
    assert recipe.model.files[WEIGHTS] != changed.model.files[WEIGHTS]
    assert changed.model.files[WEIGHTS] == hashlib.sha256((model / WEIGHTS).read_bytes()).hexdigest()


def test_with_no_room_in_the_hubs_folder_the_cache_remembers(hashed, model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", "/proc/absent")

    counts = [hashed(output, tmp_path / "cache")[0] for output in ("first", "second")]
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))

    assert counts[0] > counts[1] == hashed("third", tmp_path / "cache")[0] == 0


def test_a_model_is_not_quick_to_pin_while_much_of_it_must_be_hashed_or_fetched(hashed, model, tmp_path, monkeypatch):
    monkeypatch.setattr(pinning, "QUICKLY_HASHED_BYTES", 1000)
    _, recipe = hashed("run")
    answers = [pinning.is_quick_to_pin(recipe, tmp_path, ANYWHERE)]

    for change in ((model / WEIGHTS).touch, (model / WEIGHTS).unlink):
        change()
        answers.append(pinning.is_quick_to_pin(recipe, tmp_path, ANYWHERE))

    assert answers == [True, False, False]
