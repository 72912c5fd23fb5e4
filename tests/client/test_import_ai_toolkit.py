import json
import shutil

import pytest
import yaml

from tests.support.data import CASES
from tests.support.imports import noted, setting_names
from tunerd import RefusedError, load_spec
from tunerd.importing.ai_toolkit import import_ai_toolkit
from tunerd.importing.translation import LOST, UNSUPPORTED

JOB = CASES / "ai-toolkit" / "job.yaml"
SAMPLE = {"sample": {"prompts": ["a heron"]}}


@pytest.fixture
def imported(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "1.txt").write_text("a heron")
    for name in ("config", "masks", "one", "two"):
        (tmp_path / name).mkdir()
    (tmp_path / "edit.safetensors").touch()

    def imported(arch="flux", dataset=(), **sections):
        process = {"type": "diffusion_trainer", "network": {"type": "lora"}}
        process |= {"datasets": [{"folder_path": "photos", **dict(dataset)}], **sections}
        process["model"] = {"name_or_path": "acme/base", "arch": arch, **sections.get("model", {})}
        file = tmp_path / "config" / "job.json"
        file.write_text(json.dumps({"job": "extension", "config": {"name": "heron", "process": [process]}}))
        translation, given = import_ai_toolkit(file), {key: each for key, each in process.items() if each}
        assert setting_names(given) <= noted(translation), "a setting vanished"
        assert load_spec(yaml.safe_load(translation.as_yaml())) == translation.spec()
        return translation

    return imported


def test_a_job_becomes_the_same_run(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "1.txt").write_text("[trigger] on a post")

    translation = import_ai_toolkit(tmp_path / shutil.copy(JOB, tmp_path))

    spec = translation.spec()
    assert (spec.steps, spec.batch_size, spec.caption_dropout, spec.ema.decay) == (3, 2, 0.05, 0.99)
    assert [(each.path, each.resolution, each.trigger) for each in spec.datasets] == [
        (str(tmp_path / "photos"), side, "h3ron") for side in ("32", "64")
    ]
    assert (spec.optimizer.learning_rate, spec.optimizer.weight_decay) == (1e-3, 1e-4)
    assert list(spec.validation.prompts) == ["h3ron on a roof, by heron"]
    job = yaml.safe_load(JOB.read_text())
    assert setting_names(job["config"].pop("process")[0]) | setting_names(job) <= noted(translation)
    assert noted(translation, UNSUPPORTED) | noted(translation, LOST) == set()


def test_what_is_not_given_takes_ai_toolkits_default(imported):
    spec = imported(**SAMPLE).spec()

    assert (spec.steps, spec.precision, spec.optimizer.learning_rate, spec.lora.rank) == (1000, "fp32", 1e-6, 4)
    assert (spec.objective.time_sampling, spec.objective.shift) == ("logit-normal", "1")
    assert (spec.datasets[0].resolution, spec.validation.every, spec.export.dtype) == ("512", 100, "fp16")


@pytest.mark.parametrize(("arch", "alpha", "expected"), [("flux", 2, 0), ("sdxl", 2, 2), ("sdxl", None, 1)])
def test_alpha_counts_only_where_ai_toolkit_reads_it(arch, alpha, expected, imported):
    assert imported(arch, network={"linear": 8, "linear_alpha": alpha}).spec().lora.alpha == expected


@pytest.mark.parametrize(
    ("arch", "kind", "expected"),
    [("flux", "linear", "1"), ("flux", "shift", "resolution"), ("zimage:turbo", "shift", "3")],
)
def test_each_timestep_type_keeps_its_shift(arch, kind, expected, imported):
    objective = imported(arch, train={"timestep_type": kind}).spec().objective

    assert (objective.time_sampling, objective.shift) == ("uniform", expected)


@pytest.mark.parametrize(("key", "steps"), [("gradient_accumulation", 100), ("gradient_accumulation_steps", 25)])
def test_both_kinds_of_accumulation_train_on_as_many_samples_as_they_did(key, steps, imported):
    spec = imported(train={"steps": 100, "batch_size": 2, key: 4}).spec()

    assert (spec.steps, spec.batch_size) == (steps, 8)


def test_words_anywhere_in_a_layers_name_choose_the_targets(imported):
    words = {"only_if_contains": ["single_transformer_blocks.7.", "ff_context"], "ignore_if_contains": ["attn", "norm"]}

    targets = imported(network={"network_kwargs": words}).spec().lora.targets

    single = {f"single_transformer_blocks.7.{layer}" for layer in ("proj_mlp", "proj_out")}
    assert set(targets) == {"ff_context.net.0.proj", "ff_context.net.2", *single}


