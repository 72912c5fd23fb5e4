"""Two teams on one daemon: what each can reach, what it may use, and what is recorded."""

import json
import urllib.error
from contextlib import closing

import grpc
import pytest

from tests.support.daemon import TeamDaemon, cli, eventually, token_of
from tests.support.data import write_images
from tunerd import Client, Credentials, FailedError, NotFoundError, RefusedError, UnreachableError
from tunerd_proto.v1 import RUN_STATE_FAILED, RUN_STATE_QUEUED
from tunerd_proto.v1 import service_pb2 as api

SERVICE = api.DESCRIPTOR.services_by_name["TunerService"]
RED_HUB, DAEMONS_HUB = "hf_the_red_hub_token", "hf_the_daemons_hub_token"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    write_images(folder / "red-data", seed=31)
    (folder / "red.hub").write_text(f"{RED_HUB}\r\n")
    (folder / "red.aws").write_text("[default]\naws_access_key_id = red-key\naws_secret_access_key = red-secret\n")
    (folder / "red.read").write_text("the-red-read-token")
    (folder / "hub").mkdir()
    (folder / "hub" / "token").write_text(DAEMONS_HUB)
    return folder


@pytest.fixture(scope="module")
def daemon(folder, models, images, hub, shared_s3):
    shared = [models["sd3"], images, "s3://", "hf://"]
    red = {"allow_paths": [*shared, "red-data"], "hub_token_file": "red.hub", "aws_credentials_file": "red.aws"}
    tenants = {
        "red": red | {"read_token_file": "red.read"},
        "blue": {"allow_paths": shared},
        "bare": {},
        "small": {"allow_paths": shared, "max_queue": 1, "max_priority": 5, "max_run_time": "3s"},
    }
    env = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "hub"), "HF_TOKEN": DAEMONS_HUB}
    with closing(TeamDaemon(folder, tenants, env=env | shared_s3.env)) as daemon:
        yield daemon


@pytest.fixture(autouse=True)
def free_device(daemon):
    yield
    daemon.cancel_all()


@pytest.fixture(scope="module")
def secret_run(daemon, folder, make_spec):
    """Red's finished run on an upload, with an operation whose id is known."""
    spec = daemon.of("red").upload(make_spec(f"datasets[0].path={folder}/red-data", "validation.prompts=a fox"))
    run = daemon.of("red").start(spec, id="secret-run", request_id="secret-request", labels={"secret": "yes"})
    run.wait()
    return run


def answer(daemon, tenant, method, request):
    """The responses, or the error's status and text."""
    with grpc.insecure_channel(daemon.address) as channel:
        call = channel.stream_stream(f"/tunerd.v1.TunerService/{method.name}")
        try:
            metadata = [("authorization", f"Bearer {token_of(tenant)}")]
            return list(call(iter([request.SerializeToString()]), metadata=metadata, timeout=120))
        except grpc.RpcError as error:
            return error.code(), error.details()


def request_about(method, spec, run_id, operation_id, checksum, artifact):
    """Fills in every field through which a request can name something."""
    upload = f"upload://{checksum}/{spec.datasets[0].path.split('/', 3)[3]}"
    spec = type(spec).FromString(spec.SerializeToString())
    spec.datasets[0].path = upload
    values = {
        "run_id": run_id,
        "operation_id": operation_id,
        "request_id": operation_id,
        "name": artifact,
        "spec": spec,
    }
    values |= {
        "datasets": spec.datasets,
        "dataset": {"path": f"{upload}/a.csv"},
        "origin": {"run_id": run_id, "step": 4},
    }
    if method.name == "FindMissingFiles":
        values["sha256"] = [checksum]
    fields = method.input_type.fields_by_name
    return getattr(api, method.input_type.name)(**{name: value for name, value in values.items() if name in fields})


