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


@pytest.mark.parametrize(("ceiling", "codes"), [(100, [0, 0, 0, 0]), (0.001, [0, 3, 0])])
def test_the_example_workflows_steps_train_gate_and_report(ceiling, codes, locked_daemon, make_spec, tmp_path):
    (tmp_path / "spec.yaml").write_text(
        to_yaml(make_spec("validation.split=2", f"gates.max_validation_loss={ceiling}"))
    )
    env = os.environ | {"TUNERD_SERVER": locked_daemon.address, "TUNERD_TOKEN": "the-token", "RUN": "ci-1-1"}
    env |= {"GITHUB_STEP_SUMMARY": str(tmp_path / "page.md"), "PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}
    found = []

    for step in yaml.safe_load(EXAMPLE.read_text())["jobs"]["train"]["steps"]:
        if "tunerd " in step.get("run", "") and ("!cancelled" in step["if"] if "if" in step else not any(found)):
            found.append(run("bash", "-ec", step["run"], env=env, cwd=tmp_path, check=False).returncode)

    assert found == codes
    assert (tmp_path / "result" / "pytorch_lora_weights.safetensors").exists() == (3 not in codes)
    assert ("missed a quality gate" in (tmp_path / "page.md").read_text()) == (3 in codes)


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


def test_a_browser_shows_the_report_with_its_text_as_text(daemon, make_spec, tmp_path):
    prompt = '"><script>document.title = "broken into"</script>'
    spec = make_spec()
    spec.validation.prompts.append(prompt)
    run_id = daemon.client.start(spec).wait().id
    daemon.cli("report", run_id, "--output", tmp_path)
    # The page's policy would stop a script too, and hide a fault in the escaping.
    page = re.sub(r'<meta http-equiv="Content-Security-Policy".*?>', "", (tmp_path / "report.html").read_text())
    page += "<script>onload = () => document.body.append(`widths ${[...document.images].map(i => i.naturalWidth)}.`)"
    page += "</script>"
    (tmp_path / "probed.html").write_text(page)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path}/profile"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)

    shown = run("chromium", *flags, "--dump-dom", (tmp_path / "probed.html").as_uri()).stdout

    assert f"<title>{run_id}: succeeded</title>" in shown
    assert "widths 32,32." in shown
