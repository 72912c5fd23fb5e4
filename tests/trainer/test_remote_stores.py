"""S3, Google Cloud Storage and the Hub's datasets, each against a server on loopback."""

import errno
import gzip
import hashlib
import io
import random
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa
import pytest
from huggingface_hub import constants
from pyarrow import parquet

from tests.support.gcs import GCSServer
from tests.support.hub import Hub
from tunerd_trainer.data.sources.arrow import PARQUET, read_arrow
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.storage.allowed import AllowedPaths, root_error
from tunerd_trainer.storage.gcs import ONLY_KEY_VARIABLE
from tunerd_trainer.storage.paths import Storage, joined, url_error

RANGE = 8 * 2**20
BIG = random.Random(0).randbytes(2 * RANGE + 1000)
COMMIT = "a" * 40


@dataclass(frozen=True)
class Store:
    server: object
    create: Callable  # Takes bytes by name, and gives the URL of their root.


@pytest.fixture(scope="module")
def servers():
    with GCSServer() as gcs, Hub() as hub:
        yield gcs, hub
        gcs.shutdown()
        hub.shutdown()
    assert not gcs.strays


@pytest.fixture(autouse=True)
def loopback(servers, s3, monkeypatch, tmp_path):
    for name, value in (servers[0].env | s3.env).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    own_files = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN_PATH": str(tmp_path / "token")}
    for name, value in (own_files | {"ENDPOINT": servers[1].url, "HF_HUB_OFFLINE": False}).items():
        monkeypatch.setattr(constants, name, value)
    for module in ("gcs", "hub_requests"):
        monkeypatch.setattr(f"tunerd_trainer.storage.{module}.RETRY_PAUSES", (0, 0))
    for server in servers:
        server.served.clear()
        server.down, server.fault, server.page_size, server.token_status = False, lambda name: None, 2, 200


@pytest.fixture
def gcs(servers):
    return servers[0]


@pytest.fixture
def hub(servers):
    return servers[1]


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path)


@pytest.fixture
def store(request, gcs, hub, s3):
    def create(files):
        if request.param == "hf":
            return f"hf://datasets/{hub.dataset(files)}"
        bucket = gcs.bucket() if request.param == "gs" else s3.bucket()
        for key, data in files.items():
            if request.param == "gs":
                gcs.put(bucket, key, data)
            else:
                s3.client.put_object(Bucket=bucket, Key=key, Body=data)
        return f"{request.param}://{bucket}"

    return Store({"gs": gcs, "hf": hub, "s3": s3}[request.param], create)


def stores(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


def refused(work, *arguments):
    with pytest.raises(ProblemError) as caught:
        work(*arguments)
    (problem,) = caught.value.problems
    assert problem.fix
    assert caught.value.retryable == problem.code.endswith("_UNREACHABLE")
    return problem


@stores("s3", "gs", "hf")
def test_files_are_listed_and_read_under_their_own_names(store, storage, tmp_path):
    names = ["a/1.png", "a/50%25 #é?.txt", "a/[x]{y}*.txt", "a/b/2.png", "a/empty", "ab/3.png", "top.txt"]
    files = {name: b"" if "empty" in name else name.encode() for name in names}
    root = storage.pinned(url := store.create(files | {"a/.hidden": b"x"}))

    walked = storage.walk(url)

    assert [file.path for file in walked] == [f"{root}/{name}" for name in names]
    assert storage.walk(f"{url}/a/") == walked[:5]
    assert storage.files_in(f"{url}/a") == [*walked[:3], walked[4]]
    assert storage.files_in(url) == walked[-1:]
    assert storage.find(f"{url}/a/1.PNG", url) == walked[0]
    for name, file in zip(names, walked, strict=True):
        fresh = Storage(tmp_path)
        assert fresh.file(f"{url}/{name}") == file
        assert fresh.read(file.path) == fresh.open(file.path).read() == files[name]
    assert [storage.file(f"{url}{name}") for name in ("", "/a", "/absent")] == [None] * 3
    for work in (storage.walk, storage.files_in, storage.open, storage.read):
        with pytest.raises(FileNotFoundError):
            work(f"{url}/to")
    with pytest.raises(FileNotFoundError):
        storage.files_in(f"{url}/top.txt")


@stores("s3", "gs", "hf")
def test_a_stamp_after_its_path_depends_only_on_the_content(store, storage):
    files = [storage.file(f"{store.create({'x.tar': data})}/x.tar") for data in (b"one", b"one", b"two")]

    first, same, other = (file.stamp.removeprefix(file.path) for file in files)

    assert first == same != other
    assert first.startswith(" 3 ")


@stores("gs", "hf")
def test_a_stream_fetches_each_byte_once_and_only_when_it_is_needed(store, storage, tmp_path):
    requests = []
    store.server.fault = requests.append

    with storage.open(f"{store.create({'big.bin': BIG})}/big.bin") as stream:
        start = stream.read(10)
        assert store.server.served["big.bin"] == RANGE
        assert start + b"".join(iter(lambda: stream.read(300_001), b"")) == BIG

    assert (store.server.served["big.bin"], len(requests)) == (len(BIG), 3)
    assert not list(tmp_path.glob("hub/*"))


@stores("s3")
def test_a_stream_from_s3_takes_one_request_for_each_range(store, storage, s3):
    stream = storage.open(f"{store.create({'big.bin': BIG})}/big.bin")
    s3.requests.clear()

    assert (stream.read(10), len(s3.requests)) == (BIG[:10], 1)
    assert (stream.read() == BIG[10:], len(s3.requests)) == (True, 3)


@stores("s3", "gs", "hf")
def test_each_thread_seeks_in_a_stream_of_its_own(store, storage):
    path = f"{store.create({'big.bin': BIG})}/big.bin"

    def read_from(offset):
        with storage.open(path) as stream:
            assert (stream.seek(-5, io.SEEK_END), stream.read(), stream.read(1)) == (len(BIG) - 5, BIG[-5:], b"")
            stream.seek(offset)
            return stream.read(RANGE + 7) == BIG[offset : offset + RANGE + 7]

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(read_from, (0, 1, RANGE - 1, 2 * RANGE)))


