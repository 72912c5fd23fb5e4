import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.support.certificates import write_certificates
from tests.support.daemon import Daemon, cli
from tests.support.data import write_images
from tests.support.programs import http_status
from tunerd import Client, Credentials, FailedError, RefusedError, UnreachableError
from tunerd_proto.v1 import service_pb2 as api
from tunerd_proto.v1.run_pb2 import RUN_STATE_PAUSED

FULL, READ, HUB, PASSWORD = "the-full-token", "the-read-token", "hf_the_hub_token", "the-password"
DENIALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
ESCAPE = "\x1b]0;title\x07\n::error::forged"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, models, images):
    """The daemon may use `allowed`, and not its neighbour `allowed-not`."""
    folder = tmp_path_factory.mktemp("locked")
    for name in ("allowed", "allowed-not"):
        shutil.copytree(models["sd3"], folder / name / "model")
        shutil.copytree(images, folder / name / "images")
    (folder / "full").write_text(f"#ci\r\nan-older-token\r\n{FULL}  # for the tests\r\n")
    (folder / "read").write_text(READ)
    return folder


@pytest.fixture(scope="module")
def locked(folder, shared_s3, hub):
    settings = {"TOKEN_FILE": folder / "full", "READ_TOKEN_FILE": folder / "read", "LOG_FORMAT": "json"}
    settings |= {"ALLOW_PATH": f"{folder}/allowed,s3://ours/data", "MAX_QUEUE": 3, "MAX_STREAMS": 4}
    env = {f"TUNERD_{name}": str(value) for name, value in settings.items()} | shared_s3.env
    env |= {
        "HF_TOKEN": HUB,
        "HF_HUB_OFFLINE": "0",
        "HF_ENDPOINT": hub.url.replace("//", f"//me:{PASSWORD}@"),
        "HF_HOME": str(folder / "hub"),
    }
    with closing(Daemon(folder, env=env, credentials=Credentials(FULL))) as daemon:
        yield daemon


@pytest.fixture
def spec_with(make_spec, folder):
    return lambda *more: make_spec(
        f"model.path={folder}/allowed/model", f"datasets[0].path={folder}/allowed/images", *more
    )


def code_of(channel, method, token):
    name, request = f"/{method.containing_service.full_name}/{method.name}", [b""]
    try:
        list(channel.stream_stream(name)(iter(request), metadata=[("authorization", token)] if token else ()))
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def test_every_rpc_with_no_token_a_wrong_one_the_read_only_one_and_the_full_one(locked):
    methods = api.DESCRIPTOR.services_by_name["TunerService"].methods

    with grpc.insecure_channel(locked.address) as channel:
        for token in (
            "",
            "Bearer",
            "Bearer #ci",
            "Bearer wrong",
            f"Bearer {FULL[:-1]}",
            f"Bearer {FULL}x",
            f"Basic {FULL}",
            FULL,
        ):
            assert {code_of(channel, method, token) for method in methods} == {grpc.StatusCode.UNAUTHENTICATED}
        as_reader = {method.name: code_of(channel, method, f"bearer {READ}") for method in methods}
        assert not {code_of(channel, method, f"Bearer {FULL}") for method in methods} & set(DENIALS)
        locked.client.drain(undo=True)
        with pytest.raises(grpc.RpcError, match="needs a token"):
            ProtoReflectionDescriptorDatabase(channel).get_services()
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())

    reading = {name for name in as_reader if name.startswith(("Get", "Wait", "Watch", "Read", "Download"))}
    reading |= {"ListRuns", "ListArtifacts", "ListValidations"}
    assert {name for name, code in as_reader.items() if code not in DENIALS} == reading
    assert health.status == health_pb2.HealthCheckResponse.SERVING


def test_a_read_only_token_fetches_a_result_and_a_report_and_is_told_why_it_cannot_delete(locked, spec_with, tmp_path):
    run_id = locked.client.start(spec_with()).wait().id
    env = {"TUNERD_SERVER": locked.address, "TUNERD_TOKEN": f"{READ}  # name: ci\n"}

    results = [
        cli(*command, env=env, cwd=tmp_path)
        for command in (("download", run_id, "."), ("report", run_id), ("delete", run_id))
    ]

    assert [result.returncode for result in results] == [0, 0, 4]
    assert "may only read" in results[-1].stderr


def test_a_token_is_replaced_with_no_restart(locked, folder):
    with Client(locked.address, credentials=Credentials("an-older-token")) as client:
        list(client.list())
        (folder / "full").write_text(f"{FULL}\nan-older-token of mine")

        with pytest.raises(UnreachableError, match="does not know this token"):
            list(client.list())
    assert (locked.log().count("but line 2 does not"), "older" in locked.log()) == (1, False)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
