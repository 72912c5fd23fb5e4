import json
import os
import re
import sys
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from tests.support.daemon import Daemon
from tests.support.programs import REPOSITORY, run
from tunerd_proto.text import to_yaml

pytestmark = pytest.mark.system

EXAMPLE = REPOSITORY / "examples" / "github-finetune.yaml"


@pytest.fixture
def locked_daemon(tmp_path, models, other_images):
    (tmp_path / "token").write_text("the-token")
    with closing(
        Daemon(
            tmp_path, f"--token-file={tmp_path}/token", f"--allow-path={models['sd3']}", f"--allow-path={other_images}"
        )
    ) as daemon:
        yield daemon


def test_the_workflows_are_valid():
    assert run("actionlint", EXAMPLE, *(REPOSITORY / ".github" / "workflows").iterdir()).stdout == ""


def run_workflow(daemon, spec, folder, run_id, pull_request=""):
    """Runs the example's own steps as a runner would. Returns the names of those that failed, with their codes."""
    (folder := folder / run_id).mkdir()
    (folder / "spec.yaml").write_text(to_yaml(spec))
    (folder / "gh").write_text('#!/bin/sh\ntest "$1 $2 $4" = "pr comment --body-file" && cp "$5" "comment-on-$3.md"\n')
    (folder / "gh").chmod(0o755)
    env = os.environ | {"TUNERD_SERVER": daemon.address, "TUNERD_TOKEN": "the-token", "RUN": run_id}
    env |= {
        "GITHUB_STEP_SUMMARY": "page.md",
        "GITHUB_ENV": "env",
        "GITHUB_REPOSITORY": "org/foxes",
        "GITHUB_SHA": "abc",
    }
    env |= {"PULL_REQUEST": pull_request, "GITHUB_REF": "refs/pull/7/merge" if pull_request else "refs/heads/main"}
    env["PATH"], failed = f"{folder}:{Path(sys.executable).parent}:{env['PATH']}", []
    (folder / "env").touch()
    for step in yaml.safe_load(EXAMPLE.read_text())["jobs"]["train"]["steps"]:
        condition = step.get("if", "")
        is_due = "!cancelled()" in condition or not (failed or "cancelled()" in condition)
        if "tunerd " in step.get("run", "") and is_due and (pull_request or "PULL_REQUEST" not in condition):
            env |= dict(line.split("=", 1) for line in (folder / "env").read_text().splitlines())
            code = run("bash", "-ec", step["run"], env=env, cwd=folder, check=False).returncode
            failed += [(step["name"], code)] if code else []
    return failed


def test_the_example_workflow_trains_main_and_gates_pull_requests_on_it(locked_daemon, make_spec, tmp_path):
    runs = {"early": (2, "7"), "main": (10, ""), "better": (20, "7"), "worse": (1, "7")}
    learns = ("validation.split=2", "optimizer.learning_rate=3e-2")

    failed = [
        run_workflow(locked_daemon, make_spec(*learns, f"steps={steps}"), tmp_path, name, pull_request)
        for name, (steps, pull_request) in runs.items()
    ]

    assert failed == [[], [], [], [("Train, and apply the gates", 3)]]
    saved = [(tmp_path / name / "result" / "pytorch_lora_weights.safetensors").exists() for name in runs]
    assert saved == [True, True, True, False]
    assert "missed a quality gate" in (tmp_path / "worse" / "page.md").read_text()
    comments = {path.parent.name: path.read_text() for path in tmp_path.glob("*/comment-on-7.md")}
    assert {name: re.findall(r"^\| \d \| (\w+) \| \d", text, re.MULTILINE) for name, text in comments.items()} == {
        "early": ["early"],
        "better": ["better", "main"],
        "worse": ["main", "worse"],
    }


def test_grpcurl_starts_and_watches_a_run_by_reflection_alone(locked_daemon, models, other_images):
    spec = {"model": {"path": str(models["sd3"]), "max_text_tokens": 6}, "steps": 3}
    spec["datasets"] = [{"path": str(other_images), "resolution": "32"}]

    def grpcurl(method, request, token="the-token"):
        options = ("-plaintext", "-H", f"authorization: Bearer {token}", "-d", json.dumps(request))
        return run("grpcurl", *options, locked_daemon.address, f"tunerd.v1.TunerService/{method}", check=False)

    started = grpcurl("CreateRun", {"run_id": "fox", "spec": spec})
    watched = grpcurl("WatchRun", {"run_id": "fox"})

    assert json.loads(started.stdout)["id"] == "fox"
    assert re.findall(r"RUN_STATE_(\w+)", watched.stdout) == ["QUEUED", "PREPARING", "RUNNING", "SUCCEEDED"]
    assert "Unauthenticated" in grpcurl("GetRun", {"run_id": "fox"}, "another").stderr