@stores("s3", "gs")
@pytest.mark.parametrize("is_deleted", [True, False])
def test_an_object_that_changes_during_a_read_is_an_error_of_that_file(is_deleted, store, storage, gcs, s3):
    url = store.create({"big.bin": BIG})
    stream, bucket = storage.open(f"{url}/big.bin"), url[5:]
    stream.read(10)
    if store.server is gcs:
        gcs.buckets[bucket].clear() if is_deleted else gcs.put(bucket, "big.bin", BIG[::-1])
    elif is_deleted:
        s3.client.delete_object(Bucket=bucket, Key="big.bin")
    else:
        s3.client.put_object(Bucket=bucket, Key="big.bin", Body=BIG[::-1])

    with pytest.raises(OSError, match="Replaced or deleted") as caught:
        stream.read()

    assert (caught.value.errno, caught.value.filename) == (errno.EBUSY, f"{url}/big.bin")


@stores("gs", "hf")
@pytest.mark.parametrize("fault", [503, 429, 499, "cut", "whole", "silent"])
def test_an_outage_during_a_read_is_retryable(fault, store, storage, monkeypatch):
    for module in ("gcs", "hub_requests") if fault == "silent" else ():
        monkeypatch.setattr(f"tunerd_trainer.storage.{module}.SILENT_SECONDS", 0.5)
    stream = storage.open(f"{store.create({'big.bin': BIG})}/big.bin")
    stream.read(RANGE)
    store.server.fault = lambda name: fault

    assert refused(stream.read, 1).code.endswith("_UNREACHABLE")
    store.server.fault = lambda name: None
    assert stream.read(9) == BIG[RANGE : RANGE + 9]


@stores("gs", "hf")
def test_an_outage_is_not_taken_for_a_missing_or_damaged_file(store, storage):
    parquet.write_table(pa.table({"text": ["a"]}), table := io.BytesIO())
    url, faults = store.create({"t.parquet": table.getvalue()}), [503]
    store.server.fault = lambda name: faults.pop() if faults else None
    rows = read_arrow(storage, f"{url}/t.parquet", PARQUET).rows  # One failure is bridged.

    store.server.fault = lambda name: 503
    assert refused(lambda: list(rows(["text"]))).code.endswith("_UNREACHABLE")
    store.server.down = True
    for work in (storage.file, storage.walk, storage.open, storage.read, lambda path: storage.find(path, url)):
        assert refused(work, f"{url}/x").code.endswith("_UNREACHABLE")


def test_an_object_that_is_stored_compressed_is_read_unpacked(gcs, storage):
    gcs.put(bucket := gcs.bucket(), "t.csv", gzip.compress(b"text" * 100), contentEncoding="gzip")

    assert storage.open(f"gs://{bucket}/t.csv").read() == b"text" * 100


def test_googles_refusals_are_told_from_its_outages(gcs, monkeypatch, tmp_path):
    gcs.put(bucket := gcs.bucket(), "x", b"x")
    gcs.readers[bucket] = "red"

    def problem():
        return refused(Storage(tmp_path).walk, f"gs://{bucket}")

    assert "Anonymous caller" in problem().reason
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key"))
    assert "missing, damaged" in problem().reason
    gcs.write_key(tmp_path / "key", "blue")
    assert problem().reason.endswith("cannot be read: Forbidden: blue does not have access.")
    gcs.token_status = 400
    assert "cannot be read: ('invalid_grant" in problem().reason
    gcs.token_status = 503
    monkeypatch.setattr("tunerd_trainer.storage.gcs.RETRY_PAUSES", ())
    assert problem().code == "STORAGE_UNREACHABLE"
    (tmp_path / "own").write_text('{"type": "external_account"}')
    monkeypatch.setenv(ONLY_KEY_VARIABLE, str(tmp_path / "own"))
    assert "service account's key" in problem().reason
    monkeypatch.setitem(sys.modules, "gcsfs.core", None)
    assert problem().code == "EXTRA_MISSING"


