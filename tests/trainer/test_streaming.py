"""Streamed shards through the library: their order, what a revision freezes, and windows."""

import json
from collections import Counter

import pytest

from tests.support.data import write_images
from tests.support.problems import problem_of
from tests.support.shards import members_of, number_of, size_of, tar_of, write_shards
from tests.support.steps import prepare_run, trained_bytes
from tunerd_proto.internal import PlanWindow
from tunerd_trainer.data import freezing
from tunerd_trainer.data.entry_sizes import EntrySizes
from tunerd_trainer.data.sources import shards
from tunerd_trainer.library import check, train
from tunerd_trainer.run import stages
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.storage import local

COUNTS = [5, 7, 6, 3, 8, 6, 5, 7, 4, 9]
TOTAL = sum(COUNTS)
SHARD_OF = [index for index, count in enumerate(COUNTS) for _ in range(count)]


@pytest.fixture(autouse=True)
def few_first_shards(monkeypatch):
    monkeypatch.setattr(freezing, "FIRST_SAMPLES", 4)


@pytest.fixture
def streamed(make_spec):
    def make(folder, *overrides):
        settings = (f"datasets[0].path={folder}", "datasets[0].stream=true", "datasets[0].shard_group=2")
        return make_spec(*settings, "batch_size=3", *overrides)

    return make