@pytest.mark.parametrize(
    ("flags", "is_let_in"), [([], False), (["--listen=localhost:0"], False), (["--no-auth"], True)]
)
def test_by_default_only_the_daemons_own_user_is_let_in(flags, is_let_in, tmp_path):
    # It changes its user after the imports, since the other may not be able to read the source.
    program = "import os, sys, tunerd.cli, google.rpc.status_pb2; os.setuid(65534); tunerd.cli.main()"
    with closing(Daemon(tmp_path, *flags)) as daemon:
        other = subprocess.run([sys.executable, "-c", program, "list", "--server", daemon.address], capture_output=True)

        assert daemon.cli("list").returncode == 0
    assert (other.returncode, b"only the user who started it" in other.stderr) == (
        (0, False) if is_let_in else (4, True)
    )


def test_a_unix_socket_is_for_its_owner_alone(tmp_path):
    with closing(Daemon(tmp_path, "--listen=unix:api", prefix=("sh", "-c", 'umask 0; exec "$@"', "sh"))):
        assert (tmp_path / "api").stat().st_mode & 0o077 == 0


def link(path, target):
    path.unlink(missing_ok=True)
    path.symlink_to(target)


ESCAPES = {
    "a neighbour": lambda own, other: f"datasets[0].path={other}/images",
    "what does not exist": lambda own, other: f"datasets[0].path={other}/absent",
    "held-out images": lambda own, other: f"validation.datasets=[{other}/images]",
    "a linked folder": lambda own, other: link(own / "more", other / "images") or f"datasets[0].path={own}",
    "a linked image": lambda own, other: link(own / "000.png", other / "images/000.png") or f"datasets[0].path={own}",
    "a linked caption": lambda own, other: link(own / "000.txt", other / "images/000.txt") or f"datasets[0].path={own}",
    "a linked dataset": lambda own, other: link(own / "link", other / "images") or f"datasets[0].path={own}/link",
    "a table's path": lambda own, other: table(own, f"{other}/images/000.png"),
    "a table's dots": lambda own, other: table(own, "../../allowed-not/images/000.png"),
    "a table's link": lambda own, other: link(own / "000.png", other / "images/000.png") or table(own, "000.png"),
    "a table's bucket": lambda own, other: table(own, "s3://theirs/000.png"),
    "a bucket": lambda own, other: "datasets[0].path=s3://ours/database",
    "a key's dots": lambda own, other: "datasets[0].path=s3://ours/data/../secret",
    "an export": lambda own, other: "export=s3://theirs/out",
    "a push": lambda own, other: "export=hf://theirs/out",
    "a VAE": lambda own, other: f"model.vae={other}/model",
    "a LoRA": lambda own, other: f"lora.init={other}/model/vae/diffusion_pytorch_model.safetensors",
    "a table's folder": lambda own, other: (
        table(own, "000.png") and f"datasets=[{{path: {own}/t.csv, image_folder: {other}/images}}]"
    ),
    "a model": lambda own, other: f"model.path={other}/model",
    "a model's file": lambda own, other: (
        link(shutil.copytree(other / "model", own / "m") / "vae/config.json", other / "model/vae/config.json")
        or f"model.path={own}/m"
    ),
}


def table(folder, image):
    (folder / "t.csv").write_text(f"image,text\n{image},a fox")
    return f"datasets[0].path={folder}/t.csv"


@pytest.mark.parametrize("way", ESCAPES)
def test_no_path_leads_outside_the_allowed_ones(way, locked, folder, spec_with, tmp_path):
    spec = spec_with(ESCAPES[way](write_images(folder / "allowed" / tmp_path.name), folder / "allowed-not"))

    for request in (locked.client.start, *[locked.client.inspect] * (way not in ("an export", "a push"))):
        with pytest.raises(RefusedError) as raised:
            request(spec)
        assert [problem.code for problem in raised.value.problems] == ["PATH_NOT_ALLOWED"]


def test_nor_does_a_swap_a_download_or_a_link_that_is_made_after_the_check(locked, folder, spec_with, tmp_path):
    own, other = write_images(folder / "allowed" / tmp_path.name), folder / "allowed-not" / "images"
    link(own / "001.png", own / "002.png")
    (ended := locked.client.start(spec_with(f"datasets[0].path={own}"))).wait()
    run = locked.client.start(spec_with(f"datasets[0].path={own}"), paused=True)
    link(own / "000.png", other / "000.png")

    for request in (lambda: run.swap([{"path": other}]), lambda: ended.export_to("s3://theirs/out")):
        with pytest.raises(RefusedError, match="outside the daemon's allowed paths"):
            request()
    run.resume()
    with pytest.raises(FailedError, match="outside the daemon's allowed paths"):
        run.wait()


def test_no_secret_is_in_an_error_a_log_a_stored_file_or_a_metric(locked, hub, spec_with, tmp_path, monkeypatch):
    run = locked.client.start(spec_with())
    run.wait()
    monkeypatch.setattr(hub, "down", True)
    with pytest.raises(FailedError) as raised:  # The Hub's client quotes the URL that failed.
        locked.client.check(spec_with("model.path=some/model"))
    locked.cli("report", run.id, "--output", tmp_path)

    files = [path.read_bytes() for root in (locked.state, tmp_path) for path in root.rglob("*") if path.is_file()]
    said = "".join([str(raised.value), locked.log(), str(locked.metrics())]).encode() + b"".join(files)
    assert "***" in str(raised.value)
    assert not [secret for secret in (FULL, READ, HUB, PASSWORD) if secret.encode() in said]
    assert {"run": run.id, "step": 4}.items() <= json.loads(locked.log().splitlines()[-1]).items()


