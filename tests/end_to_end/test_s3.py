import shutil
from collections import Counter
from itertools import islice

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.data import write_images
from tests.support.problems import problem_of
from tunerd import FailedError


@pytest.mark.parametrize("key", ["data", "data/", "data/captions.csv", "data/embedded.parquet", "data/all.zip"])
def test_a_bucket_gives_the_weights_of_the_same_files_on_disk(key, daemon, s3, make_spec, tmp_path):
    local = write_images(tmp_path / "local", seed=len(key) + 100)
    files, remote = sorted(local.glob("*.png")), shutil.copytree(local, tmp_path / "remote")
    captions = [file.with_suffix(".txt").read_text() for file in files]
    (remote / "captions.csv").write_text("\n".join(["image,text", *map("{0.name},{1}".format, files, captions)]))
    parquet.write_table(
        pa.table({"image": [file.read_bytes() for file in files], "text": captions}), remote / "embedded.parquet"
    )
    shutil.make_archive(remote / "all", "zip", local)

    from_s3 = daemon.weights(daemon.client.start(make_spec(f"datasets[0].path=s3://{s3.bucket(remote)}/{key}")))

    assert from_s3 == daemon.weights(daemon.client.start(make_spec(f"datasets[0].path={local}")))


@pytest.mark.full
def test_every_page_is_listed_and_a_rescan_fetches_nothing(daemon, s3, make_spec, tmp_path):
    bucket = s3.bucket(write_images(tmp_path, [(32, 32)] * 501))
    spec = make_spec(f"datasets[0].path=s3://{bucket}/data")

    first = daemon.client.inspect(spec)
    s3.requests.clear()
    second = daemon.client.inspect(spec)

    assert (first.images, second) == (501, first)
    assert not [path for _, path in s3.requests if path.endswith((".png", ".txt"))]


def test_a_server_that_fails_now_and_then_loses_no_image(daemon, s3, images, make_spec):
    bucket, asked = s3.bucket(images), Counter()
    s3.fault = lambda method, path: asked.update([path]) or (503 if asked[path] == 1 else None)

    found = daemon.client.inspect(make_spec(f"datasets[0].path=s3://{bucket}/data"))

    assert (found.images, list(found.skipped)) == (7, [])


def test_an_image_that_is_denied_stops_the_run_and_is_not_skipped(daemon, s3, images, make_spec):
    bucket = s3.bucket(images)
    s3.fault = lambda method, path: 403 if path.endswith("003.png") else None
    run = daemon.client.start(make_spec(f"datasets[0].path=s3://{bucket}/data"))

    with pytest.raises(FailedError, match=r"003\.png cannot be read: AccessDenied"):
        run.wait()
    s3.fault = lambda method, path: None
    run.resume()

    assert run.wait().revisions[0].images == 7


@pytest.mark.parametrize(
    ("override", "code"),
    [
        ("datasets[0].path=s3://{}/absent", "DATASET_NOT_FOUND"),
        ("datasets[0].path=s3://no-{}/data", "DATASET_NOT_FOUND"),
        ("datasets[0].path=s3://key:secret@{}/data", "BAD_PATH"),
        ("datasets[0].path=simplecache::s3://{}/data", "DATASET_NOT_FOUND"),
        ("datasets[0].path=http://127.0.0.1:9/{}", "BAD_PATH"),
        ("export=s3://no-{}/out", "STORAGE_REFUSED"),
        ("export=/{}", "BAD_PATH"),
    ],
)
def test_a_place_that_cannot_be_used_is_refused_before_the_run(override, code, daemon, s3, images, make_spec):
    problem = problem_of(daemon.client.start, make_spec(override.format(s3.bucket(images))))

    assert (problem.code, problem.field.partition(".")[0]) == (code, override.partition("=")[0].partition(".")[0])
    assert "secret" not in problem.reason


@pytest.mark.parametrize("method", ["lora", "full"])
def test_an_export_is_written_to_the_bucket_at_the_end_and_on_request(method, daemon, s3, make_spec, tmp_path):
    bucket = s3.bucket()
    run = daemon.client.start(make_spec(f"method={method}", f"export=s3://{bucket}/end"))
    run.wait()

    asked = daemon.cli("download", run.id, f"s3://{bucket}/asked/")

    files = {path.relative_to(tmp_path).as_posix(): path.read_bytes() for path in run.download(tmp_path)}
    assert asked.stdout == f"Saved step 4 in s3://{bucket}/asked/\n"
    assert s3.objects(bucket, "") == {f"{prefix}/{name}": files[name] for prefix in ("end", "asked") for name in files}