def test_an_edit_models_controls_are_references(imported, tmp_path):
    samples = [{"prompt": "night --ctrl_img /a.png --seed 3"}, {"prompt": "day", "ctrl_img_1": "/b.png", "width": 64}]

    translation = imported(
        "qwen_image_edit_plus",
        {"control_path_1": "one", "control_path_2": "two"},
        model={"name_or_path": "edit.safetensors", "quantize": True, "qtype": "uint3|recovery.safetensors"},
        sample={"samples": samples},
    )

    spec = translation.spec()
    assert list(spec.datasets[0].references) == [str(tmp_path / "one"), str(tmp_path / "two")]
    assert [(each.prompt, *each.references) for each in spec.validation.edits] == [
        ("night", "/a.png"),
        ("day", "/b.png"),
    ]
    assert (spec.model.pipeline, spec.model.quantization) == ("Qwen/Qwen-Image-Edit-2509", "nf4-bnb")
    assert noted(translation, UNSUPPORTED) == {"model.qtype", "sample.samples.0.prompt", "sample.samples.1.width"}


def test_tags_masks_and_text_encoders_come_along(imported, tmp_path):
    dataset = {"shuffle_tokens": True, "token_dropout_rate": 0.1, "keep_tokens": 2, "mask_path": "masks"}
    train = {"train_text_encoder": True, "text_encoder_lr": 5e-5}

    spec = imported("sdxl", dataset | {"mask_min_value": 0.1}, train=train).spec()

    (each,) = spec.datasets
    assert (each.shuffle_tags, each.tag_dropout, each.keep_tags) == (True, 0.1, 2)
    assert (each.masks, each.unmasked_weight) == (str(tmp_path / "masks"), 0.1)
    assert (spec.lora.text_encoders, spec.lora.text_learning_rate) == (True, 5e-5)


def test_class_images_and_preserved_outputs_never_get_the_trigger(imported):
    datasets = [{"folder_path": "photos"}, {"folder_path": "photos", "is_reg": True}]
    train = {"diff_output_preservation": True, "diff_output_preservation_class": "bird", "reg_weight": 0.5}

    spec = imported(datasets=datasets, trigger_word="h3ron", train=train).spec()

    assert [(each.trigger, each.caption, each.prior_preservation, each.prior_target) for each in spec.datasets] == [
        ("h3ron", "", 0, ""),
        ("", "", 0.5, ""),
        ("", "bird", 1, "base"),
    ]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"default_caption": "a bird", "trigger_word": "h3ron"}, ("a bird", ".txt")),
        ({"trigger_word": "h3ron"}, ("h3ron", ".txt")),
        ({}, ("", "none")),
    ],
)
def test_an_image_without_a_caption_file_gets_the_default_caption_or_the_trigger(given, expected, imported, tmp_path):
    (tmp_path / "photos" / "2.png").touch()

    translation = imported(dataset=given)

    (dataset,) = translation.spec().datasets
    assert (dataset.default_caption, dataset.captions) == expected
    assert noted(translation, UNSUPPORTED) | noted(translation, LOST) == set()


def test_a_turbo_model_keeps_its_assistant_and_its_guidance_means_the_same(imported):
    model = {"assistant_lora_path": "acme/assistant"}

    spec = imported("zimage:turbo", model=model, sample={"guidance_scale": 1}).spec()

    assert spec.model.assistant_lora == "acme/assistant/pytorch_lora_weights.safetensors"
    assert (spec.validation.HasField("guidance"), spec.validation.guidance) == (True, 0)


@pytest.mark.parametrize(
    ("changes", "lost"),
    [
        ({"arch": "wan21"}, "model.arch"),
        ({"model": {"name_or_path": None}}, "model.name_or_path"),
        ({"model": {"lora_path": "style.safetensors"}}, "model.lora_path"),
        ({"network": {"type": "lorm"}}, "network.type"),
        ({"embedding": {"trigger": "h3ron"}}, "embedding"),
        ({"dataset": {"folder_path": None}}, "datasets.0.folder_path"),
        ({"dataset": {"folder_path": "gone"}}, "datasets.0.folder_path"),
        ({"dataset": {"control_path": "/depth"}}, "datasets.0.control_path"),
        ({"dataset": {"mask_path": "masks", "invert_mask": True}}, "datasets.0.invert_mask"),
    ],
    ids=str,
)
def test_what_would_make_it_another_run_is_lost(changes, lost, imported):
    translation = imported(**changes)

    assert noted(translation, LOST) == {lost}
    assert translation.losses()


def test_a_placeholder_is_never_filled_from_the_environment(imported, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")

    translation = imported(model={"name_or_path": "acme/${HF_TOKEN}"})

    assert "hunter2" not in translation.as_yaml()
    assert (len(translation.losses()), translation.losses(["model.path=acme/base"])) == (1, [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("steps: 3", "not an ai-toolkit job"),
        ("config: {process: [{type: sd_trainer, trigger_word: '[name]'}]}", "the job has no name"),
        ("config: {process: [{type: slider}]}", "the process is slider"),
        ("config: {process: [{type: sd_trainer, datasets: photos}]}", "`datasets` must be a list"),
        ("config: {process: [{type: sd_trainer, train: {lr: fast}}]}", "train.lr = fast"),
        ("config: {process: [{type: sd_trainer, network: lora}]}", "`network` needs keys under it"),
    ],
)
def test_a_file_that_makes_no_sense_is_refused_with_the_cause(text, cause, tmp_path):
    (tmp_path / "job.yaml").write_text(text)

    with pytest.raises(RefusedError, match=cause):
        import_ai_toolkit(tmp_path / "job.yaml")