def test_a_storage_stays_at_the_commit_that_it_first_saw(hub, storage, tmp_path):
    url = f"hf://datasets/{(name := hub.dataset({'x.tar': b'old'}))}"
    repo, pinned = hub.datasets[name], storage.pinned(f"{url}/data/{{00..12}}-*?.tar")
    first, second = repo.branches["main"], repo.commit({"x.tar": b"new"})
    branches = {branch: repo.commit({}, branch) for branch in ("team/new", "refs/convert/parquet")}

    assert pinned == storage.pinned(pinned) == f"{url}@{first}/data/{{00..12}}-*?.tar"
    assert storage.read(f"{url}@main/x.tar") == Storage(tmp_path).read(storage.file(f"{url}/x.tar").path) == b"old"
    assert Storage(tmp_path).pinned(url) == f"{url}@{second}"
    assert storage.file(f"{url}/x.tar").stamp.endswith(f" 3 {hashlib.sha256(b'old').hexdigest()}")
    assert storage.pinned(f"{url}@team%2Fnew/") == f"{url}@{branches['team/new']}/"
    assert storage.pinned(f"{url}@refs/convert/parquet/a") == f"{url}@{branches['refs/convert/parquet']}/a"
    assert [storage.pinned(path) for path in ("/a@b", "gs://b/c")] == ["/a@b", "gs://b/c"]
    assert joined(f"{url}@{first}/a", "../../../other/x") == f"{url}@{first}/other/x"


def test_the_hubs_refusals_name_their_cause(hub, tmp_path, monkeypatch):
    public, private, gated = (hub.dataset({"x": b"x"}) for _ in range(3))
    hub.readers |= dict.fromkeys((private, gated), "hf_right")
    hub.gated.add(gated)

    def walk(name):
        return Storage(tmp_path).walk(f"hf://datasets/{name}")

    causes = {"acme/absent": "does not exist", private: "private", gated: "gated"}
    for token in ("", "hf_wrong"):
        monkeypatch.setenv("HF_TOKEN", token)
        for name, cause in (causes | {f"{public}@{each}": "no revision" for each in ("v9", COMMIT)}).items():
            assert cause in refused(walk, name).reason
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    assert len(walk(private)) == len(walk(gated)) == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refused(walk, public).reason


@pytest.mark.parametrize(
    ("root", "allowed", "forbidden"),
    [
        ("gs://b/data", ["", "/t-{000..127}.tar", "/*.tar"], ["base", "*", "/../x", "/%2e%2E/x", "/..%2Fx"]),
        ("hf://datasets/o", ["/n", "/n@v1/d/t-*.parquet"], ["ther/n", "/../p/n", "/n/../../p/n", "/%2e%2e/p", "/*"]),
        ("hf://datasets/o/n", ["", "@v1", "@a%2Fb/x", "@refs/pr/1/x"], ["2", "@..", "@%2e%2e", "@a%2F..%2Fb", "%2Fx"]),
        (f"hf://datasets/o/n@{COMMIT}", ["", "/x"], ["a", "/../x"]),
    ],
)
def test_a_root_allows_only_what_is_below_it(root, allowed, forbidden):
    allows = AllowedPaths([root]).allows

    assert not root_error(root)
    assert [rest for rest in allowed + forbidden if allows(root + rest)] == allowed
    assert not any(url_error(root + rest) for rest in allowed)


@pytest.mark.parametrize(
    ("root", "path", "is_allowed"),
    [
        ("hf://o", "o/n", False),
        ("hf://", "o/n", False),
        ("hf://datasets", "o/n", True),
        ("hf://datasets/o/n/data", "o/n@v1/data/x", True),
        ("hf://datasets/o/n/data", "o/n@data/x", False),
        (f"hf://datasets/o/n@{COMMIT}", "o/n", False),
    ],
)
def test_the_hub_is_asked_only_about_allowed_datasets(root, path, is_allowed, hub, tmp_path):
    hub.authorizations.clear()

    problem = refused(Storage(tmp_path, AllowedPaths([root])).pinned, f"hf://datasets/{path}")

    assert (problem.code != "PATH_NOT_ALLOWED", bool(hub.authorizations)) == (is_allowed, is_allowed)


@pytest.mark.parametrize(
    "url", ["hf://o/n", "hf://datasets/o", "hf://datasets/o/*", "hf://k:s@datasets/o/n", "gs://k@b"]
)
def test_a_malformed_url_is_refused(url):
    assert "the URL must" in url_error(url)