@pytest.mark.parametrize("prefix", ["", "red:"])
def test_every_rpc_answers_the_wrong_tenant_as_if_the_run_did_not_exist(prefix, daemon, secret_run):
    before, artifact = secret_run.status(), next(secret_run.artifacts()).name
    checksum = before.spec.datasets[0].path.split("/")[2]
    real = (f"{prefix}secret-run", f"{prefix}secret-request", checksum)
    unreal = (f"{prefix}absent-run", f"{prefix}absent-request", checksum[::-1])
    succeeded = set()

    for method in SERVICE.methods:
        answers = [
            answer(daemon, "bare", method, request_about(method, before.spec, *each, artifact))
            for each in (real, unreal)
        ]

        texts = [repr(each) for each in answers]
        for ours, theirs in zip(real, unreal, strict=True):
            texts[0] = texts[0].replace(ours, theirs)
        assert "secret" not in texts[0], method.name
        assert texts[0] == texts[1] or method.name.endswith(("Cache", "CacheUsage")), method.name
        if isinstance(answers[0], list):
            succeeded.add(method.name)

    own_things = {"GetCapabilities", "ListRuns", "FindMissingFiles", "GetCacheUsage", "PruneCache"}
    assert succeeded == own_things
    assert secret_run.status() == before


def test_an_upload_cannot_be_reached_by_its_checksum_or_as_a_baseline_or_through_the_state_folder(
    daemon, secret_run, make_spec, folder
):
    blue, upload = daemon.of("blue"), secret_run.status().spec.datasets[0].path

    for override, words in (
        (f"datasets[0].path={upload}", "does not have"),
        (f"datasets[0].path={folder}/red-data", "outside the daemon's allowed paths"),
        (f"datasets[0].path={daemon.state}/runs/@red/secret-run/validations", "outside the daemon's allowed paths"),
        ("gates.no_worse_than=secret-run", "no run named"),
        ("gates.no_worse_than=red:secret-run", "no run named"),
    ):
        with pytest.raises(RefusedError, match=words):
            blue.check(make_spec(override, "validation.split=2"))
    relative = make_spec()
    relative.model.path = "state/runs/@red/secret-run"  # It exists, from the folder in which the daemon runs.
    _, details = answer(daemon, "blue", SERVICE.methods_by_name["CheckSpec"], api.CheckSpecRequest(spec=relative))
    assert "neither a folder nor an accessible model" in details
    assert [(each.tenant, each.runs_bytes) for each in daemon.of("bare").cache().tenants] == [("bare", 0)]


def test_two_tenants_use_the_same_ids_and_the_admin_reaches_both(daemon, secret_run, make_spec, tmp_path):
    blues = daemon.of("blue").start(make_spec(), id="secret-run", request_id="secret-request", paused=True)

    pages = daemon.client._connection.pages(daemon.client._stub.ListRuns, api.ListRunsRequest(page_size=1))
    listed = [run.id for page in pages for run in page.runs if run.id.endswith("secret-run")]
    assert listed == ["blue:secret-run", "red:secret-run"]
    assert [run.id for run in daemon.client.list(tenant="red", labels={"secret": "yes"})] == ["red:secret-run"]
    assert not list(daemon.of("blue").list(tenant="red"))
    assert daemon.client.run("blue:secret-run").update({"steps": 6}).wait(applied=False).run_id == "blue:secret-run"
    assert daemon.client.run("red:secret-run").download(tmp_path)
    with pytest.raises(RefusedError, match="--id red:NAME"):
        daemon.client.start(make_spec("steps=8"), origin=("red:secret-run", 4), id="mine")
    assert daemon.client.start(make_spec("steps=8"), origin=("red:secret-run", 4), paused=True).status().tenant == "red"
    with pytest.raises(RefusedError, match="no tenant named 'rde'"):
        daemon.client.start(make_spec(), id="rde:fox")
    with pytest.raises(RefusedError, match="admin's uploads are not blue's"):
        daemon.client.start(daemon.client.upload(make_spec()), id="blue:fox")
    assert daemon.audit("denials")[-1]["run"] == "blue:fox"
    fork = daemon.cli("start", "--from", "red:secret-run@4", "--id", "red:fork", "--set", "steps=6", "--wait")
    assert (fork.stdout, daemon.of("red").run("fork").status().step) == ("red:fork\n", 6)
    blues.delete()
    assert secret_run.status().step == 4


