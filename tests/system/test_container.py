import json
import os

import pytest
import yaml

from tests.support.containers import PODMAN
from tests.support.daemon import eventually
from tests.support.programs import REPOSITORY, free_port, http_status, run
from tunerd import Client, Credentials
from tunerd_proto.text import to_yaml

pytestmark = [pytest.mark.system, pytest.mark.timeout(2400)]

# podman may take any time to answer, so a run that is to be stopped gets its real length only afterwards.
# Its only checkpoint until then is the one that the stop saves.
ENDLESS = ("steps=1000000", "checkpoint.every=0")


def test_a_run_stopped_with_its_container_ends_on_the_same_bits_in_the_next(
    containers, data_volume, make_spec, tmp_path
):
    (tmp_path / "data" / "token").write_text("the-token\n")
    api, monitoring = (f"127.0.0.1:{free_port()}" for _ in range(2))
    settings = {"LISTEN": api, "METRICS_LISTEN": monitoring, "TOKEN_FILE": "/data/token", "ALLOW_PATH": "/data"}
    options = [f"--env=TUNERD_{name}={value}" for name, value in settings.items()]
    options += ["--network=host", "--user=4321:4321", "--cpus=1", "--memory=6g", data_volume]

    def start():
        container = containers.start(options)
        eventually(lambda: http_status(f"http://{monitoring}/readyz") == 200)
        return container

    first = start()
    with Client(api, credentials=Credentials("the-token")) as client:
        machine = client.capabilities().machine
        # This optimizer is compiled, and this quantization's library would write beside its own code.
        needy = ("optimizer.name=adamw8bit-torchao", "model.quantization=int4-quanto", "lora.rank=64")
        spec = client.upload(make_spec("model.path=/data/model", *ENDLESS, *needy))
        stopped = client.start(spec)
        stopped.wait(step=10)
        run(*PODMAN, "healthcheck", "run", first)

        assert containers.stop(first) == 0
        start()

        saved = stopped.status().checkpoints[0].step
        stopped.wait(step=saved + 10)
        spec.steps = stopped.pause(hold=True).step + 2
        stopped.update({"steps": spec.steps})
        stopped.resume()
        finished, twin = stopped.wait(), client.start(spec)
        twin.wait()
        ours, theirs = (each.download(tmp_path / each.id)[0].read_bytes() for each in (stopped, twin))
        for needs in (("compile=always", "batch_size=1"), ("processes=2",)):
            assert client.start(client.upload(make_spec("model.path=/data/model", *needs))).wait().attempt == 1
    assert (finished.attempt, ours) == (2, theirs)
    assert saved >= 10
    assert (machine.threads, machine.devices[-1].memory_bytes) == (1, 6 * 2**30)


def test_the_image_does_not_start_unlocked(containers):
    container = containers.start(["--network=none"])

    assert containers.wait(container) == 2
    assert "--token-file" in containers.log(container)


def test_the_example_job_is_not_a_success_when_it_is_stopped_and_its_next_pod_resumes(
    containers, data_volume, make_spec, tmp_path
):
    *_, job = yaml.safe_load_all((REPOSITORY / "examples" / "kubernetes-job.yaml").read_text())
    (pod,) = job["spec"]["template"]["spec"]["containers"]
    spec = make_spec("model.path=/data/model", "datasets[0].path=/data/images", *ENDLESS)
    (tmp_path / "spec.yaml").write_text(to_yaml(spec))
    options = ["--network=none", data_volume, f"--volume={tmp_path / 'spec.yaml'}:/etc/spec/spec.yaml:ro"]
    options += [f"--env={each['name']}={each['value']}" for each in pod["env"]]
    first = containers.start(options, pod["args"])
    eventually(lambda: "step 1/" in containers.log(first))

    code = containers.stop(first)

    rules = job["spec"]["podFailurePolicy"]["rules"]
    actions = [rule["action"] for rule in rules if code in rule.get("onExitCodes", {}).get("values", ())]
    assert actions == ["Ignore"], f"It exited with {code}:\n{containers.log(first)}"
    saved = int(max(containers.names_in("out/.tunerd/runs/train/checkpoints")).removeprefix("step-"))
    second = containers.start(options, [*pod["args"], f"--set=steps={saved + 10}", "--json"])
    assert containers.wait(second) == 0, containers.log(second)
    assert f"RUNNING at step {saved}." in containers.log(second)
    finished = json.loads(run(*PODMAN, "logs", second).stdout)
    assert (finished["step"], finished["attempt"]) == (saved + 10, 2)
    assert [each["step"] for each in finished["checkpoints"]] == [saved, saved + 10]


def test_the_compose_file_is_valid_and_mounts_what_exists(tmp_path):
    folder = REPOSITORY / "docker"
    files = ("-f", folder / "compose.yaml", "-f", folder / "compose.gpu.yaml")

    resolved = run("docker-compose", *files, "config", "--format=json", env=os.environ | {"TUNERD_DATA": str(tmp_path)})

    services = json.loads(resolved.stdout)["services"].values()
    sources = [volume["source"] for each in services for volume in each["volumes"] if volume["type"] == "bind"]
    assert len(sources) == 7
    assert all(map(os.path.exists, sources))
    assert {port["host_ip"] for each in services for port in each["ports"]} == {"127.0.0.1"}
