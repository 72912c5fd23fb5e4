"""Datasets on Google Cloud Storage and the Hub, through a daemon that has credentials of its own and two tenants."""

import shutil
from contextlib import closing

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.daemon import TeamDaemon
from tests.support.data import write_images
from tests.support.gcs import GCSServer
from tests.support.objects import files_of
from tests.support.problems import problem_of
from tests.support.shards import write_shards


@pytest.fixture(scope="module")
def gcs():
    with GCSServer() as server:
        yield server
        server.shutdown()
    assert not server.strays


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, models, images, gcs, hub):
    folder = tmp_path_factory.mktemp("stores")
    (folder / "red.hub").write_text("hf_the_red_token")
    red = {"gcs_credentials_file": gcs.write_key(folder / "red.json", "red"), "hub_token_file": "red.hub"}
    shared = {"allow_paths": [models["sd3"], "gs://", "hf://datasets/acme", "hf://other"]}
    env = gcs.env | {"GOOGLE_APPLICATION_CREDENTIALS": str(gcs.write_key(folder / "daemon.json", "daemon"))}
    env |= {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "hub"), "HF_TOKEN": "hf_daemons"}
    roots = (f"--allow-path={root}" for root in (models["sd3"], images, "gs://", "hf://datasets", "hf://"))
    with closing(TeamDaemon(folder, {"red": shared | red, "blue": shared}, *roots, env=env)) as daemon:
        yield daemon
    assert not list(folder.rglob("datasets--*"))


@pytest.fixture(scope="module")
def local_weights(daemon, make_spec):
    return daemon.weights(daemon.client.start(make_spec()))


@pytest.fixture(params=["gs", "hf"])
def publish(request, gcs, hub):
    def publish(folder, reader=None):
        """`reader` is the one tenant, or "daemon", that may read the folder's copy."""
        if request.param == "gs":
            bucket = gcs.bucket(folder)
            gcs.readers |= {bucket: reader} if reader else {}
            return f"gs://{bucket}/data"
        name = hub.dataset(files_of(folder, "data/"))
        hub.readers |= {name: {"red": "hf_the_red_token", "daemon": "hf_daemons"}[reader]} if reader else {}
        return f"hf://datasets/{name}/data"

    return publish


@pytest.mark.parametrize("key", ["", "/embedded.parquet"])
def test_a_store_gives_the_weights_of_the_files_on_disk(
    key, publish, daemon, images, local_weights, make_spec, tmp_path
):
    files, remote = sorted(images.glob("*.png")), shutil.copytree(images, tmp_path / "remote")
    if key:
        captions = [file.with_suffix(".txt").read_text() for file in files]
        table = pa.table({"image": [file.read_bytes() for file in files], "text": captions})
        parquet.write_table(table, remote / "embedded.parquet")

    run = daemon.client.start(make_spec(f"datasets[0].path={publish(remote)}{key}"))

    assert daemon.weights(run) == local_weights


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_streamed_shards_give_the_weights_of_the_files_on_disk(kind, publish, daemon, make_spec, tmp_path):
    shards = write_shards(tmp_path / "shards", [3] * 5, kind)
    settings = ("datasets[0].stream=true", "datasets[0].shard_group=2", "steps=10")

    run = daemon.client.start(make_spec(f"datasets[0].path={publish(shards)}/*.{kind}", *settings))

    uploaded = daemon.client.upload(make_spec(f"datasets[0].path={shards}", *settings))
    assert daemon.weights(run) == daemon.weights(daemon.client.start(uploaded))
    assert run.status().revisions[0].shards == 5


def test_an_uploaded_table_may_name_remote_images(publish, daemon, images, make_spec, tmp_path):
    url = publish(images)
    (tmp_path / "t.csv").write_text(f"image,text\n{url}/000.png,a\n{url}/001.png,b\n")
    spec = make_spec(f"datasets[0].path={tmp_path}/t.csv")
    spec.datasets.add(path=url, resolution=spec.datasets[0].resolution)

    found = daemon.client.inspect(daemon.client.upload(spec))

    assert (found.images, list(found.skipped)) == (2 + 7, [])


def test_a_branch_that_moves_does_not_change_a_started_run(daemon, hub, make_spec, tmp_path):
    old, new = (write_images(tmp_path / str(seed), seed=seed) for seed in (701, 702))
    repo, reads = hub.datasets[name := hub.dataset(files_of(old))], []
    first = repo.branches["main"]

    def move_at_the_scans_first_image(file):
        if file.endswith(".png") and not reads:
            reads.append(repo.commit(files_of(new)))

    hub.fault = move_at_the_scans_first_image
    try:
        moved = daemon.weights(daemon.client.start(make_spec(f"datasets[0].path=hf://datasets/{name}")))
    finally:
        hub.fault = lambda file: None

    assert repo.branches["main"] != first
    assert moved == daemon.weights(daemon.client.start(make_spec(f"datasets[0].path=hf://datasets/{name}@{first}")))


def test_each_caller_reads_with_its_own_account_or_none(publish, daemon, images, make_spec):
    daemons, reds, public = (make_spec(f"datasets[0].path={publish(images, each)}") for each in ("daemon", "red", None))

    for tenant, spec in (("admin", daemons), ("red", reds), ("blue", public)):
        assert daemon.of(tenant).inspect(spec).images == 7
    for tenant, spec in (("red", daemons), ("blue", daemons), ("blue", reds)):
        assert "_file" in problem_of(daemon.of(tenant).inspect, spec).fix


@pytest.mark.parametrize(
    ("tenant", "override", "code"),
    [
        ("admin", "datasets[0].path=gs://absent/data", "DATASET_NOT_FOUND"),
        ("admin", "datasets[0].path=hf://datasets/acme/absent", "DATASET_NOT_FOUND"),
        ("admin", "datasets[0].path=hf://acme/fox", "BAD_PATH"),
        ("admin", "export=gs://bucket/out", "BAD_PATH"),
        ("admin", "export=hf://datasets/acme", "BAD_PATH"),
        ("admin", "export=hf://datasets/acme/fox", "BAD_PATH"),
        ("blue", "datasets[0].path=hf://datasets/other/fox", "PATH_NOT_ALLOWED"),
        ("blue", "datasets[0].path=gs://bucket/%2e%2e/other", "PATH_NOT_ALLOWED"),
    ],
)
def test_a_place_that_cannot_be_used_is_refused_before_the_run(tenant, override, code, daemon, gcs, images, make_spec):
    spec = make_spec(f"datasets[0].path=gs://{gcs.bucket(images)}/data", override)

    assert problem_of(daemon.of(tenant).start, spec).code == code
