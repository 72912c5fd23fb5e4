"""The plain install, outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def wheel(folder):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the working tree as it is now, committed or not."""
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "tunerd-demo"))
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Test"],
    ):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return f"git+{folder.as_uri()}"


@pytest.mark.slow
@pytest.mark.full_unless(source=[wheel])
@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_plain_install_is_a_working_client_without_torch(source, daemon, spec_file, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python, tunerd = tmp_path / "venv/bin/python", tmp_path / "venv/bin/tunerd"

    installed = run(
        python, "-m", "pip", "install", "-c", ROOT / "constraints.txt", source(tmp_path / "source"), cwd=tmp_path
    )

    assert installed.returncode == 0, installed.stderr
    assert "No module named 'torch'" in run(python, "-c", "import torch", cwd=tmp_path).stderr
    assert run(python, "-c", "import tunerd_server, tunerd_trainer.core.journal", cwd=tmp_path).returncode == 0
    assert run(tunerd, "start", spec_file, "--wait", "--server", daemon.address, cwd=tmp_path).returncode == 0
    listed = run(python, "-X", "importtime", tunerd, "list", "--server", daemon.address, cwd=tmp_path)
    assert "SUCCEEDED" in listed.stdout
    imported = {line.rpartition("|")[2].strip() for line in listed.stderr.splitlines()}
    assert imported & {"grpc", "rich", "yaml", "tunerd.ui", "http.server"} == {"grpc"}  # What keeps it quick.
    assert {path.suffix for path in tmp_path.glob("venv/lib/*/site-packages/tunerd/ui/live.*")} == {".css", ".js"}
    assert (
        run(
            tunerd,
            "compare",
            listed.stdout.splitlines()[1].split()[0],
            "--output=a.html",
            "--server",
            daemon.address,
            cwd=tmp_path,
        ).returncode
        == 0
    )
    for command in (["serve"], ["demo"], ["train", spec_file, "--output", "out"]):
        refused = run(tunerd, *command, cwd=tmp_path)
        assert (refused.returncode, "tunerd[server]" in refused.stderr) == (2, True)
