"""Models by Hub id, against a stand-in Hub."""

import shutil

import pytest

from tests.support.daemon import events_of
from tests.support.hub import COMMIT
from tunerd import RefusedError

UNNEEDED = (
    "sd3_single_file.safetensors",
    "README.md",
    "text_encoders/t5xxl_fp16.safetensors",
    "vae/diffusion_pytorch_model.bin",
    "vae/diffusion_pytorch_model.fp16.safetensors",
    "transformer/model.onnx",
)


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
    with pytest.raises(RefusedError, match="the Hub cannot be reached"):  # Its configs alone are not the model.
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

    with pytest.raises(RefusedError) as raised:
        daemon.client.start(make_spec(*overrides))

    (problem,) = raised.value.problems
    assert problem.code == code
    assert advice in problem.fix
