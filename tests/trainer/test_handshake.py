import json
import shutil

import pytest
import transformers
from safetensors.torch import load_file, save_file

from tests.support.problems import problem_of
from tunerd import load_spec
from tunerd_trainer.handshake.check import check_rules
from tunerd_trainer.hardware.known_devices import assumed_machine
from tunerd_trainer.hardware.machine import describe_machine
from tunerd_trainer.library import prepare, train
from tunerd_trainer.problems import ProblemError

LAPTOP = assumed_machine("t4", describe_machine())
del LAPTOP.devices[0]
T4, A100, M1 = (assumed_machine(name, LAPTOP) for name in ("t4", "a100-80g", "m1"))


def export_options(spec, machine=LAPTOP):
    return check_rules(spec, machine).recipe.spec


def problems_of(spec, machine=LAPTOP):
    with pytest.raises(ProblemError) as raised:
        check_rules(spec, machine)
    return raised.value.problems


@pytest.mark.parametrize(
    ("family", "tokens", "side"),
    [("sd3", 256, "64"), ("flux", 512, "512"), ("sdxl", 0, "32"), ("pixart-sigma", 300, "32"), ("f-lite", 512, "512")],
)
def test_a_model_data_and_a_length_are_enough(family, tokens, side, models, images):
    checked = check_rules(load_spec({"model": models[family], "datasets": [images], "epochs": 1}), LAPTOP)

    spec = checked.recipe.spec
    assert (checked.layout.family.name, checked.listing.images, list(checked.warnings)) == (family, 7, [])
    assert (spec.model.max_text_tokens, spec.datasets[0].resolution) == (tokens, side)
    assert (spec.method, spec.lora.rank, spec.lora.alpha) == ("lora", 16, 16)
    assert tuple(spec.lora.targets) == checked.layout.family.lora_targets
    assert export_options(spec, LAPTOP) == spec


@pytest.mark.parametrize(
    ("machine", "decided"),
    [(LAPTOP, "cpu fp32 False"), (T4, "cuda fp16 False"), (A100, "cuda bf16 True"), (M1, "mps fp32 False")],
)
def test_auto_follows_the_device(machine, decided, make_spec):
    spec = export_options(make_spec("device=auto", "precision=auto"), machine)

    assert f"{spec.device} {spec.precision} {spec.tf32}" == decided


def test_all_problems_come_at_once_and_their_fixes_pass(make_spec):
    mistakes = {
        "method": "Lora",
        "precision": "bf16",
        "epochs": 2,
        "batch_size": 0,
        "caption_dropout": "nan",
        "optimizer.name": "nonsense",
        "optimizer.learning_rate": -1,
        "optimizer.betas": "[0.9]",
        "validation.resolution": "30x30",
        "datasets[0].resolution": "big",
        "datasets[0].repeats": 0,
    }
    overrides = ["device=cuda", *(f"{key}={value}" for key, value in mistakes.items())]

    problems = problems_of(make_spec(*overrides), T4)

    assert {problem.field for problem in problems} == mistakes.keys() - {"epochs"} | {"steps"}
    fixes = [override for problem in problems for override in problem.overrides]
    assert export_options(make_spec(*overrides, *fixes), T4).method == "lora"


def test_an_empty_spec_names_all_that_is_required():
    assert [problem.field for problem in problems_of(load_spec({}))] == ["model.path", "steps", "datasets"]


def test_settings_without_effect_are_named(make_spec):
    spec = make_spec("method=full", "lora.rank=4", "model.clip_skip=2", "model.revision=v2", family="flux")

    assert [warning.field for warning in check_rules(spec, LAPTOP).warnings] == [
        "lora",
        "model.clip_skip",
        "model.revision",
    ]


def test_unusable_datasets_are_refused(make_spec, images, tmp_path):
    (tmp_path / "empty").mkdir()
    shutil.copytree(images, tmp_path / "bare", ignore=shutil.ignore_patterns("*.txt"))
    paths = ", ".join(str(tmp_path / name) for name in ("absent", "empty", "bare"))

    absent, empty, bare = problems_of(make_spec(f"datasets=[{paths}]"))

    assert (absent.code, empty.code, bare.code) == ("DATASET_NOT_FOUND", "DATASET_EMPTY", "CAPTIONS_MISSING")
    assert "000.txt for 000.png" in bare.fix
    assert "--set datasets[2].caption=" in bare.fix
    assert check_rules(make_spec(f"datasets=[{tmp_path / 'bare'}]", "datasets[0].caption=a fox"), LAPTOP).listing.images


def rename_pipeline(model):
    index = model / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"_class_name": "KandinskyPipeline"}))


def editing(name, **settings):
    return lambda model: (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | settings))


