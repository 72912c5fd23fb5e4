import json

import pytest

from tunerd import RefusedError, load_spec
from tunerd.spec.loading import load_datasets
from tunerd_proto.v1.spec_pb2 import DatasetSpec

SPEC = """\
model:
  path: stabilityai/stable-diffusion-3.5-medium
  revision: main
  quantization: none
lora: {rank: 16, alpha: 16, targets: [to_q, to_k, to_v, to_out.0]}
steps: "1000"
deterministic: no
optimizer: {name: adamw, learning_rate: 1e-4}
datasets:
  - &photos {path: photos, resolution: 1.0, caption: no}
  - {<<: *photos, path: ../more}
validation: {prompts: caf\xe9, resolution: 1024x1024}
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "specs").mkdir()
    (path := tmp_path / "specs" / "spec.yaml").write_text(SPEC)
    return path


def refusal(*arguments):
    with pytest.raises(RefusedError) as raised:
        load_spec(*arguments)
    return str(raised.value)


def test_each_value_is_read_as_its_field_needs_it(path, tmp_path):
    spec = load_spec(path)

    assert (spec.steps, spec.optimizer.learning_rate, spec.deterministic) == (1000, 1e-4, False)
    assert spec.model.path == "stabilityai/stable-diffusion-3.5-medium"
    assert list(spec.validation.prompts) == ["caf\xe9"]
    assert list(spec.datasets) == [
        DatasetSpec(path=str(tmp_path / name), resolution="1.0", caption="no") for name in ("specs/photos", "more")
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_ends_change_nothing(encoding, path):
    expected = load_spec(path)
    path.write_bytes(SPEC.replace("\n", "\r\n").encode(encoding))

    assert load_spec(path) == expected


def test_json_is_read_with_tabs_and_escapes(path):
    path.write_text(
        json.dumps({"steps": 5, "deterministic": True, "validation": {"prompts": ["\U0001f98a"]}}, indent="\t")
    )

    spec = load_spec(path)

    assert (spec.steps, spec.deterministic, list(spec.validation.prompts)) == (5, True, ["\U0001f98a"])


def test_a_folder_beside_the_spec_wins_over_a_hub_id(path):
    (folder := path.parent / "stabilityai" / "stable-diffusion-3.5-medium").mkdir(parents=True)

    assert load_spec(path).model.path == str(folder)


def test_overrides_set_replace_append_and_clear(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = [
        "lora.targets=[to_q]",
        "steps=null",
        "epochs=2",
        "datasets[0].caption=a: b=c",
        "datasets.2.path=here",
        "seed=0",
    ]

    spec = load_spec(path, overrides)

    assert (list(spec.lora.targets), spec.lora.rank, spec.epochs) == (["to_q"], 16, 2)
    assert (spec.HasField("steps"), spec.HasField("seed")) == (False, True)
    assert (spec.datasets[0].caption, spec.datasets[2].path) == ("a: b=c", str(tmp_path / "here"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "optimizer: {learning_rat: 1}",
            "optimizer.learning_rat: There is no such key.\n    Fix: Did you mean learning_rate?",
        ),
        ("learning_rate: 1", "Did you mean optimizer.learning_rate?"),
        ("zzz: 1", "The keys here are: model, method"),
        ("steps: 1.5", "`steps` must be a whole number within range, but is '1.5'."),
        ("steps: 1e99999999", "`steps` must be a whole number"),
        ("steps: 9999999999", "`steps` must be a whole number within range"),
        ("steps: [1]", "but is a list"),
        ("caption_dropout: 0,1", "`caption_dropout` must be a number, but is '0,1'"),
        ("optimizer: adamw", "`optimizer` needs keys under it"),
        ("validation: {prompts: [style: ink]}", "in quotes"),
        ("caption: style: ink", "Quote a text"),
        ("- steps", "spec: A spec needs keys"),
        ("seed: 1\nsteps: 1\nsteps: 2", "line 3: steps is given twice"),
        ('{"steps": 1, "steps": 2}', "'steps' is given twice"),
        ("model:\n\tpath: x", "line 2: found character '\\t' that cannot start any token. Indent with spaces"),
        ("steps: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        ("\0", "line 1: the line has a control character"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_spec_names_its_file_and_cause(text, message, path):
    path.write_text(text)

    assert str(path) in refusal(path)
    assert message in refusal(path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("steps", "KEY=VALUE"),
        ("lora.rnk=1", "Did you mean rank?"),
        ("datasets[5].path=x", "Items so far: 2"),
        ("resolution=32", "Did you mean datasets[0].resolution?"),
        ("lora.targets=[", "expected"),
    ],
)
def test_a_bad_override_names_itself(override, message, path):
    assert f"--set {override}" in refusal(path, [override])
    assert message in refusal(path, [override])


def test_datasets_come_from_a_spec_or_a_list(path):
    assert load_datasets(path) == list(load_spec(path).datasets)
    assert load_datasets([{"path": "/a"}, DatasetSpec(path="/b")]) == [DatasetSpec(path="/a"), DatasetSpec(path="/b")]


def test_local_paths_start_at_the_file_and_urls_stay_as_they_are(tmp_path):
    (tmp_path / "spec.yaml").write_text("datasets: ['s3://bucket/a b/']\nvalidation: {datasets: [held]}")

    spec = load_spec(tmp_path / "spec.yaml")

    assert (spec.datasets[0].path, spec.validation.datasets[0].path) == ("s3://bucket/a b/", str(tmp_path / "held"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 2**21, "larger than 1 MiB"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "aliases"),
        (
            "a0: &a0 {x: y}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)),
            "aliases",
        ),
        ("datasets: &self [*self]", "nested too deeply"),
        ("steps: " + "[" * 40 + "]" * 40, "nested too deeply"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=["size", "aliases", "merges", "cycle", "depth", "json depth"],
)
def test_a_spec_past_a_limit_is_refused(text, message, tmp_path):
    (tmp_path / "spec.yaml").write_text(text)

    with pytest.raises(RefusedError, match=message):
        load_spec(tmp_path / "spec.yaml")


def test_a_value_that_yaml_would_take_for_a_comment_is_refused(tmp_path):
    (tmp_path / "spec.yaml").write_text("datasets: #ours\n- path: a\n  trigger: # none\n  background: #000000")

    with pytest.raises(RefusedError, match="line 4: background has no value"):
        load_spec(tmp_path / "spec.yaml")


@pytest.mark.parametrize(("stray", "words"), [(b"\xe9", "is not utf-8 text"), (b"\x07", "control character")])
def test_a_stray_byte_is_named_by_its_line_and_garbles_nothing(stray, words, tmp_path):
    (path := tmp_path / "spec.yaml").write_bytes(
        "datasets: [{path: renée}]\nsteps: 1\n# caf".encode() + stray + b" x\n"
    )

    with pytest.raises(RefusedError, match=f"line 3: .*{words}"):
        load_spec(path)


@pytest.mark.parametrize(
    ("trainer", "text"),
    [
        ("kohya", 'pretrained_model_name_or_path = "x"\nnetwork_dim = 4\n'),
        ("ai-toolkit", "---\njob: extension\nconfig: {name: fox}\n"),
        ("onetrainer", '{"training_method": "LORA"}'),
        ("simpletuner", '{"--data_backend_config": "data.json"}'),
    ],
)
def test_another_trainers_config_is_refused_with_the_command_that_imports_it(trainer, text, tmp_path):
    (file := tmp_path / "my config").write_text(text)

    with pytest.raises(RefusedError, match=f"tunerd import {trainer} '{file}'"):
        load_spec(file)