def test_a_tenants_read_only_token_reads_only_that_tenant(daemon, secret_run):
    with Client(daemon.address, credentials=Credentials("the-red-read-token")) as reader:
        assert {run.tenant for run in reader.list()} == {"red"}
        with pytest.raises(UnreachableError, match="may only read"):
            reader.run("secret-run").delete()


def test_a_private_model_stays_its_tenants_also_once_it_is_cached(daemon, hub, models, make_spec):
    hub.repos["red/private"], hub.readers["red/private"] = models["sd3"], RED_HUB
    hub.repos["all/public"], spec = models["sd3"], make_spec("model.path=red/private")
    hub.authorizations.clear()
    daemon.of("red").start(spec).wait()
    assert set(hub.authorizations) == {f"Bearer {RED_HUB}"}

    hub.authorizations.clear()
    daemon.of("blue").start(make_spec("model.path=all/public", "export.path=hf://blue/fox")).wait()
    with pytest.raises(RefusedError, match="neither a folder nor an accessible model"):
        daemon.of("blue").check(spec)
    assert set(hub.authorizations) == {None}
    hub.down = True
    try:
        daemon.of("red").check(spec)
        with pytest.raises(FailedError, match="cannot be reached"):
            daemon.of("blue").check(spec)
    finally:
        hub.down = False


def test_s3_is_reached_with_the_tenants_own_keys_or_not_at_all(daemon, s3, images, make_spec):
    bucket = s3.bucket(images)
    spec = make_spec(f"datasets[0].path=s3://{bucket}/data", f"export.path=s3://{bucket}/out")
    s3.key_ids.clear()

    daemon.of("red").start(spec).wait()
    with pytest.raises(RefusedError, match="Unable to locate credentials"):
        daemon.of("blue").check(spec)

    assert set(s3.key_ids) == {"red-key"}


def test_a_tenant_keeps_to_its_priority_its_queue_and_its_time(daemon, make_spec):
    small, spec = daemon.of("small"), make_spec("steps=1000000", "checkpoint.every=0")
    with pytest.raises(RefusedError, match="priorities up to 5"):
        small.start(spec, priority=6)
    run = small.start(spec, paused=True)
    with pytest.raises(RefusedError, match="priorities up to 5"):
        run.set_priority(6)
    with pytest.raises(RefusedError, match="Tenant small is at its limit"):
        small.start(spec)

    run.resume()
    with pytest.raises(FailedError, match="had its devices for 3s"):
        run.wait(timeout=120)

    ended = run.status()
    assert (ended.state, ended.device, ended.run_seconds >= 3) == (RUN_STATE_FAILED, "", True)
    assert ended.step == max([0, *ended.kept_steps])
    with pytest.raises(RefusedError, match="max_run_time"):
        run.resume()
    assert daemon.metrics()["tunerd_run_failures_total", "TIME_LIMIT", "small"] == 1


def test_a_waiting_tenant_and_an_anonymous_scrape_learn_no_name_and_only_the_admin_preempts(daemon, make_spec):
    daemon.of("red").start(make_spec("steps=1000000"), id="secret-long").wait(step=1)

    urgent = daemon.of("blue").start(make_spec(), priority=1000, preempt=True)

    status = eventually(lambda: (found := urgent.status()).HasField("queue") and found)
    assert (status.state, status.queue.place) == (RUN_STATE_QUEUED, 1)
    assert "another tenant has cpu" in status.queue.reason
    assert "only runs of its own tenant" in status.queue.reason
    assert "secret" not in str(status) + daemon.scrape("") + daemon.scrape(token_of("blue"))
    assert 'tunerd_device_seconds_total{tenant="red"}' in daemon.scrape("")
    assert daemon.metrics()["tunerd_run_device", "cpu", "red:secret-long", "red"] == 1
    with pytest.raises(urllib.error.HTTPError, match="401"):
        daemon.scrape("a-wrong-token")
    assert daemon.audit("denials")[-1]["action"] == "scrape"

    as_admin = daemon.client.run(f"blue:{urgent.id}")
    assert "run red:secret-long has cpu" in as_admin.set_priority(1).queue.reason  # That gives it no new right.
    as_admin.set_priority(1, preempt=True)
    assert urgent.wait(timeout=120).step == 4