def test_a_name_cannot_steer_a_terminal_or_forge_a_line(locked, folder, spec_with):
    data = write_images(folder / "allowed" / f"odd{ESCAPE}")
    (data / f"{ESCAPE}.png").write_text("x")
    spec = spec_with("validation.prompts=a fox")
    spec.datasets[0].path = str(data)
    run = locked.client.start(spec, paused=True)
    run.swap([{"path": data}], at_step=1)
    run.update({"validation.prompts": [ESCAPE]}, at_step=2)
    run.resume()
    run.wait()

    said = "".join(locked.cli(command, run.id).stdout for command in ("status", "watch", "logs"))

    assert said.count("forged") > 5
    assert "\x1b" not in said
    assert "\n::error" not in said


def test_the_queue_the_streams_and_a_message_have_limits_and_a_cancel_still_works(locked, spec_with):
    runs = [locked.client.start(spec_with(), paused=True) for _ in range(3)]
    with pytest.raises(RefusedError, match="--max-queue"):
        locked.client.start(spec_with())
    with pytest.raises(RefusedError, match="larger than max"):
        runs[0].validate(["x" * 5 * 2**20])
    watches = [runs[0].watch() for _ in range(5)]
    for watch in watches[:4]:
        next(watch)

    with pytest.raises(RefusedError, match="--max-streams"):
        next(watches[4])
    runs[1].resume()
    assert runs[1].pause().state == RUN_STATE_PAUSED
    for run in runs:
        run.cancel()

    assert all(list(watch) for watch in watches[:4])
    locked.client.start(spec_with()).wait()


def test_the_probes_follow_the_daemon_and_not_its_jobs(locked, spec_with):
    run, address = locked.client.start(spec_with("steps=100000")), locked.metrics_url.removesuffix("/metrics")
    run.wait(step=1)

    locked.jobs("train")[0].send_signal(signal.SIGSTOP)

    assert [http_status(f"{address}/{probe}") for probe in ("healthz", "readyz")] == [200, 200]
    run.cancel(save=False)


@pytest.mark.parametrize(
    ("flags", "missing"),
    [
        ([], ["--token-file", "--allow-path"]),
        (["--no-auth"], ["--allow-path"]),
        (["--allow-path=/"], ["--token-file"]),
    ],
)
def test_beyond_loopback_the_daemon_does_not_start_unlocked(flags, missing, tmp_path):
    result = cli("serve", "--state-dir", tmp_path, "--listen=0.0.0.0:0", "--metrics-listen=off", *flags)

    assert (result.returncode, [flag for flag in ("--token-file", "--allow-path") if flag in result.stderr]) == (
        2,
        missing,
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--token-file=absent"], "cannot be read"),
        (["--token-file=empty"], "one token per line"),
        (["--tls-cert=tls.crt"], "needs both"),
        (["--tls-cert=tls.crt", "--tls-key=client.key"], "belongs to the certificate"),
    ],
)
def test_a_lock_that_cannot_work_is_refused(flags, message, tmp_path):
    (write_certificates(tmp_path) / "empty").write_text("\n")

    result = cli("serve", "--state-dir=state", "--listen=127.0.0.1:0", "--metrics-listen=off", *flags, cwd=tmp_path)

    assert (result.returncode, message in result.stderr) == (2, True)


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_lets_in_only_who_it_should_and_takes_up_a_renewed_certificate(mutual, tmp_path):
    ours, theirs = write_certificates(tmp_path / "ours"), write_certificates(tmp_path / "theirs")
    flags = [f"--tls-cert={ours}/tls.crt", f"--tls-key={ours}/tls.key", *[f"--tls-client-ca={ours}/ca.crt"] * mutual]

    def answer(authority=None, client=None):
        files = [authority / "ca.crt"] if authority else []
        files += [client / "client.crt", client / "client.key"] if client else []
        env = {f"TUNERD_{name}_FILE": str(file) for name, file in zip(("CA", "CERT", "KEY"), files, strict=False)}
        result = cli("list", "--server", daemon.address, env=env)
        assert result.returncode == 0 or "TUNERD_CA_FILE" in result.stderr, result.stderr
        return result.returncode

    with closing(Daemon(tmp_path, *flags)) as daemon:
        assert [answer(ours, ours), answer(), answer(theirs, ours)] == [0, 4, 4]
        assert [answer(ours), answer(ours, theirs)] == [4 * mutual] * 2
        shutil.copytree(theirs, ours, dirs_exist_ok=True)
        assert answer(theirs, theirs) == 0
