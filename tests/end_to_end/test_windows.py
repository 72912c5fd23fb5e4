"""Data that is larger than the cache, through a real daemon and from a real object store."""

import json
import shutil
from collections import Counter
from contextlib import closing, contextmanager

import pytest

from tests.support.daemon import Daemon, events_of, eventually
from tests.support.data import write_images
from tests.support.polling import polling
from tests.support.shards import size_of, write_shards
from tunerd import FailedError, RefusedError

COUNTS = [12] * 60
STEPS = 100  # Of 6 samples.


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), COUNTS)


@pytest.fixture
def streamed(make_spec):
    def make(path, *overrides):
        settings = (f"datasets[0].path={path}", "datasets[0].stream=true", "datasets[0].shard_group=2")
        return make_spec(*settings, "batch_size=6", f"steps={STEPS}", "checkpoint.every=7", *overrides)

    return make


@contextmanager
def sizes_of(cache):
    """Samples the folder's size as often as it can."""
    sizes = []
    with polling(lambda: sizes.append(size_of(cache)), 0.05):
        yield sizes


def quarter_of(daemon, run):
    """Of the space that the images and captions of `COUNTS` take."""
    estimate = run.status().estimate
    return sum(COUNTS) * (estimate.cached_image_bytes + estimate.cached_caption_bytes) // 4


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.full_unless(processes=[2])
def test_a_quarter_of_the_cache_gives_the_same_bits_across_kills_a_swap_and_an_outage(
    processes, daemon, s3, local, streamed, tmp_path
):
    other = write_shards(tmp_path / "other", COUNTS, "parquet", first=1000)

    def start(daemon, first, second):
        run = daemon.client.start(streamed(first, f"processes={processes}"), paused=True)
        run.swap([{"path": second, "stream": True, "shard_group": 2}], at_step=70).wait(applied=False)
        run.resume()
        return run

    expected = daemon.weights(twin := start(daemon, str(local), str(other)))
    limit = quarter_of(daemon, twin)
    with (
        closing(Daemon(tmp_path, f"--cache-size={limit}", env=s3.env)) as small,
        sizes_of(small.state / "cache") as sizes,
    ):
        run = start(small, f"s3://{s3.bucket(local)}/data/{{00000..00059}}.tar", f"s3://{s3.bucket(other)}/data")
        run.wait(step=10)
        eventually(lambda: small.jobs("train"))[-1].kill()
        run.wait(step=25)
        s3.fault = lambda method, path: 503
        eventually(lambda: run.status().last_warning.warning.code == "STORAGE_UNREACHABLE", 300)
        s3.fault = lambda method, path: None
        run.wait(step=50)
        small.process.kill()
        small.process.wait()
        small.start()
        run.wait(step=75)
        eventually(lambda: small.jobs("encode") or run.status().step > 90)
        for job in small.jobs("encode"):
            job.kill()

        assert small.weights(run) == expected
        assert limit / 2 < max(sizes) <= limit
        assert not list(small.state.glob("cache/shards/*"))