def test_each_change_and_denial_is_recorded_once_with_no_secret(daemon, make_spec, spec_file):
    forged = f"x\naudit: principal=admin {token_of('red')} {RED_HUB}"
    daemon.cli("start", spec_file, "--id", "audited", "--paused", "--reason", "release 12", tenant="red")
    run = daemon.of("red").run("audited")
    for _ in range(2):
        run.pause_at(3, request_id="twice")
    run.update({"steps": 9}, reason=forged)
    assert daemon.cli("delete", "red:audited", tenant="blue").returncode == 2
    assert cli("list", env={"TUNERD_SERVER": daemon.address, "TUNERD_TOKEN": "a-guessed-token"}).returncode == 4
    daemon.cli("cancel", "red:audited", "--reason", "the GPU is needed")

    actions = [(each.principal, each.kind, each.detail, each.reason) for each in run.status().actions]
    shown = daemon.cli("status", "audited", tenant="red").stdout
    run.delete()

    assert actions == [
        ("red/ci", "create", "", "release 12"),
        ("red/ci", "pause", "at step 3", ""),
        ("red/ci", "update", "steps = 9", "x\naudit: principal=admin *** ***"),
        ("admin/ci", "cancel", "", "the GPU is needed"),
    ]
    assert 'by admin/ci ("the GPU is needed")' in shown
    changes = [each["action"] for each in daemon.audit() if each.get("run") == "red:audited"]
    assert changes == ["create", "pause", "update", "cancel", "delete"]
    denials = [(each["principal"], each["action"], each["denied"]) for each in daemon.audit("denials")[-2:]]
    assert denials == [("blue/ci", "DeleteRun", "RUN_NOT_FOUND"), ("?", "ListRuns", "UNAUTHENTICATED")]
    written = daemon.log() + json.dumps([daemon.audit(), daemon.audit("denials")])
    assert 'audit: principal="blue/ci" action="DeleteRun" run="red:audited"' in written
    assert not any(each in written for each in (token_of("red"), RED_HUB, "a-guessed-token", "\naudit: "))


@pytest.mark.slow
def test_a_tenant_that_is_taken_out_of_the_file_loses_its_token_but_not_its_runs(models, images, make_spec, tmp_path):
    listed = {"red": {"allow_paths": [models["sd3"], images]}}
    with closing(TeamDaemon(tmp_path, listed)) as daemon:
        daemon.client.drain()
        run = daemon.of("red").start(make_spec(), id="fox")
        daemon.stop()
        daemon.configure({"blue": {}})
        daemon.start()
        daemon.client.drain(undo=True)

        with pytest.raises(UnreachableError, match="does not know this token"):
            run.status()
        with pytest.raises(NotFoundError):
            daemon.client.run("fox").status()
        eventually(lambda: "not in the daemon's --tenants" in daemon.client.run("red:fox").status().queue.reason)
        daemon.stop()
        daemon.configure(listed)
        daemon.start()
        assert run.wait().step == 4


def test_tenants_need_an_admin_token(tmp_path):
    result = cli("serve", "--state-dir", tmp_path / "state", "--tenants", tmp_path / "tenants.yaml")

    assert (result.returncode, "Give --token-file" in result.stderr) == (2, True)


def test_no_tenant_may_be_allowed_the_daemons_hub_cache(tmp_path):
    for name in ("admin", "red"):
        (tmp_path / name).write_text(token_of(name))
    (tmp_path / "tenants.yaml").write_text("tenants: {red: {token_file: red, allow_paths: models}}")
    flags = ("--state-dir=state", "--token-file=admin", "--tenants=tenants.yaml")

    result = cli("serve", *flags, env={"HF_HOME": str(tmp_path / "models" / "hf")}, cwd=tmp_path)

    assert (result.returncode, "would let the tenant read in" in result.stderr) == (2, True)
