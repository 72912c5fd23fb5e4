import json

import pytest

from tests.support.imports import noted, setting_names
from tunerd.importing.simpletuner import import_simpletuner
from tunerd.importing.translation import LOST, TRANSLATED, UNSUPPORTED

PHOTOS = {"id": "photos", "type": "local", "instance_data_dir": "/photos"}
HUB = {"id": "hub", "type": "huggingface", "dataset_name": "acme/herons", "caption_strategy": "huggingface"}


def partner(name, kind):
    return {"id": name, "dataset_type": "conditioning", "conditioning_type": kind, "instance_data_dir": f"/{name}"}


@pytest.fixture
def imported(tmp_path):
    """The files lie as SimpleTuner's examples do, and name each other from a `config` folder that is not there."""
    (folder := tmp_path / "examples" / "heron").mkdir(parents=True)

    def imported(*backends, lycoris=None, **flags):
        flags = {"model_family": "flux", "model_type": "lora", "max_train_steps": 100} | flags
        flags["data_backend_config"] = "config/examples/data.json"
        if lycoris:
            flags |= {"lora_type": "lycoris", "lycoris_config": "config/examples/heron/lycoris.json"}
            (folder / "lycoris.json").write_text(json.dumps(lycoris))
        (folder / "config.json").write_text(json.dumps(flags))
        (folder.parent / "data.json").write_text(json.dumps(backends or [PHOTOS]))
        translation = import_simpletuner(folder / "config.json")
        given = flags | {each["id"]: each for each in backends} | ({"lycoris": lycoris} if lycoris else {})
        assert setting_names(given) <= noted(translation), "a setting vanished"
        return translation

    return imported


@pytest.mark.parametrize(
    ("family", "flavour", "expected"),
    [
        ("flux", None, "black-forest-labs/FLUX.1-Krea-dev"),
        ("flux", "kontext", "black-forest-labs/FLUX.1-Kontext-dev"),
        ("qwen_image", "edit-v2", "Qwen/Qwen-Image-Edit-2509"),
        ("pixart", "600M-1024", "PixArt-alpha/PixArt-Sigma-XL-2-1024-MS"),
        ("flux2", "klein-4b", "black-forest-labs/FLUX.2-klein-base-4B"),
    ],
)
def test_a_family_and_a_flavour_name_the_model(family, flavour, expected, imported):
    translation = imported(model_family=family, model_flavour=flavour)

    assert (translation.spec().model.path, translation.losses()) == (expected, [])
    assert [each.path for each in translation.spec().datasets] == ["/photos"]


def test_a_distilled_flavour_trains_under_its_assistant(imported):
    on, off = (imported(model_family="z_image", model_flavour="turbo", disable_assistant_lora=each) for each in (0, 1))

    assert on.spec().model.assistant_lora.endswith("_training_adapter/zimage_turbo_training_adapter_v1.safetensors")
    assert not off.spec().model.assistant_lora


@pytest.mark.parametrize(
    ("sign", "kind", "said", "expected"),
    [
        ({"model_flavour": "large"}, TRANSLATED, "4.8's defaults apply, since the file has model_flavour", (2, 0.1)),
        ({"flux_schedule_shift": 3}, TRANSLATED, "1.1.5's defaults apply, since the file has flux_sched", (0.01, 0)),
        ({}, UNSUPPORTED, "1.1.5's defaults apply, since no key shows the version", (0.01, 0)),
    ],
)
def test_the_version_is_told_from_the_keys_and_said(sign, kind, said, expected, imported):
    translation = imported(model_family="sd3", pretrained_model_name_or_path="acme/base", **sign)

    spec, note = translation.spec(), translation.notes[0]
    assert (spec.optimizer.max_grad_norm, spec.caption_dropout) == expected
    assert (note.kind, note.text[: len(said)]) == (kind, said)
    assert "lr_scheduler" in note.text


@pytest.mark.parametrize(("revision", "suffix"), [("", ""), ("v1", "@v1"), ("team/new", "@team%2Fnew")])
def test_a_hub_dataset_is_read_from_the_hub(revision, suffix, imported):
    translation = imported(HUB | {"huggingface": {"revision": revision, "caption_column": "words"}})

    (dataset,) = translation.spec().datasets
    assert (dataset.path, dataset.caption_column) == (f"hf://datasets/acme/herons{suffix}", "words")
    assert translation.losses() == []


