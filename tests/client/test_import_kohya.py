import json
import shlex
import tomllib

import pytest
import yaml
from click.testing import CliRunner

from tests.support.data import write_images
from tunerd import RefusedError, load_spec
from tunerd.cli.importing import import_
from tunerd.importing.kohya import import_kohya
from tunerd.importing.translation import LOST, UNSUPPORTED

CONFIG = """
[model_arguments]
pretrained_model_name_or_path = "acme/base"

[network_arguments]
network_module = "networks.lora"
network_dim = 8
network_args = ["conv_dim=8", "conv_alpha=1", "loraplus_lr_ratio=16", "rank_dropout=0.1"]

[training_arguments]
dataset_config = "dataset.toml"
max_train_epochs = 10
gradient_accumulation_steps = 3
unet_lr = 2e-4
text_encoder_lr = 5e-5
optimizer_type = "Lion"
optimizer_args = ["weight_decay=0.1", "betas=(0.9, 0.95)"]
lr_scheduler = "cosine"
lr_warmup_steps = 0.1
save_every_n_epochs = 2
max_token_length = 225
keep_tokens = 3
huggingface_token = "hunter2"
xformers = true
"""
DATASET = r"""
[general]
caption_extension = ".txt"
shuffle_caption = true
keep_tokens = 1

[[datasets]]
resolution = [512, 768]
batch_size = 2

  [[datasets.subsets]]
  image_dir = '.\img\3_sks fox'
  num_repeats = 6
  keep_tokens = 2
  custom_attributes = {colour = "red"}

  [[datasets.subsets]]
  image_dir = "reg/1_fox"
  is_reg = true
  class_tokens = "fox"
"""
GUI = {
    "pretrained_model_name_or_path": "acme/base",
    "train_data_dir": "img",
    "caption_extension": ".txt",
    "LoRA_type": "LyCORIS/LoKr",
    "LyCORIS_preset": "attn-only",
    "sdxl": True,
    "factor": 4,
    "unit": 1,
    "network_dim": 8,
    "network_alpha": 4,
    "unet_lr": 0.0003,
    "text_encoder_lr": 0,
    "epoch": 5,
    "max_train_steps": "",
    "lr_scheduler": "cosine",
    "lr_warmup": "20",
    "max_resolution": "768,768",
    "enable_bucket": True,
    "noise_offset_type": "Multires",
    "noise_offset": 0.05,
    "timestep_sampling": "sigma",
    "optimizer": "Prodigy",
    "optimizer_args": '"weight_decay=0.2" "decouple=True"',
    "additional_parameters": "--max_grad_norm=0",
    "sample_prompts": "a fox --w 640 --h 640",
}
FLAGS = "--pretrained_model_name_or_path acme/base --train_data_dir img --caption_extension .txt"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Two captioned subject images, repeated three times, and twenty class images."""
    write_images(tmp_path / "img" / "3_sks fox", [(32, 32)] * 2)
    for caption in write_images(tmp_path / "reg" / "1_fox", [(32, 32)] * 20).glob("*.txt"):
        caption.unlink()
    for name, text in {"config.toml": CONFIG, "dataset.toml": DATASET, "gui.json": json.dumps(GUI)}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def imported(command):
    return import_kohya(shlex.split(command))


def listed(translation, *kinds):
    return {note.setting.partition(" = ")[0] for note in translation.notes if not kinds or note.kind in kinds}


def names_in(value, name=""):
    if name.endswith("_args"):
        return [f"{name}.{word.partition('=')[0]}" for word in value]
    if isinstance(value, dict):
        return [each for key, inner in value.items() for each in names_in(inner, f"{name}.{key}".lstrip("."))]
    if isinstance(value, list) and isinstance(value[0], dict):
        return [each for index, inner in enumerate(value) for each in names_in(inner, f"{name}[{index}]")]
    return [name]


def test_a_config_and_its_dataset_config_give_the_same_run(project, monkeypatch):
    monkeypatch.chdir(project / "reg")

    spec = imported("../config.toml").spec()

    subject, prior = spec.datasets
    assert (subject.path, subject.repeats, subject.resolution) == (str(project / "img/3_sks fox"), 6, "512x768")
    assert (subject.keep_tags, prior.keep_tags, prior.default_caption, prior.prior_preservation) == (2, 1, "fox", 1)
    # kohya's epoch is the 12 subject samples and as many class samples, in batches of 2 x 3.
    assert (spec.batch_size, spec.steps, spec.checkpoint.every, spec.optimizer.warmup_steps) == (6, 40, 8, 4)
    assert (spec.lora.rank, spec.lora.alpha, spec.lora.plus_ratio, spec.lora.text_learning_rate) == (8, 1, 16, 5e-5)
    assert {"to_q", "ff.net.2", "proj_in", "conv1"} <= set(spec.lora.targets)
    optimizer = spec.optimizer
    assert (optimizer.learning_rate, optimizer.weight_decay, optimizer.betas) == (2e-4, 0.1, [0.9, 0.95])


def test_no_setting_vanishes_no_secret_is_printed_and_the_output_is_the_spec():
    translation = imported("config.toml --network_dim 16 --novel 3")

    given = [*names_in(tomllib.loads(CONFIG)), *names_in(tomllib.loads(DATASET)), "--network_dim", "--novel"]
    assert set(given) <= listed(translation)
    assert {"--novel", "network_arguments.network_args.rank_dropout"} <= listed(translation, UNSUPPORTED)
    assert translation.spec().lora.rank == 16
    assert "hunter2" not in translation.as_yaml()
    assert "max_token_length = 225" in translation.as_yaml()
    assert load_spec(yaml.safe_load(translation.as_yaml())) == translation.spec()


def test_the_guis_json_gives_the_run_that_the_gui_would_start():
    translation = imported("gui.json")

    spec = translation.spec()
    assert set(GUI) <= {name.partition(".")[0] for name in listed(translation)}
    assert (spec.method, spec.lora.factor, spec.lora.text_encoders, len(spec.lora.targets)) == ("lokr", 4, False, 4)
    assert (spec.epochs, spec.optimizer.warmup_steps, spec.objective.noise_offset) == (5, 6, 0)
    assert (spec.optimizer.weight_decay, spec.optimizer.HasField("max_grad_norm")) == (0.2, True)
    assert (spec.validation.prompts, spec.validation.resolution) == (["a fox"], "640x640")


@pytest.mark.parametrize(("mark", "name"), [("\\", "train.sh"), ("`", "train.ps1"), ("^", "train.bat"), ("", "a.txt")])
def test_a_command_in_a_file_equals_the_typed_one(mark, name, project):
    lines = [
        "accelerate launch --multi_gpu --num_processes 2 sd/train_network.py",
        *FLAGS.replace(" --", "\n--").split("\n"),
    ]
    lines += ['--network_args "conv_dim=4" "conv_alpha=1"', "--lr_scheduler=linear", "--lr_warmup_steps 100"]
    (project / name).write_text("# train_db.py was too slow\r\n" + f" {mark}\r\n  ".join(lines))

    spec = imported(name).spec()

    assert spec == imported(" ".join(lines)).spec()
    assert (spec.processes, spec.batch_size, spec.optimizer.warmup_steps) == (2, 2, 50)


def test_a_dataset_config_alone_gives_its_datasets_and_assumes_no_method():
    spec = imported("dataset.toml").spec()

    assert (len(spec.datasets), spec.batch_size, spec.method, spec.steps) == (2, 2, "", 0)


def test_what_is_not_given_takes_kohyas_default():
    spec = imported(f"flux_train_network.py {FLAGS}").spec()

    assert (spec.steps, spec.precision, spec.optimizer.learning_rate) == (1600, "fp32", 2e-6)
    assert (spec.lora.rank, spec.lora.alpha, spec.lora.text_encoders) == (4, 1, True)
    assert (spec.model.embedded_guidance, spec.objective.shift, spec.objective.time_sampling) == (3.5, "3", "uniform")


@pytest.mark.parametrize(
    ("script", "given", "expected"),
    [("train_network.py", 3, 3), ("sdxl_train_network.py", 3, 0), ("", 1, 0), ("", 2, 2)],
)
def test_clip_skip_never_changes_the_layer_that_sdxl_is_trained_on(script, given, expected):
    assert imported(f"{script} {FLAGS} --clip_skip {given}").spec().model.clip_skip == expected


@pytest.mark.parametrize(
    ("words", "method"),
    [
        ("sdxl_train.py", "full"),
        ("--network_module lycoris.kohya --network_args algo=locon dora_wd=True", "dora"),
        ("train_control_net.py", "controlnet"),
    ],
)
def test_the_script_or_the_flags_give_the_method(words, method):
    assert imported(f"{words} {FLAGS}").spec().method == method


@pytest.mark.parametrize(
    ("words", "key"), [("train_control_net.py", "conditioning"), ("train_network.py --masked_loss", "masks")]
)
def test_conditioning_images_are_controls_or_masks(words, key, project):
    flags = f"{FLAGS} --train_data_dir 'img/3_sks fox' --conditioning_data_dir reg/1_fox"

    assert getattr(imported(f"{words} {flags}").spec().datasets[0], key) == str(project / "reg/1_fox")


def test_metadata_becomes_a_table_and_a_moved_project_is_found(project):
    (project / "meta.json").write_text(json.dumps({"000": {"caption": "a fox"}, "001": {"tags": "red"}}))

    translation = imported(rf"{FLAGS} --in_json meta.json --train_data_dir 'E:\old\img\3_sks fox' --dataset_repeats 4")

    (dataset,) = translation.spec().datasets
    assert (dataset.path, dataset.repeats) == (str(project / "meta.json"), 4)
    assert dataset.image_folder == str(project / "img/3_sks fox")
    assert "found here as" in translation.as_yaml()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("prompts.txt", "# Two\na fox --n blurry --w 768 --s 12\n\nan owl --s 40"),
        ("prompts.json", '["a fox --n blurry --w 768 --s 12", {"prompt": "an owl", "sample_steps": 40}]'),
        (
            "prompts.toml",
            "[prompt]\nwidth = 768\nnegative_prompt = 'blurry'\n"
            "[[prompt.subset]]\nprompt = 'a fox'\nsample_steps = 12\n"
            "[[prompt.subset]]\nprompt = 'an owl'\nsample_steps = 40",
        ),
    ],
    ids=["text", "json", "toml"],
)
def test_prompts_share_the_first_ones_options_and_the_others_are_reported(name, text, project):
    (project / name).write_text(text)

    translation = imported(f"{FLAGS} --sample_prompts {name}")

    validation = translation.spec().validation
    assert (validation.prompts, validation.negative_prompt) == (["a fox", "an owl"], "blurry")
    assert (validation.resolution, validation.inference_steps) == ("768x512", 12)
    assert "sample_prompts[1].sample_steps" in listed(translation, UNSUPPORTED)


@pytest.mark.parametrize(
    ("words", "override"),
    [
        ("--train_data_dir gone", "datasets.0.path=img"),
        ("--reg_data_dir gone", "datasets.1.path=reg"),
        ("--dataset_config gone.toml --train_data_dir=", "datasets.0.path=img"),
        ("--pretrained_model_name_or_path model.ckpt", "model.path=acme/base"),
        ("--network_module lycoris.kohya --network_args algo=loha", "method=lora"),
        ("--network_module networks.lora_lumina", "model.path=acme/other"),
        ("--clip_skip 3", "model.clip_skip=3"),
    ],
)
def test_an_import_that_lost_something_fails_until_the_suggested_key_is_set(words, override):
    arguments = ["kohya", *shlex.split(f"{FLAGS} {words}")]

    failed = CliRunner().invoke(import_, [*arguments, "--set", "datasets.0.flip=true"])

    assert isinstance(failed.exception, RefusedError)
    assert f"--set {override.partition('=')[0]}=" in str(failed.exception)
    assert f"# {LOST}" in failed.stdout
    overrides = ["--set", override, *(["--set", "method=lora"] if "lumina" in words else [])]
    assert CliRunner().invoke(import_, [*arguments, *overrides]).exit_code == 0


def test_a_folder_that_kohya_passes_over_is_left_out(project):
    write_images(project / "img" / "unsorted", [(32, 32)])

    (dataset,) = imported(FLAGS).spec().datasets

    assert (dataset.path, dataset.repeats) == (str(project / "img/3_sks fox"), 3)


@pytest.mark.parametrize(
    ("subset", "kind", "captions", "default"),
    [
        ("caption_extension = '.txt'\nclass_tokens = 'fox'", None, ".txt", "fox"),
        ("caption_extension = '.txt'\ncaption_prefix = 'sks, '", None, ".txt", "sks"),
        ("caption_extension = '.txt'", UNSUPPORTED, ".txt", ""),
        ("class_tokens = 'fox'", UNSUPPORTED, ".caption", "fox"),
        ("", LOST, "", ""),
    ],
)
def test_an_image_with_no_caption_file_gets_kohyas_caption_or_is_reported(subset, kind, captions, default, project):
    (project / "img" / "3_sks fox" / "000.txt").unlink()
    (project / "a.toml").write_text(f"[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'img/3_sks fox'\n{subset}")

    translation = imported("a.toml --pretrained_model_name_or_path acme/base")

    (dataset,) = translation.spec().datasets
    assert (dataset.captions, dataset.default_caption) == (captions, default)
    kinds = {note.kind for note in translation.notes if "caption_extension" in note.setting} & {UNSUPPORTED, LOST}
    assert kinds == {kind} - {None}


@pytest.mark.parametrize(
    ("script", "arguments", "adapted", "frozen", "adapts_text"),
    [
        ("train_network.py", "", "to_q conv1 conv_in time_embedding.linear_1", "", True),
        ("sdxl_train_network.py", "", "to_q conv1 upsamplers.0.conv", "conv_in time_embedding.linear_1", True),
        ("train_network.py", "conv_dim=0", "to_q conv_shortcut time_emb_proj", "conv1 conv_in", True),
        ("train_network.py", "preset=full-lin", "proj_in conv_shortcut time_embedding.linear_2", "conv1", True),
        ("train_network.py", "preset=unet-only", "to_q conv1 conv_out", "", False),
        ("train_network.py", "preset=unet-transformer-only", "ff.net.2", "time_emb_proj", False),
        ("train_network.py", "preset=unet-convblock-only", "conv1 conv_in", "to_q time_embedding.linear_1", False),
    ],
)
def test_a_lycoris_preset_gives_its_layers(script, arguments, adapted, frozen, adapts_text):
    lora = imported(f"{script} {FLAGS} --network_module lycoris.kohya --network_args algo=lokr {arguments}").spec().lora

    assert set(lora.targets) & set(f"{adapted} {frozen}".split()) == set(adapted.split())
    assert lora.text_encoders == adapts_text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", 'train_data_dir = "C:\\Users\\me"', "single quotes"),
        ("a.toml", "[datasets]\nresolution = 512", r"\[\[datasets]]"),
        ("a.toml", "network_dim = 'many'", "network_dim = many"),
        ("a.toml", "resolution = '512x512'", "a width and a height"),
        ("a.sh", "python train_db.py --seed $SEED", r"\$SEED"),
        ("a.sh", "python train_db.py --output_name my fox", "quotes"),
        ("a.toml", "optimizer_args = ['weight_decay 0.1']", "NAME=VALUE"),
        ("a.json", "[]", "no table"),
    ],
)
def test_bad_input_is_refused_with_its_cause(name, text, message, project):
    (project / name).write_text(text)

    with pytest.raises(RefusedError, match=message):
        imported(name)
