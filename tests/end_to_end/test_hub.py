"""Models by Hub id, against a stand-in Hub."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from tests.support.daemon import events_of, eventually
from tests.support.hub import COMMIT
from tests.support.single_files import write_single_file
from tests.support.stock import stock_pipeline, with_fp16_variants
from tunerd import FailedError, RefusedError
from tunerd_proto.v1.run_pb2 import RUN_STATE_QUEUED
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.storage.hub import try_pushing

UNNEEDED = (
    "sd3_single_file.safetensors",
    "README.md",
    "text_encoders/t5xxl_fp16.safetensors",
    "vae/diffusion_pytorch_model.bin",
    "vae/diffusion_pytorch_model.fp16.safetensors",
    "transformer/model.onnx",
)

SCOPE = {"entity": {"type": "org", "name": "acme"}, "permissions": ["repo.content.read", "repo.write"]}


def fetched_from(hub, repo):
    return {name for each, name in hub.fetched if each == repo}


def test_only_the_needed_files_are_fetched_and_then_work_without_the_hub(
    daemon, hub, models, make_spec, tmp_path, monkeypatch
):
    folder = hub.repos["acme/tiny"] = shutil.copytree(models["sd3"], tmp_path / "repo")
    needed = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    for name in UNNEEDED:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("unneeded")
    spec = make_spec("model.path=acme/tiny")

    assert daemon.client.check(spec).spec.model.revision == COMMIT
    assert all(name.endswith(".json") for name in fetched_from(hub, "acme/tiny"))
    monkeypatch.setattr(hub, "down", True)
    with pytest.raises(FailedError, match="the Hub cannot be reached"):  # Its configs alone are not the model.
        daemon.client.check(spec)
    monkeypatch.setattr(hub, "down", False)
    (abandoned := daemon.state.parent / "hub/hub/models--acme--tiny/blobs/0123.4567.incomplete").write_text("half")
    run = daemon.client.start(spec)

    assert daemon.weights(run) == daemon.weights(daemon.client.start(make_spec()))
    assert fetched_from(hub, "acme/tiny") == needed
    assert not abandoned.exists()
    *_, last = (event.progress for event in events_of(run, "progress") if event.progress.phase == "download")
    assert last.done == last.total == sum((folder / name).stat().st_size for name in needed)
    monkeypatch.setattr(hub, "down", True)
    assert daemon.client.start(spec).wait().spec.model.revision == COMMIT


@pytest.mark.parametrize(
    ("settings", "in_fp16"),
    [
        ("precision=bf16", {"unet", "text_encoder", "text_encoder_2"}),
        ("precision=fp32", set()),
        ("precision=bf16 method=full", set()),
    ],
)
def test_frozen_weights_are_fetched_in_half_precision_when_they_are_used_so(
    settings, in_fp16, daemon, hub, models, make_spec, tmp_path
):
    repo = f"acme/{tmp_path.name}"
    hub.repos[repo] = with_fp16_variants(models["sdxl"], tmp_path / "repo")

    daemon.client.start(make_spec(f"model.path={repo}", *settings.split(), family="sdxl")).wait()

    weights = sorted(name for name in fetched_from(hub, repo) if name.endswith(".safetensors"))
    assert [name.partition("/")[0] for name in weights] == ["text_encoder", "text_encoder_2", "unet", "vae"]
    assert {name.partition("/")[0] for name in weights if ".fp16." in name} == in_fp16


def test_a_run_that_must_fetch_its_model_again_gets_the_variant_that_it_had(daemon, hub, models, make_spec, tmp_path):
    hub.repos["acme/evicted"] = with_fp16_variants(models["sdxl"], tmp_path / "repo")
    (parent := daemon.client.start(make_spec("model.path=acme/evicted", family="sdxl"))).wait()
    shutil.rmtree(daemon.state.parent / "hub/hub/models--acme--evicted")

    spec = make_spec("model.path=acme/evicted", "precision=bf16", "steps=5", family="sdxl")

    assert daemon.client.start(spec, origin=(parent.id, 4)).wait().step == 5
    assert not [name for name in fetched_from(hub, "acme/evicted") if ".fp16." in name]


@contextmanager
def slow_downloads(hub):
    hub.serves_weights.clear()
    try:
        yield
    finally:
        hub.serves_weights.set()


def test_a_run_leaves_the_device_to_others_while_it_downloads_and_keeps_its_place(
    daemon, hub, models, make_spec, tmp_path
):
    hub.repos["acme/slow"] = with_fp16_variants(models["sdxl"], tmp_path / "repo")
    daemon.client.start(make_spec("model.path=acme/slow", family="sdxl")).wait()  # The other variant is no help.
    with slow_downloads(hub):
        downloading = daemon.client.start(make_spec("model.path=acme/slow", "precision=bf16", family="sdxl"))
        training, _ = (daemon.client.start(make_spec("steps=1e6")) for _ in range(2))
        training.wait(step=2, timeout=120)
        assert (downloading.status().state, downloading.status().device) == (RUN_STATE_QUEUED, "")
    next(event for event in downloading.watch(timeout=120) if event.progress.phase == "hash model files")
    eventually(lambda: not daemon.jobs("pin"))
    training.wait(step=training.status().step + 20)

    training.cancel()

    assert downloading.wait(timeout=120).step == 4


def test_runs_that_wait_for_one_download_get_the_device_by_their_priority(daemon, hub, models, make_spec):
    hub.repos["acme/wanted"] = models["sd3"]
    with slow_downloads(hub):
        runs = [daemon.client.start(make_spec("model.path=acme/wanted"), priority=each) for each in (1, 0, 2)]

    ends = [run.wait().end_time.ToNanoseconds() for run in runs]

    assert ends[2] < ends[0] < ends[1]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["acme/partly-fp16", "acme/carded-mixes/mix.safetensors"])
@pytest.mark.full_unless(path=["acme/partly-fp16"])
def test_the_card_of_a_model_from_the_hub_generates_an_image(path, daemon, hub, models, make_spec, tmp_path):
    base = hub.repos["acme/partly-fp16"] = with_fp16_variants(models["sdxl"], tmp_path / "base")
    for variant in base.glob(
        "*/diffusion_pytorch_model.fp16.*"
    ):  # As in SD 3.5, where only the text encoders have one.
        variant.unlink()
    mixes = hub.repos["acme/carded-mixes"] = tmp_path / "mixes"
    mixes.mkdir()
    write_single_file("sdxl", stock_pipeline(models["sdxl"]), mixes / "mix.safetensors")
    pipeline = ["model.pipeline=acme/partly-fp16"] if "mix" in path else []
    run = daemon.client.start(make_spec(f"model.path={path}", "precision=bf16", *pipeline, family="sdxl"))
    run.wait()
    run.download(tmp_path / "out")
    program = re.search(r"```python(.*?)```", (tmp_path / "out" / "README.md").read_text(), re.DOTALL)[1]
    env = os.environ | {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hub")}

    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path / "out", env=env, capture_output=True, text=True
    )

    assert result.returncode == 0, result.stderr
    assert (tmp_path / "out" / "image.png").exists()


@pytest.mark.parametrize(
    ("overrides", "code", "advice"),
    [
        (["model.path=acme/gated"], "MODEL_GATED", "Accept its licence"),
        (["model.path=acme/absent"], "MODEL_NOT_FOUND", "set HF_TOKEN"),
        (["model.path=acme/gated", "model.revision=v9"], "MODEL_NOT_FOUND", "Name a branch"),
        (["model.path=acme/while-down"], "HUB_UNREACHABLE", "download the model elsewhere"),
    ],
)
def test_a_model_that_cannot_be_had_says_what_to_do(
    overrides, code, advice, daemon, hub, models, make_spec, monkeypatch
):
    hub.repos["acme/gated"] = models["sd3"]
    hub.gated.add("acme/gated")
    monkeypatch.setattr(hub, "down", code == "HUB_UNREACHABLE")

    with pytest.raises(FailedError if hub.down else RefusedError) as raised:  # Exit codes 1 and 2.
        daemon.client.start(make_spec(*overrides))

    (problem,) = raised.value.problems
    assert problem.code == code
    assert advice in problem.fix


def test_a_model_that_the_disk_cannot_hold_is_refused_before_its_download(daemon, hub, models, make_spec, tmp_path):
    folder = hub.repos["acme/huge"] = shutil.copytree(models["sd3"], tmp_path / "repo")
    os.truncate(folder / "vae/diffusion_pytorch_model.safetensors", 2 * shutil.disk_usage(daemon.state).total)

    with pytest.raises(RefusedError) as raised:
        daemon.client.check(make_spec("model.path=acme/huge"))

    assert [(each.code, each.field) for each in raised.value.problems] == [("DISK_TOO_SMALL", "model.path")]
    assert all(name.endswith(".json") for name in fetched_from(hub, "acme/huge"))
    daemon.client.check(make_spec("model.path=acme/huge"), assume_device="rtx4090")


def test_one_file_of_a_repository_is_checked_by_its_header_and_then_fetched_alone(
    daemon, hub, models, make_spec, tmp_path
):
    hub.repos |= {"acme/base": models["sd"], "acme/mixes": tmp_path}
    for name in ("mix", "other"):
        write_single_file("sd", stock_pipeline(models["sd"]), tmp_path / f"{name}.safetensors")
    spec = make_spec("model.path=acme/mixes/mix.safetensors", "model.pipeline=acme/base", family="sd")

    assert (daemon.client.check(spec).family, fetched_from(hub, "acme/mixes")) == ("sd", set())
    run = daemon.client.start(spec)

    assert daemon.weights(run) == daemon.weights(daemon.client.start(make_spec(family="sd")))
    assert fetched_from(hub, "acme/mixes") == {"mix.safetensors"}
    assert not [name for name in fetched_from(hub, "acme/base") if name.endswith(".safetensors")]


def test_the_result_is_pushed_to_a_private_repository_with_its_card(daemon, hub, models, make_spec, tmp_path):
    hub.repos["acme/carded"] = models["sd3"]
    run = daemon.client.start(make_spec("model.path=acme/carded", "export=hf://acme/fox"))
    run.wait()

    files = {path.name: path.read_bytes() for path in run.download(tmp_path)}

    card = hub.pushed["acme/fox"]["README.md"]
    assert (hub.pushed["acme/fox"], hub.private["acme/fox"]) == (files | {"README.md": card}, True)
    assert ModelCard(card.decode()).data.base_model == "acme/carded"
    assert COMMIT.encode() in card


def test_nothing_that_is_pushed_names_a_folder_or_a_bucket_and_names_stay_text(
    daemon, hub, s3, models, images, make_spec, tmp_path
):
    name = "a` <img src=x> | [link](x).safetensors"
    file = write_single_file("sd", stock_pipeline(models["sd"]), tmp_path / name)
    bucket = s3.bucket(images)
    settings = (f"model.pipeline={models['sd']}", f"datasets[0].path=s3://{bucket}/data", f"export=s3://{bucket}/out")
    spec = make_spec("method=full", *settings, "steps=1", family="sd")
    spec.model.path = str(file)
    spec.validation.prompts.append("a fox\n```\n<script>x</script>")
    (run := daemon.client.start(spec)).wait()

    run.export_to("hf://acme/public")

    pushed = hub.pushed["acme/public"]
    assert not [
        word for word in (bucket, str(tmp_path), str(models["sd"].parent)) if word.encode() in b"".join(pushed.values())
    ]
    for card in (pushed["README.md"].decode(), run.download(tmp_path / "out")[-1].read_text()):
        page = MarkdownIt().enable("table").render(card)
        assert ("&lt;img src=x&gt;" in page, re.search("<(img|script|a )", page)) == (True, None)


def test_the_right_to_push_is_tried_first_and_a_failed_push_fails_the_run(daemon, hub, make_spec):
    spec = make_spec("export=hf://acme/theirs")
    run = daemon.client.start(spec, paused=True)
    assert "acme/theirs" not in hub.private
    hub.denied.add("acme/theirs")
    run.resume()

    assert (daemon.cli("wait", run.id).returncode, run.status().problems[0].code) == (1, "PUSH_FAILED")
    with pytest.raises(RefusedError, match="HF_TOKEN that may write"):
        daemon.client.check(spec)
    hub.denied.clear()
    run.resume()
    assert (run.wait().step, len(hub.pushed["acme/theirs"])) == (4, 2)


@pytest.mark.parametrize(
    ("token", "owner", "may"),
    [
        ({"role": "write"}, "Me", True),
        ({"role": "write"}, "acme", True),
        ({"role": "write"}, "readers", False),
        ({"role": "write"}, "strangers", False),
        ({"role": "read"}, "me", False),
        ({"role": "fineGrained", "fineGrained": {"scoped": [SCOPE]}}, "acme", True),
        ({"role": "fineGrained", "fineGrained": {"scoped": [SCOPE]}}, "me", False),
    ],
)
def test_the_right_to_create_a_repository_is_told_from_the_token(token, owner, may, hub, monkeypatch):
    orgs = [{"name": "acme", "roleInOrg": "write"}, {"name": "readers", "roleInOrg": "read"}]
    monkeypatch.setattr(hub, "account", {"name": "me", "orgs": orgs, "auth": {"accessToken": token}})
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "hf_a_token")

    with nullcontext() if may else pytest.raises(ProblemError, match="may not create"):
        try_pushing(f"hf://{owner}/new")


def test_a_push_is_refused_where_old_shards_or_the_base_model_lie(daemon, hub, models, make_spec, tmp_path):
    stock_pipeline(models["sd3"]).save_pretrained(tmp_path, max_shard_size="20KB")
    hub.repos["acme/sharded"] = tmp_path
    (run := daemon.client.start(make_spec("method=full", "steps=1"))).wait()

    with pytest.raises(FailedError, match="old weights"):
        run.export_to("hf://acme/sharded")
    with pytest.raises(RefusedError, match="reads its model from that repository"):
        daemon.client.check(make_spec("model.path=acme/sharded", "export=hf://acme/sharded"))