def test_a_hub_dataset_may_be_a_folder_but_needs_an_owner_otherwise(imported, tmp_path):
    assert imported(HUB | {"dataset_name": str(tmp_path)}).spec().datasets[0].path == str(tmp_path)
    assert "OWNER/NAME" in imported(HUB | {"dataset_name": "herons"}).losses()[0].reason


@pytest.mark.parametrize(
    ("flags", "kind", "key", "expected"),
    [
        ({}, "mask", "masks", "/other"),
        ({"model_flavour": "kontext"}, "reference_strict", "references", ["/other"]),
        ({"model_flavour": "kontext"}, "controlnet", "references", ["/other"]),
        ({"model_family": "sdxl", "controlnet": True}, "controlnet", "conditioning", "/other"),
    ],
)
def test_a_conditioning_dataset_takes_the_role_that_the_run_has_for_it(flags, kind, key, expected, imported):
    translation = imported(PHOTOS | {"conditioning_data": "other"}, partner("other", kind), **flags)

    (dataset,) = translation.spec().datasets
    assert (getattr(dataset, key), translation.losses()) == (expected, [])


@pytest.mark.parametrize(("sampling", "expected"), [("random", [["/a"], ["/b"]]), ("combined", [["/a", "/b"]])])
def test_several_references_are_used_together_or_one_at_a_time(sampling, expected, imported):
    backends = (PHOTOS | {"conditioning_data": ["a", "b"]}, *(partner(name, "reference_loose") for name in "ab"))

    spec = imported(*backends, model_family="flux2", conditioning_multidataset_sampling=sampling).spec()

    assert [list(each.references) for each in spec.datasets] == expected


def test_a_lycoris_config_gives_the_lokr(imported):
    factors = {"Attention": {"factor": 8}, "FeedForward": {"factor": 16}}
    preset = {"target_module": ["Attention", "FeedForward"], "module_algo_map": factors}

    translation = imported(lycoris={"algo": "lokr", "linear_dim": 10000, "apply_preset": preset}, model_family="sdxl")

    spec = translation.spec()
    assert (spec.method, spec.lora.factor, spec.lora.rank, spec.lora.HasField("alpha")) == ("lokr", 8, 4096, False)
    assert list(spec.lora.targets) == ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2"]
    assert "lycoris.apply_preset.module_algo_map.FeedForward.factor" in noted(translation, UNSUPPORTED)


def test_the_recipes_come_along(imported):
    tags = {"caption_shuffle": {"enable": True, "count": 3, "position_start": 1}}
    flags = {"train_text_encoder": True, "text_encoder_lr": 1e-5, "optimizer": "adamw_schedulefree"}

    spec = imported(PHOTOS | tags, PHOTOS | {"id": "birds", "is_regularisation_data": True}, **flags).spec()

    photos, birds = spec.datasets
    assert (photos.shuffle_tags, photos.keep_tags, birds.prior_preservation, birds.prior_target) == (True, 1, 1, "base")
    assert (spec.lora.text_encoders, spec.lora.text_learning_rate) == (True, 1e-5)
    assert (spec.optimizer.name, spec.optimizer.schedule) == ("adamw-schedule-free", "")


@pytest.mark.parametrize(
    ("backend", "flags", "lost"),
    [
        (PHOTOS, {"model_family": "wan"}, "model_family"),
        (PHOTOS, {"model_flavour": "pro"}, "model_flavour"),
        (PHOTOS, {"controlnet": True}, "controlnet"),
        (PHOTOS, {"lycoris": {"algo": "loha"}}, "lycoris.algo"),
        (PHOTOS, {"pretrained_transformer_model_name_or_path": "acme/x"}, "pretrained_transformer_model_name_or_path"),
        (PHOTOS | {"type": "csv"}, {}, "photos.type"),
        (PHOTOS | {"dataset_type": "video"}, {}, "photos.dataset_type"),
        (PHOTOS | {"conditioning_data": "gone"}, {}, "photos.conditioning_data"),
        (PHOTOS | {"conditioning": [{"type": "canny"}]}, {"model_flavour": "kontext"}, "photos.conditioning.0.type"),
    ],
    ids=str,
)
def test_what_would_make_it_another_run_is_lost(backend, flags, lost, imported):
    translation = imported(backend, **flags)

    assert noted(translation, LOST) == {lost}
    assert translation.losses()
