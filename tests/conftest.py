import json
import os
from contextlib import closing

from tests.support.stock import shrink_qwen_references

os.environ["HF_HUB_OFFLINE"] = "1"  # Before the Hub client is imported. Tests that need the real Hub say so.

import pytest
from filelock import FileLock
from google.protobuf.json_format import MessageToDict
from hypothesis import settings

from tests.support import models as tiny
from tests.support.daemon import Daemon
from tests.support.data import write_images
from tests.support.hub import Hub
from tests.support.s3 import S3Server
from tests.support.scorers import write_scorer
from tunerd import load_spec
from tunerd_server.jobs.launcher import Launcher

DEVICE = os.environ.get("TUNERD_TEST_DEVICE", "cpu")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_folder(tmp_path_factory, worker_id):
    """One for all of pytest's workers. They and their daemons keep their compiled code and file hashes in it."""
    folder = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder / "compiled"))
        patch.setenv("HF_ASSETS_CACHE", str(folder / "assets"))
        patch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(folder / "assets"))
        yield folder


@pytest.fixture(scope="session")
def models(shared_folder):
    class BuiltOnDemand(dict):
        def __missing__(self, family):
            with FileLock(shared_folder / "models.lock"):
                folder = shared_folder / "models" / family
                return folder if folder.exists() else tiny.build(family, folder)

    return BuiltOnDemand()


@pytest.fixture(autouse=True)
def small_qwen_references(monkeypatch):
    shrink_qwen_references(monkeypatch)


@pytest.fixture(params=tiny.FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def other_images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("other-images"), seed=1)


@pytest.fixture(scope="session")
def scorer(tmp_path_factory):
    return write_scorer(tmp_path_factory.mktemp("scorer"))


@pytest.fixture(scope="session")
def make_spec(models, images):
    """A short LoRA run on a tiny model. The arguments are `--set` overrides."""

    def make(*overrides, family="sd3"):
        spec = {
            "model": {"path": models[family], "max_text_tokens": tiny.text_tokens(family)},
            "device": DEVICE,
            "precision": "fp32",
            "deterministic": DEVICE != "cpu",
            "steps": 4,
            "batch_size": 2,
            "caption_dropout": 0 if family == "ddpm" else 0.2,
            "optimizer": {"learning_rate": 1e-3},
            "datasets": [{"path": images, "resolution": 32}],
            "validation": {"inference_steps": 2},
        }
        return tiny.with_stills(tiny.with_own_references(load_spec(spec, overrides), family), family)

    return make


@pytest.fixture
def spec_file(make_spec, tmp_path):
    path = tmp_path / "spec.json"
    path.write_text(json.dumps(MessageToDict(make_spec(), preserving_proto_field_name=True)))
    return path


@pytest.fixture(scope="session")
def hub():
    with Hub() as hub:
        yield hub
        hub.shutdown()


@pytest.fixture(scope="session")
def shared_s3():
    with closing(S3Server()) as server:
        yield server


@pytest.fixture
def s3(shared_s3):
    yield shared_s3
    shared_s3.fault = lambda method, path: None


@pytest.fixture(scope="session")
def shared_daemon(tmp_path_factory, hub, shared_s3):
    folder = tmp_path_factory.mktemp("daemon")
    hub_settings = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "hub")}
    daemon = Daemon(folder, env=hub_settings | shared_s3.env)
    yield daemon
    daemon.close()


@pytest.fixture(scope="session")
def launcher():
    """For a daemon in this process."""
    with closing(Launcher(stall_seconds=600)) as launcher:
        yield launcher


@pytest.fixture
def daemon(shared_daemon):
    """The shared daemon, with its device free again after the test."""
    yield shared_daemon
    shared_daemon.cancel_all()


@pytest.fixture
def own_daemon(tmp_path):
    """For a test that stops or kills the daemon."""
    daemon = Daemon(tmp_path)
    yield daemon
    daemon.close()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for kind in ("slow", "full"):
            spared = item.get_closest_marker(f"{kind}_unless")
            if spared and any(item.callspec.params[name] not in values for name, values in spared.kwargs.items()):
                item.add_marker(kind)