def pickle_the_vae(model):
    weights = model / "vae" / "diffusion_pytorch_model.safetensors"
    weights.rename(weights.with_suffix(".bin"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda model: (model / "model_index.json").unlink(), "has no model_index.json"),
        (lambda model: (model / "vae" / "config.json").write_text("{"), "vae/config.json cannot be read"),
        (lambda model: (model / "transformer" / "config.json").write_text("{}"), "lacks 'patch_size'"),
        (lambda model: shutil.rmtree(model / "tokenizer_3"), "tokenizer_3 folder is missing"),
        (rename_pipeline, "is a KandinskyPipeline"),
        (editing("model_index.json", tokenizer=["transformers", "AutoTokenizer"]), "names no tokenizer"),
        (editing("text_encoder/config.json", _attn_implementation_internal="some/kernel"), "code from the Hub"),
        (editing("model_index.json", vae="AutoencoderKL"), "names no vae"),
        (editing("text_encoder/config.json", transformers_weights="adapter_model.bin"), "names other files"),
        (editing("text_encoder/config.json", configuration_files=["config.1.0.json"]), "names other files"),
        (editing("tokenizer_3/tokenizer_config.json", fast_tokenizer_files=["/t.1.0.json"]), "names other files"),
        (lambda model: (model / "text_encoder" / "adapter_config.json").write_text("{}"), "is an adapter"),
        (pickle_the_vae, "pickles are never loaded"),
    ],
)
def test_unusable_models_are_refused(damage, message, models, make_spec, tmp_path):
    damage(shutil.copytree(models["sd3"], tmp_path / "model"))

    (problem,) = problems_of(make_spec(f"model.path={tmp_path / 'model'}"))

    assert problem.field == "model.path"
    assert message in problem.reason


@pytest.mark.parametrize("part", ["text_encoder_3", "transformer"])
@pytest.mark.parametrize("damage", ["cut short", "a weight missing"])
@pytest.mark.parametrize("quantization", ["none", "int8-quanto"])
def test_damaged_weights_are_named_and_never_replaced_by_random_ones(
    part, damage, quantization, models, make_spec, tmp_path
):
    path = min((shutil.copytree(models["sd3"], tmp_path / "model") / part).glob("*.safetensors"))
    if damage == "cut short":
        path.write_bytes(path.read_bytes()[:-100])
    else:
        weights = load_file(models["sd3"] / part / path.name)
        del weights[next(name for name in weights if name.endswith(("to_q.weight", ".q.weight")))]
        save_file(weights, path, {"format": "pt"})

    packing = (f"model.{key}={quantization}" for key in ("quantization", "text_quantization"))
    with pytest.raises(ProblemError, match=f"{part} cannot be loaded"):
        train(make_spec(f"model.path={tmp_path / 'model'}", *packing), tmp_path / "run")


@pytest.mark.parametrize("shard", ["../vae/diffusion_pytorch_model.safetensors", "weights.bin"])
@pytest.mark.parametrize("weights", ["model-00001-of-00001.safetensors", "model.safetensors"])
def test_an_index_of_shards_leads_to_no_other_file(shard, weights, models, make_spec, tmp_path):
    folder = shutil.copytree(models["sd3"], tmp_path / "model") / "text_encoder"
    (folder / "model.safetensors").rename(folder / weights)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"weight": shard}}))

    with pytest.raises(ProblemError, match="names files other than"):
        train(make_spec(f"model.path={tmp_path / 'model'}"), tmp_path / "run")


def test_no_text_encoder_is_given_kernels_from_the_hub(make_spec, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda self, use, *more, **named: asked.append(use)
    )

    prepare(make_spec(), tmp_path)

    assert not any(asked)
    transformers.CLIPTextModelWithProjection.from_pretrained(f"{make_spec().model.path}/text_encoder")
    assert any(asked), "transformers does not ask for them by default, or not in this way"


def test_a_prompts_placeholder_becomes_the_trigger_or_is_refused(make_spec):
    prompts = "validation={prompts: ['[trigger] in snow'], prompt_library: {owl: 'a [trigger]'}}"

    validation = check_rules(make_spec(prompts, "datasets[0].trigger=sks"), LAPTOP).recipe.spec.validation

    assert [*validation.prompts, *validation.prompt_library.values()] == ["sks in snow", "a sks"]
    assert problem_of(check_rules, make_spec(prompts), LAPTOP).code == "TRIGGER_MISSING"


def test_a_warm_up_beyond_the_run_and_training_keys_on_held_out_images_get_warnings(other_images, make_spec):
    spec = make_spec("optimizer.warmup_steps=5", f"validation.datasets=[{{path: {other_images}, shuffle_tags: true}}]")

    fields = [warning.field for warning in check_rules(spec, LAPTOP).warnings]

    assert fields == ["validation.datasets[0].shuffle_tags", "optimizer.warmup_steps"]