def test_an_export_replaces_only_its_own_runs_unchanged_objects(daemon, s3, make_spec):
    url = f"s3://{(bucket := s3.bucket())}/out"
    (ours := daemon.client.start(make_spec(f"export={url}", "checkpoint.every=2"))).wait()
    (theirs := daemon.client.start(make_spec("seed=1"))).wait()
    ours.export_to(url, step=2)
    before = s3.objects(bucket, "out/")

    refused = problem_of(daemon.client.check, make_spec(f"export={url}"))
    assert (refused.code, problem_of(theirs.export_to, url).code) == ("OUTPUT_TAKEN",) * 2
    assert daemon.client.check(make_spec(f"export={url}", *refused.overrides))
    assert s3.objects(bucket, "out/") == before
    assert daemon.cli("download", theirs.id, url, "--force").returncode == 0
    s3.client.put_object(Bucket=bucket, Key="out/README.md", Body=b"mine")
    assert (problem_of(theirs.export_to, url).code, s3.objects(bucket, "out/")["README.md"]) == (
        "OUTPUT_TAKEN",
        b"mine",
    )


def test_a_run_whose_export_is_denied_fails_and_a_resume_writes_it(daemon, s3, make_spec):
    bucket = s3.bucket()
    spec = make_spec(f"export=s3://{bucket}/out")
    run = daemon.client.start(spec, paused=True)
    s3.fault = lambda method, path: 403
    run.resume()

    with pytest.raises(FailedError, match="cannot be written"):
        run.wait()
    s3.fault = lambda method, path: None
    run.resume()
    run.wait()

    assert len(s3.objects(bucket, "out/")) == 2
    spec.steps = 8
    assert problem_of(lambda: daemon.client.start(spec, origin=(run.id, 4))).code == "OUTPUT_TAKEN"


def test_requests_do_not_multiply_with_crops_other_files_or_a_tables_folders(daemon, s3, make_spec, tmp_path):
    for index in range(150):
        (write_images(tmp_path / str(index), [(40, 32)], seed=500 + index) / "clip.mp4").write_bytes(b"video")
    (tmp_path / "t.csv").write_text("image,text\n" + "".join(f"{index}/000.png,x\n" for index in range(150)))
    bucket = s3.bucket(tmp_path)

    def requests(ending, work, dataset):
        s3.requests.clear()
        work(make_spec(f"datasets[0].path=s3://{bucket}/data{dataset}", "datasets[0].flip=yes", "steps=12"))
        return sum(method == "GET" and path.rstrip("/").endswith(ending) for method, path in s3.requests)

    assert requests(".mp4", daemon.client.check, "") <= 20
    assert requests(bucket, daemon.client.check, "/t.csv") < 110
    assert requests(".png", lambda spec: daemon.client.start(spec).wait(), "/0") == 2  # To scan it, and to encode it.


def test_a_policy_that_covers_only_the_folders_keys_is_enough(daemon, s3, images, make_spec):
    bucket = s3.bucket(images)
    s3.fault = lambda method, path: 403 if path.endswith("/data") else None

    assert daemon.client.inspect(make_spec(f"datasets[0].path=s3://{bucket}/data")).images == 7


@pytest.mark.slow
def test_a_run_outlasts_an_outage_of_more_tries_than_a_crash_gets(daemon, s3, make_spec):
    run = daemon.client.start(make_spec(f"export=s3://{s3.bucket()}/out"), paused=True)
    s3.fault = lambda method, path: 400
    run.resume()

    warnings = (event.warning.code for event in run.watch() if event.HasField("warning"))
    assert list(islice(warnings, 4)) == ["STORAGE_UNREACHABLE"] * 4
    s3.fault = lambda method, path: None
    assert run.wait().step == 4


def test_a_run_replaces_the_objects_of_its_own_export_that_has_been_pruned(daemon, s3, make_spec):
    path = f"s3://{s3.bucket()}/out"
    run = daemon.client.start(make_spec(f"export.path={path}"), paused=True)
    paused = run.pause_at(2)
    run.resume()
    paused.wait()
    run.export_to(path)
    daemon.client.cache(prune=True)
    assert not list(run.artifacts("exports/"))

    run.resume()

    assert run.wait().step == 4
