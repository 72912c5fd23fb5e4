import json
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.data import CASES
from tunerd import RefusedError, load_spec
from tunerd.importing.env_file import read_env
from tunerd.importing.f_lite import import_f_lite
from tunerd.importing.simpletuner import import_simpletuner
from tunerd.importing.translation import UNSUPPORTED

CONFIG = {"pretrained_model_name_or_path": "acme/base", "max_train_steps": 100, "lr_scheduler": "constant"}
CONFIG |= {"checkpoints_total_limit": 2, "allow_tf32": True}  # Only version 1 has allow_tf32.
SHELL = r"""
A=one; export B="$A two" # a comment
C='$A "kept"'"${B}"\ x
A+=" more"
D=$((6 * 7)) E=${UNSET:-fallback}
LONG="first \
second # no comment"
if [[ "$A" == "one" ]]; then F=wrong
elif [ -n "$B" ] && [ -z "$UNSET" ]; then
    if [ "$B" != "one two" ]; then G=wrong; else G=right; fi
    F=right
else
    F=wrong
fi
""".replace(" E=", "; E=")


@pytest.fixture
def imported(tmp_path):
    def imported(dataset=(), **flags):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | flags))
        backend = {"id": "photos", "type": "local", "instance_data_dir": "photos", **dict(dataset)}
        (tmp_path / "multidatabackend.json").write_text(json.dumps([backend]))
        return import_simpletuner(tmp_path / "config.json")

    return imported


def unsupported(translation):
    return [note.setting.partition(" ")[0] for note in translation.notes if note.kind == UNSUPPORTED]


def variables_by_bash(text, names):
    script = text + "".join(f'\nprintf "%s\\0" "${name}"' for name in names)
    values = subprocess.run(["bash", "-c", script], env={}, capture_output=True, text=True, check=True).stdout
    return dict(zip(names, values.split("\0"), strict=False))


@pytest.mark.parametrize("text", [SHELL, *(path.read_text() for path in sorted(CASES.glob("*/*.sh")))], ids=range(3))
def test_an_env_file_gives_the_values_that_bash_gives(text):
    env = read_env(text)

    assert (env.variables, env.unread) == (variables_by_bash(text, env.variables), [])
    assert len(env.variables) >= 8


def test_nothing_in_an_env_file_is_run_and_each_such_line_is_named(tmp_path):
    touch = f"touch {tmp_path}/ran"

    env = read_env(f'A="$({touch})"\nB=`{touch}`\n{touch}\nsource other.sh\nif {touch}; then C=1; fi\nD=2')

    assert (env.variables, [line for line, _ in env.unread]) == ({"D": "2"}, [1, 2, 3, 4, 5])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", [*sorted(CASES.glob("*/config.json")), *sorted(CASES.glob("*/*.sh"))], ids=str)
def test_no_setting_vanishes_and_the_output_is_the_spec(path):
    translation, text = import_simpletuner(path), path.read_text()

    names = list(json.loads(text) if path.suffix == ".json" else read_env(text).variables)
    for backend in json.loads(path.with_name("multidatabackend.json").read_text()):
        names += (f"{backend['id']}.{key}" for key in backend)
    accounted = {note.setting.partition(" ")[0] for note in translation.notes}
    assert {name for name in names if not name.endswith("_EXTRA_ARGS")} <= accounted
    assert load_spec(yaml.safe_load(translation.as_yaml())) == translation.spec()


def test_keys_may_have_dashes_and_values_may_be_text(imported):
    typed = imported(model_type="lora", lora_rank=8, use_ema=True, use_dora=False)

    as_text = imported(**{"--model_type": "lora", "--lora-rank": "8", "--use_ema": "true", "use_dora": "False"})

    assert typed.spec() == as_text.spec()
    assert (typed.spec().method, typed.spec().lora.rank, typed.spec().ema.decay) == ("lora", 8, 0.995)


def test_the_batch_is_over_all_processes_and_steps_and_repeats_count_the_first_pass(imported, tmp_path):
    (tmp_path / "config.env").write_text("TRAINING_NUM_PROCESSES=2\nUSE_EMA=true")

    spec = imported({"repeats": 5}, train_batch_size=8, gradient_accumulation_steps=4).spec()

    assert (spec.batch_size, spec.processes, spec.datasets[0].repeats) == (64, 2, 6)
    assert not spec.ema.decay  # Beside a config.json, SimpleTuner reads only the launcher's variables.


@pytest.mark.parametrize(
    ("flags", "shift", "clip"),
    [({}, "3", 0.01), ({"flux_schedule_auto_shift": True, "i_know_what_i_am_doing": True}, "resolution", 2)],
)
def test_simpletuners_unwritten_settings_come_along(flags, shift, clip, imported):
    spec = imported(model_family="sd3", **flags).spec()

    assert (spec.objective.shift, spec.optimizer.max_grad_norm) == (shift, clip)


@pytest.mark.parametrize(
    ("value", "unit", "expected"),
    [(768, "pixel", ("768", "shorter-edge")), (768, "pixel_area", ("768", "")), (0.5, "area", ("704", ""))],
)
def test_each_unit_of_resolution_keeps_its_meaning(value, unit, expected, imported):
    (dataset,) = imported(resolution=value, resolution_type=unit).spec().datasets

    assert (dataset.resolution, dataset.sizing) == expected


def test_what_is_unknown_or_lacking_is_reported_and_no_secret_is_printed(imported):
    bucket = {"type": "aws", "aws_bucket_name": "b", "aws_secret_access_key": "hunter2", "probability": 0.5}

    translation = imported(bucket, train_text_encoder=True, optimizer="soap", new_flag=3, hub_token="hunter2")

    assert set(unsupported(translation)) == {
        "photos.probability",
        "train_text_encoder",
        "optimizer",
        "new_flag",
        "hub_token",
    }
    assert translation.spec().datasets[0].path == "s3://b"
    assert "hunter2" not in translation.as_yaml()


@pytest.mark.parametrize(
    "flags", [{"learning_rate": "fast"}, {"use_ema": "maybe"}, {"resolution_type": "inch"}], ids=str
)
def test_a_value_that_makes_no_sense_is_refused_by_name(flags, imported):
    with pytest.raises(RefusedError, match=next(iter(flags))):
        imported(**flags)


def test_f_lites_flags_are_all_accounted_for():
    words = shlex.split((CASES / "f-lite-flags.txt").read_text() + " --use_lora --train_only_lora --lora_rank=8 --odd")

    translation = import_f_lite(words)

    spec, flags = translation.spec(), {word.partition("=")[0] for word in words if word.startswith("--")}
    assert flags <= {note.setting.partition(" ")[0] for note in translation.notes}
    assert unsupported(translation) == ["checkpoints_total_limit", "--sample_prompts_file", "--odd"]
    assert (spec.method, spec.lora.rank, spec.lora.alpha, spec.batch_size, spec.precision) == ("lora", 8, 64, 4, "fp16")
    assert spec.datasets[0].image_folder == str(Path.cwd() / "images")
