import json

import pytest

from tests.support.data import write_images
from tunerd import RefusedError
from tunerd.importing.onetrainer import import_onetrainer
from tunerd.importing.translation import UNSUPPORTED

CONFIG = {
    "__version": 11,
    "model_type": "STABLE_DIFFUSION_XL_10_BASE",
    "base_model_name": "acme/base",
    "training_method": "LORA",
    "layer_filter": "attn2,ff",
    "resolution": "768",
    "epochs": 10,
    "batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-4,
    "learning_rate_scaler": "BOTH",
    "masked_training": True,
    "text_encoder": {"learning_rate": 2e-5, "stop_training_after_unit": "NEVER"},
    "text_encoder_layer_skip": 1,
    "optimizer": {"optimizer": "ADAMW_8BIT", "beta1": 0.8, "beta2": 0.9, "amsgrad": True},
    "optimizer_defaults": {"LION": {"beta1": 0.9}},
    "sample_after": 2,
    "sample_after_unit": "EPOCH",
    "secrets": {"huggingface_token": "hunter2"},
}
CONCEPTS = [
    {"path": "C:/Users/me/photos", "balancing": 4.0, "text": {"enable_tag_shuffling": True}, "loss_weight": 0.5},
    {"path": "gone", "enabled": False, "image": {"enable_random_flip": True}},
]
SAMPLES = [{"prompt": "a fox", "width": 768, "height": 768, "cfg_scale": 5.0, "noise_scheduler": "EULER"}]


@pytest.fixture
def imported(tmp_path):
    """The files are where OneTrainer's interface saves them."""

    def imported(concepts=CONCEPTS, **changes):
        write_images(tmp_path / "photos", [(32, 32)] * 3)
        files = {"configs/fox": CONFIG | changes, "concepts/concepts": concepts, "samples/samples": SAMPLES}
        for name, content in files.items():
            (file := tmp_path / f"training_{name}.json").parent.mkdir(exist_ok=True)
            file.write_text(json.dumps(content))
        return import_onetrainer(tmp_path / "training_configs" / "fox.json")

    return imported


def names_in(value, name=""):
    if isinstance(value, dict):
        return [each for key, inner in value.items() for each in names_in(inner, f"{name}.{key}".lstrip("."))]
    if isinstance(value, list):
        return [each for index, inner in enumerate(value) for each in names_in(inner, f"{name}[{index}]")]
    return [name]


def test_a_saved_config_gives_the_same_run(imported, tmp_path):
    translation = imported()

    spec = translation.spec()
    (dataset,) = spec.datasets
    assert not translation.losses()
    assert (dataset.path, dataset.repeats, dataset.resolution) == (str(tmp_path / "photos"), 4, "768")
    assert (dataset.keep_tags, dataset.unmasked_weight, dataset.crop, dataset.caption_per_line) == (
        1,
        0.1,
        "random",
        True,
    )
    assert (spec.batch_size, spec.epochs, spec.validation.every, spec.optimizer.warmup_steps) == (4, 10, 6, 100)
    assert (spec.optimizer.learning_rate, spec.lora.text_learning_rate) == (2e-4, 4e-5)  # Times the batch's root.
    assert (spec.lora.rank, spec.lora.alpha, spec.model.clip_skip, spec.precision) == (16, 1, 3, "fp16")
    assert {target.partition(".")[0] for target in spec.lora.targets} == {"attn2", "ff"}


def test_no_setting_vanishes_and_no_secret_is_printed(imported):
    translation = imported()

    kinds = {(note.setting.partition(" = ")[0], note.kind) for note in translation.notes}
    assert set(names_in(CONFIG | {"concepts": CONCEPTS, "samples": SAMPLES})) <= {name for name, _ in kinds}
    assert {("optimizer.amsgrad", UNSUPPORTED), ("concepts[0].loss_weight", UNSUPPORTED)} <= kinds
    assert "hunter2" not in translation.as_yaml()


def test_a_flow_model_keeps_onetrainers_times_and_its_older_names(imported):
    changes = {"timestep_distribution": "LOGIT_NORMAL", "noising_weight": 0.5, "prior": {"weight_dtype": "NFLOAT_4"}}

    spec = imported(model_type="CHROMA_1", layer_filter="attn", **changes).spec()

    assert (spec.objective.shift, spec.objective.logit_std, spec.model.quantization) == ("1", 1.5, "nf4-bnb")
    assert not spec.lora.text_encoders


@pytest.mark.parametrize(("changes", "norm"), [({}, 1), ({"clip_grad_norm": None}, 0), ({"clip_grad_norm": 0.5}, 0.5)])
def test_the_gradient_is_clipped_unless_the_field_is_empty(changes, norm, imported):
    assert imported(**changes).spec().optimizer.max_grad_norm == norm


def test_masks_beside_the_images_are_used_only_in_masked_training(imported):
    (dataset,) = imported(masked_training=False).spec().datasets

    assert (dataset.HasField("sidecar_masks"), dataset.sidecar_masks) == (True, False)


@pytest.mark.parametrize(
    ("changes", "override"),
    [
        ({"concepts": []}, "datasets.0.path=photos"),
        ({"concepts": [{"path": "gone"}]}, "datasets.0.path=photos"),
        ({"training_method": "EMBEDDING"}, "method=lora"),
        ({"model_type": "SANA", "layer_filter": ""}, "model.path=acme/other"),
    ],
)
def test_what_is_lost_is_made_up_for_by_the_suggested_key(changes, override, imported):
    translation = imported(**changes)

    (problem,) = translation.losses()

    assert f"--set {override.partition('=')[0]}=" in problem.fix
    assert not translation.losses([override])
    assert translation.spec([override]).datasets[0].resolution == "768"


@pytest.mark.parametrize("changes", [{"resolution": "big"}, {"epochs": "many"}, {"samples": "a fox"}], ids=str)
def test_a_value_that_makes_no_sense_is_refused_by_name(changes, imported):
    with pytest.raises(RefusedError, match=next(iter(changes))):
        imported(**changes)


@pytest.mark.parametrize(("is_recursive", "interval"), [(False, 6), (True, 8)])
def test_a_concepts_subfolders_are_read_only_if_it_says_so(is_recursive, interval, imported, tmp_path):
    write_images(tmp_path / "photos" / "more", [(32, 32)])

    translation = imported([CONCEPTS[0] | {"include_subdirectories": is_recursive}])

    spec = translation.spec()
    assert (spec.datasets[0].subfolders, spec.validation.every, translation.losses()) == (is_recursive, interval, [])