def order_of(spec, folder, samples, on_event=lambda event: None):
    """Scans the shards of that many samples, and encodes only the spec's steps."""
    prepared, steps = prepare_run(spec, folder, on_event), -(-samples // spec.batch_size)
    request = PlanWindow(from_step=0, until_step=steps, room_bytes=2**40)
    assert stages.plan_window(prepared.job, request, prepared.reporter).until_step == steps
    plan = prepared.first_plan()
    return [view for step in range(steps) for view in plan.batch(step)][:samples]


def test_each_pass_has_every_sample_once_and_mixes_only_a_group_of_shards(streamed, tmp_path):
    order = list(
        map(number_of, order_of(streamed(write_shards(tmp_path / "data", COUNTS)), tmp_path / "run", 3 * TOTAL))
    )

    passes, groupings = [order[start : start + TOTAL] for start in range(0, 3 * TOTAL, TOTAL)], set()
    for numbers in passes:
        assert sorted(numbers) == list(range(TOTAL))
        groups, left = [], numbers
        while left:
            groups.append(tuple(sorted(list(dict.fromkeys(SHARD_OF[number] for number in left))[:2])))
            size = sum(COUNTS[shard] for shard in groups[-1])
            assert {SHARD_OF[number] for number in left[:size]} == set(groups[-1])
            assert left[:size] != sorted(left[:size])
            left = left[size:]
        groupings.add(tuple(groups))
    assert len(groupings) == 3


def test_the_order_depends_on_the_seed_and_not_on_the_format_the_place_or_the_counts(streamed, tmp_path):
    def order(name, kind, *overrides):
        spec = streamed(write_shards(tmp_path / name / "data", COUNTS, kind), *overrides)
        return list(map(number_of, order_of(spec, tmp_path / name / "run", 2 * TOTAL)))

    estimated = order("a", "tar")

    assert order("b", "parquet") == order("c", "arrow") == order("d", "tar", "steps=null", "epochs=0.1") == estimated
    assert order("e", "tar", "seed=1") != estimated


def test_the_first_steps_read_only_their_own_shards_and_any_step_is_found_from_cold(streamed, tmp_path):
    spec = streamed(write_shards(tmp_path / "data", COUNTS), "steps=1")

    prepared = prepare_run(spec, tmp_path / "run")

    assert len(list(prepared.folder.shard_scans.glob("*.arrow"))) == 2
    order = order_of(spec, tmp_path / "run", 12 * TOTAL)
    for step in (230, 7, 20, 19, 101):
        assert prepared.first_plan().batch(step) == order[3 * step : 3 * step + 3]
    assert len(prepared.first_plan().batch(2 * 10**9)) == 3


@pytest.mark.parametrize("weights", [(), (3, 1, 2)])
def test_an_epoch_mixes_streams_and_folders_in_their_shares(weights, streamed, tmp_path):
    first, second = write_shards(tmp_path / "a", COUNTS), write_shards(tmp_path / "b", [3] * 8, "parquet", first=100)
    others = [f"datasets[1].path={write_images(tmp_path / 'c')}", "datasets[1].resolution=32", "datasets[1].repeats=2"]
    others += [f"datasets[2].path={second}", "datasets[2].resolution=32", "datasets[2].stream=true"]
    others += [f"datasets[{index}].weight={weight}" for index, weight in enumerate(weights)]
    shares = (60, 20, 40) if weights else (TOTAL, 14, 24)

    order = order_of(streamed(first, "steps=null", "epochs=0.05", *others), tmp_path / "run", 2 * sum(shares))

    for epoch in (order[: sum(shares)], order[sum(shares) :]):
        assert Counter(view.sample.dataset for view in epoch) == dict(enumerate(shares))
        assert {view.sample.dataset for view in epoch[: len(epoch) // 2]} == {0, 1, 2}
    for dataset, size in enumerate((TOTAL, 7, 24)):
        uses = Counter(view.sample.target.sha256 for view in order if view.sample.dataset == dataset)
        assert len(uses) == size
        assert max(uses.values()) - min(uses.values()) <= 1


@pytest.mark.parametrize(
    ("files", "length", "is_estimate"),
    [
        ({}, "steps=1", True),
        ({}, "epochs=0.01", False),
        ({"sizes.json": {f"{n:05}.tar": count for n, count in enumerate(COUNTS)}}, "steps=1", False),
        ({f"{n:05}_stats.json": {"successes": count} for n, count in enumerate(COUNTS)}, "steps=1", False),
        (
            {"wids-meta.json": {"shardlist": [{"url": f"{n:05}.tar", "nsamples": c} for n, c in enumerate(COUNTS)]}},
            "steps=1",
            False,
        ),
        ({"sizes.json": {f"{n:05}.tar": 1000 for n in range(10)}}, "epochs=0.01", False),
        ({"sizes.json": [1, 2], "_info.json": {"splits": 3}}, "steps=1", True),
    ],
)
def test_the_count_is_recorded_or_read_from_headers_or_else_called_an_estimate(
    files, length, is_estimate, streamed, tmp_path
):
    data = write_shards(tmp_path / "data", COUNTS)
    for name, content in files.items():
        (data / name).write_text(json.dumps(content))

    revision = prepare_run(streamed(data, "steps=null", length), tmp_path / "run").recipe.journal.changes[0].revision

    assert (revision.shards, revision.is_estimate) == (len(COUNTS), is_estimate)
    assert revision.images == (pytest.approx(TOTAL, rel=0.3) if is_estimate else TOTAL)


@pytest.mark.parametrize(
    ("text", "is_used"), [('{"00000.tar": "5", "00001.tar": 7.0}', True), ('{"00000.tar": 5,}', False)]
)
def test_a_sizes_file_is_used_or_named(text, is_used, streamed, tmp_path):
    data, events = write_shards(tmp_path / "data", [5, 7]), []
    (data / "sizes.json").write_text(text, encoding="utf-8-sig")

    revision = prepare_run(streamed(data), tmp_path / "run", events.append).recipe.journal.changes[0].revision

    assert revision.is_estimate == any("true count as JSON: sizes.json" in each.notice for each in events) != is_used


def test_a_count_follows_its_mended_record_whatever_the_cache_remembers(streamed, monkeypatch, tmp_path):
    monkeypatch.setattr(local, "SETTLING_NANOSECONDS", 0)
    data = write_shards(tmp_path / "data", [5] * 3)

    def count(run, last):
        (data / "sizes.json").write_text(json.dumps({"00000.tar": 5, "00001.tar": 5, "00002.tar": last}))
        return prepare_run(streamed(data), tmp_path / run, cache=tmp_path).recipe.journal.changes[0].revision.images

    assert (count("wrong", 50), count("mended", 5)) == (60, 15)


def test_removed_shards_are_counted_although_the_rest_would_not_be_streamed(make_spec, monkeypatch, tmp_path):
    monkeypatch.setattr(shards, "MIN_STREAMED_SAMPLES", 50)
    prepared = prepare_run(
        make_spec(f"datasets[0].path={write_shards(tmp_path / 'data', COUNTS, 'parquet')}"), tmp_path
    )
    for path in sorted((tmp_path / "data").iterdir())[:4]:
        path.unlink()

    changes = stages.compare(prepared.job, prepared.recipe.journal.changes[0].revision, prepared.reporter)

    assert (changes.added, changes.changed, changes.removed) == (0, 0, 4)


def test_damaged_and_held_out_samples_are_left_out_of_every_pass_and_every_replay(streamed, tmp_path):
    data, events = write_shards(tmp_path / "data", COUNTS), []
    members = members_of([100, 101, 102, *range(5)])  # The last are copies of the first shard's.
    members[2] = (members[2][0], members[2][1][:-200])
    (data / "00010.tar").write_bytes(tar_of(members))
    spec = streamed(data, "validation.split=1")

    order = order_of(spec, tmp_path / "run", 2 * (TOTAL + 5), events.append)

    prepared = prepare_run(spec, tmp_path / "run")
    held_out = number_of(prepared.held_out()[0])
    expected = Counter(number for number in [*range(TOTAL), 100, 102, *range(5)] * 2 if number != held_out)
    assert Counter(map(number_of, order)) == expected
    (warning,) = (event.warning for event in events if event.warning.code == "IMAGE_SKIPPED")
    assert f"{data}/00010.tar/000101.png is skipped: the image cannot be decoded" in warning.reason
    for index, scan in enumerate(sorted(prepared.folder.shard_scans.iterdir())):
        scan.write_bytes(scan.read_bytes()[:-9]) if index % 3 else scan.unlink()
    assert order_of(spec, tmp_path / "run", len(order)) == order


def test_a_stream_of_mostly_unusable_samples_stops(streamed, tmp_path):
    data = write_shards(tmp_path / "data", [4])
    for index in range(1, 6):
        (data / f"{index:05}.tar").write_bytes(tar_of(members_of(range(10))[::2]))

    problem = problem_of(lambda: train(streamed(data, "steps=20"), tmp_path / "run"))

    assert (problem.code, "max_skipped" in problem.fix) == ("DATASET_UNUSABLE", True)


@pytest.mark.parametrize("how", ["changed", "been removed"])
def test_a_shard_that_changes_stops_the_run_at_its_first_step_until_it_is_restored(how, streamed, tmp_path):
    data = write_shards(tmp_path / "data", COUNTS)
    spec = streamed(data, "steps=20")
    last = SHARD_OF[number_of(order_of(spec, tmp_path / "order", TOTAL)[-1])]
    original = (shard := data / f"{last:05}.tar").read_bytes()

    def spoil(event):
        if event.progress.phase == "scan shards":
            shard.write_bytes(original.replace(b"picture", b"drawing")) if how == "changed" else shard.unlink(True)

    problem = problem_of(lambda: train(spec, tmp_path / "run", on_event=spoil))

    assert (problem.code, f"{shard} has {how}" in problem.reason) == ("SOURCE_CHANGED", True)
    assert 10 < RunFolder(tmp_path / "run").saved_step() < 20
    shard.write_bytes(original)
    assert trained_bytes(spec, tmp_path / "run") == trained_bytes(spec, tmp_path / "twin")


def test_training_again_takes_up_new_shards_and_scans_only_those(streamed, tmp_path):
    data, events = write_shards(tmp_path / "data", COUNTS), []
    train(streamed(data, "steps=20"), tmp_path / "run")
    scans = {path: path.stat().st_mtime_ns for path in (tmp_path / "run/revisions/shards").iterdir()}
    (data / "00010.tar").write_bytes(tar_of(members_of(range(100, 103))))

    train(streamed(data, "steps=41"), tmp_path / "run", on_event=events.append)

    assert any("1 new file" in event.notice for event in events)
    now = {path: path.stat().st_mtime_ns for path in (tmp_path / "run/revisions/shards").iterdir()}
    assert (len(now), now.items() >= scans.items()) == (22, True)


def test_large_shards_are_streamed_unasked_but_not_by_a_run_that_has_read_them_whole(make_spec, monkeypatch, tmp_path):
    settings, events = [f"datasets[0].path={write_shards(tmp_path / 'data', COUNTS, 'parquet')}"], []
    train(make_spec(*settings), tmp_path / "old")
    monkeypatch.setattr(shards, "MIN_STREAMED_SAMPLES", 50)

    old, new = (prepare_run(make_spec(*settings, "steps=8"), tmp_path / name, events.append) for name in ("old", "new"))

    assert [
        each.revision.shards for run in (old, new) for each in run.recipe.journal.changes if each.revision.number
    ] == [0, 10]


def test_a_long_epoch_of_repeats_is_shuffled_a_pass_at_a_time_and_says_so(make_spec, tmp_path):
    data, events = write_images(tmp_path / "data", [(32, 32)] * 250), []

    prepared = prepare_run(make_spec(f"datasets[0].path={data}", "datasets[0].repeats=10000"), tmp_path, events.append)

    plan = prepared.first_plan()
    first, last = ([view.sample for step in range(at, at + 125) for view in plan.batch(step)] for at in (0, 1_249_875))
    assert (len(set(first)), set(last), first == last) == (250, set(first), False)
    assert [event.progress.done for event in events if event.progress.phase == "shuffle"] == [0, 1]


@pytest.mark.parametrize("source", ["shards", "folder"])
def test_a_quarter_of_the_cache_gives_the_same_bits(source, streamed, make_spec, tmp_path):
    settings = ("steps=null", "epochs=1.5", "batch_size=4", "datasets[0].flip=true", "validation.split=2")
    if source == "shards":
        spec = streamed(write_shards(tmp_path / "data", [20] * 10), *settings)
    else:
        spec = make_spec(f"datasets[0].path={write_images(tmp_path / 'data', [(32, 32)] * 500)}", *settings)
    whole, sizes, turns = trained_bytes(spec, tmp_path / "whole"), [], []
    limit = size_of(tmp_path / "whole/cache") // 4

    def measure(event):
        if event.HasField("checkpoint"):
            sizes.append(size_of(tmp_path / "windows/cache"))
        turns.extend([event.step] if event.HasField("state") else [])

    assert trained_bytes(spec, tmp_path / "windows", cache_size=limit, on_event=measure) == whole
    assert limit / 2 < max(sizes) <= limit
    assert 5 < len(turns) < 15


def test_a_cache_too_small_for_a_window_is_refused_with_a_size_that_works(streamed, tmp_path):
    spec = streamed(write_shards(tmp_path / "data", COUNTS), "steps=30")

    problem = problem_of(lambda: check(spec, tmp_path / "cache", cache_size=20_000))

    assert problem.code == "CACHE_TOO_SMALL"
    assert train(spec, tmp_path / "run", cache_size=1000 * int(problem.fix.split()[3].removesuffix("kB,")))


@pytest.mark.slow_unless(family=["sd3", "qwen-image"])
def test_no_entry_is_larger_than_was_set_aside_for_it(family, make_spec, tmp_path):
    prepared = prepare_run(make_spec(family=family), tmp_path)
    sizes, cache = EntrySizes(prepared.cache, prepared.model.family, prepared.placement), prepared.cache

    for view in prepared.first_plan().batch(0):
        for crop in view.crops():
            assert 0 <= sizes.image_bytes(crop) - cache.image(crop).stat().st_size < 256
        for prompt in cache.prompts_for(view):
            assert cache.text(*prompt).stat().st_size <= sizes.text_bytes(prompt)
