"""The product's image under podman, locked down as Kubernetes' `restricted` level would have it."""

import os
import tempfile
import uuid
from pathlib import Path

from tests.support.programs import REPOSITORY, run

PODMAN = ("podman", "--runtime", "runc")
LOCKED_DOWN = ("--pull=never", "--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges")
LIMITS = ("--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096")  # podman's own may be above the host's.
IMAGE, LOCAL_BASE = "localhost/tunerd-test", "localhost/tunerd-test-base"


def build_image(work):
    """On TUNERD_TEST_BASE_IMAGE; or, since a registry may be out of reach, on a Debian that is made here and kept."""
    base = os.environ.get("TUNERD_TEST_BASE_IMAGE", LOCAL_BASE)
    if base == LOCAL_BASE and run(*PODMAN, "image", "exists", base, check=False).returncode:
        run("mmdebstrap", "--variant=apt", "bookworm", work / "base.tar")
        run(*PODMAN, "import", work / "base.tar", base)
    options = [f"--build-arg=BASE_IMAGE={base}", f"--build-arg=TORCH_INDEX_URL={os.environ.get('TORCH_INDEX_URL', '')}"]
    if Path(wheels := os.environ.get("PIP_FIND_LINKS", "absent")).is_dir():
        options.append(f"--build-context=wheels={wheels}")
    if authorities := os.environ.get("SSL_CERT_FILE"):
        options.append(f"--secret=id=ca,src={authorities}")
    dockerfile = REPOSITORY / "docker" / "Dockerfile"
    run(
        *PODMAN,
        "build",
        "--format=docker",
        "--network=host",
        *LIMITS,
        *options,
        "-t",
        IMAGE,
        "-f",
        dockerfile,
        REPOSITORY,
    )


class Containers:
    """They share one new volume."""

    def __init__(self):
        self._volume, self._ids = f"tunerd-test-{uuid.uuid4().hex}", []

    def start(self, options, arguments=()):
        volume = f"--volume={self._volume}:/var/lib/tunerd"
        self._ids.append(
            run(*PODMAN, "run", "-d", *LOCKED_DOWN, *LIMITS, volume, *options, IMAGE, *arguments).stdout.strip()
        )
        return self._ids[-1]

    def log(self, container):
        result = run(*PODMAN, "logs", container)
        return result.stdout + result.stderr

    def wait(self, container):
        return int(run(*PODMAN, "wait", container).stdout)

    def stop(self, container):
        run(*PODMAN, "stop", "--time=30", container)
        return self.wait(container)

    def names_in(self, folder):
        """Of a folder in the volume."""
        lister = self.start(["--network=none", "--entrypoint=ls"], [folder])
        assert self.wait(lister) == 0, self.log(lister)
        return self.log(lister).split()

    def execute(self, container, *command, env=()):
        return run(*PODMAN, "exec", *(f"--env={each}" for each in env), container, *command, check=False)

    def close(self):
        for container in self._ids:
            run(*PODMAN, "rm", "--force", "--time=0", container)
        run(*PODMAN, "volume", "rm", "--force", self._volume, check=False)


if __name__ == "__main__":  # For .ci/run, which builds the image while it installs.
    with tempfile.TemporaryDirectory() as folder:
        build_image(Path(folder))