@pytest.mark.slow
def test_each_shard_is_fetched_once_an_epoch_in_one_request_and_encoded_while_the_run_trains(s3, streamed, tmp_path):
    counts, data = [100] * 10 + [24] * 20, tmp_path / "data"  # The first 1,000 are also read before the first step.
    write_shards(data, counts)
    (data / "sizes.json").write_text(json.dumps({f"{index:05}.tar": count for index, count in enumerate(counts)}))
    bucket, limit = s3.bucket(data), 2_500_000
    with closing(Daemon(tmp_path, f"--cache-size={limit}", env=s3.env)) as small:
        ended = (
            run := small.client.start(
                streamed(f"s3://{bucket}/data", "steps=null", "epochs=2", "batch_size=20", "datasets[0].shard_group=1")
            )
        ).wait()

        reads = Counter(path for method, path in s3.requests if method == "GET" and path.startswith(f"/{bucket}/data/"))
        assert (ended.attempt, ended.step, len(reads)) == (1, 2 * sum(counts) // 20, len(counts) + 1)
        assert max(count for path, count in reads.items() if "00010.tar" <= path[-9:] <= "00029.tar") <= 2
        assert [event.step for event in events_of(run, "state")] == [0, 0, 0, ended.step]


@pytest.mark.slow
def test_a_folder_that_does_not_fit_is_encoded_in_windows_beside_a_run_that_keeps_its_entries(
    daemon, make_spec, tmp_path
):
    large, little = write_images(tmp_path / "large", [(32, 32)] * 400), write_images(tmp_path / "little", seed=5)
    spec = make_spec(f"datasets[0].path={large}", "batch_size=6", "steps=80")
    expected = daemon.weights(twin := daemon.client.start(spec))
    limit = 400 * twin.status().estimate.cached_image_bytes // 2
    with closing(Daemon(tmp_path, f"--cache-size={limit}")) as small, sizes_of(small.state / "cache") as sizes:
        paused = small.client.start(make_spec(f"datasets[0].path={little}", "steps=100000"))
        paused.wait(step=1)
        paused.pause()
        shutil.rmtree(little)

        assert small.weights(run := small.client.start(spec)) == expected
        assert sum("a window at a time" in event.notice for event in run.watch()) == 1
        assert max(sizes) <= limit
        paused.resume()
        paused.wait(step=paused.status().step + 10)


@pytest.mark.slow
def test_a_run_waits_for_the_room_that_another_holds(make_spec, local, streamed, tmp_path):
    data = write_images(tmp_path / "data", [(32, 32)] * 100)
    with closing(Daemon(tmp_path)) as own:
        holder = own.client.start(make_spec(f"datasets[0].path={data}", "steps=100000"))
        holder.wait(step=1)
        holder.pause()
    with closing(Daemon(tmp_path, f"--cache-size={size_of(own.state / 'cache/latents') + 10_000}")) as small:
        run = small.client.start(streamed(local, "steps=3", "batch_size=1"))
        eventually(lambda: run.status().waiting_for.code == "CACHE_FULL")

        small.client.run(holder.id).cancel()

        assert not run.wait().HasField("waiting_for")


@pytest.mark.slow
def test_a_shard_that_has_gone_fails_the_run_once_it_is_saved_and_a_swap_or_a_fork_goes_on(daemon, s3, local, streamed):
    bucket = s3.bucket(local)
    spec = streamed(f"s3://{bucket}/data/{{00000..00029}}.tar", "steps=60", "checkpoint.every=20", "checkpoint.keep=5")
    expected = daemon.weights(twin := daemon.client.start(spec))
    fork = daemon.client.start(spec, origin=(twin.id, 20))
    assert daemon.weights(fork) == expected
    daemon.client.cache(prune=True)
    run = daemon.client.start(spec, origin=(twin.id, 20), keep_data=True, paused=True)
    last = max(
        (daemon.state / "runs" / twin.id).glob("revisions/shards/*.json"), key=lambda path: path.stat().st_mtime_ns
    )
    gone = json.loads(last.read_text())["path"]
    s3.client.delete_object(Bucket=bucket, Key=gone.partition(f"{bucket}/")[2])
    run.resume()

    with pytest.raises(FailedError, match=f"{gone} has been removed"):
        run.wait()

    assert 50 < run.status().step == run.status().checkpoints[-1].step < 60
    run.swap(streamed(f"s3://{bucket}/data")).wait(applied=False)
    run.resume()
    assert run.wait().revisions[-1].shards == 59


@pytest.mark.slow
def test_the_handshake_and_a_swap_refuse_a_cache_that_is_too_small_for_a_window(make_spec, local, streamed, tmp_path):
    with closing(Daemon(tmp_path, "--cache-size=150kB")) as small:
        with pytest.raises(RefusedError, match=r"Raise --cache-size to \d+kB"):
            small.client.check(streamed(local))
        run = small.client.start(make_spec("batch_size=6", "steps=100000"))

        with pytest.raises(FailedError, match="Raise --cache-size"):
            run.swap(streamed(local)).wait()

        run.wait(step=run.status().step + 2)


def test_uploaded_shards_are_inspected_by_their_pattern(daemon, local, spec_file):
    settings = (f"--set=datasets[0].path={local}/0000*.tar", "--set=datasets[0].stream=true")

    inspection = json.loads(daemon.cli("inspect", spec_file, "--upload", "--json", *settings).stdout)

    assert (inspection["images"], "streamed from 10 shards" in inspection["notes"][0]) == (120, True)


@pytest.mark.slow
def test_a_longer_run_and_swaps_to_half_cached_data_and_to_shards_of_weight_0_keep_the_bound(s3, make_spec, tmp_path):
    large, limit = write_images(tmp_path / "large", [(32, 32)] * 600), 500_000
    halves = [str(write_images(tmp_path / str(seed), [(32, 32)] * 130, seed)) for seed in (1, 2)]
    bucket = s3.bucket(write_shards(tmp_path / "shards", [4] * 8, padding=10**6))
    with (
        closing(Daemon(tmp_path, f"--cache-size={limit}", env=s3.env)) as small,
        sizes_of(small.state / "cache") as sizes,
    ):
        (run := small.client.start(make_spec(f"datasets[0].path={large}", "steps=10"))).wait()
        (large / "000.txt").write_text("edited")
        run.update({"steps": 100_000}, reopen=True).wait(applied=False)
        run.resume()
        run.wait(step=20)
        run.cancel()
        small.client.start(make_spec(f"datasets[0].path={halves[0]}", "steps=null", "epochs=1", "batch_size=10")).wait()
        (run := small.client.start(make_spec("steps=100000"))).wait(step=1)
        run.swap(halves).wait()
        unused = {"path": f"s3://{bucket}/data", "stream": True, "weight": 0}

        with pytest.raises(FailedError, match="Raise --cache-size"):
            run.swap([halves[0], unused]).wait()

        assert max(sizes) <= limit


@pytest.mark.slow
def test_an_upload_larger_than_the_cache_leaves_room_to_train(local, streamed, tmp_path):
    data = shutil.copytree(local, tmp_path / "data")
    (data / "00030.tar").write_bytes(b"")
    with closing(Daemon(tmp_path, "--cache-size=700kB")) as small:
        run = small.client.start(small.client.upload(streamed(data, "steps=120", "datasets[0].shard_group=8")))

        assert run.wait().revisions[0].skipped == 1
        assert size_of(small.state / "cache") - size_of(small.state / "cache/uploads") <= 700_000
