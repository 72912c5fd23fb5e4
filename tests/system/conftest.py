import os
import shutil
from contextlib import closing

import pytest
from filelock import FileLock

from tests.support.containers import Containers, build_image
from tests.support.programs import run


@pytest.fixture(scope="session")
def image(shared_folder, tmp_path_factory):
    """Built once for all of pytest's workers: even with every layer cached, a build stalls podman for many seconds."""
    if os.environ.get("TUNERD_TEST_IMAGE_IS_BUILT"):
        return
    with FileLock(shared_folder / "image.lock"):
        if not (built := shared_folder / "image.built").exists():
            build_image(tmp_path_factory.mktemp("image"))
            built.touch()


@pytest.fixture
def containers(image):
    with closing(Containers()) as containers:
        yield containers


@pytest.fixture
def data_volume(models, images, tmp_path):
    """The option that mounts a model at /data/model and images at /data/images, for any user to read."""
    shutil.copytree(models["sd3"], tmp_path / "data" / "model")
    shutil.copytree(images, tmp_path / "data" / "images")
    run("chmod", "-R", "a+rX", tmp_path / "data")
    return f"--volume={tmp_path / 'data'}:/data:ro"
