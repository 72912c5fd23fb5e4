import tempfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunerd_proto.internal.stored_pb2 import Change, Journal, Recipe
from tunerd_proto.v1.run_pb2 import DatasetRevision
from tunerd_proto.v1.spec_pb2 import DatasetSpec, RunSpec
from tunerd_trainer.core.buckets import Size
from tunerd_trainer.core.clips import Clip
from tunerd_trainer.core.journal import data_at, must_wait, spans, spec_at, total_steps
from tunerd_trainer.data.manifest import ROWS_IN_A_BATCH, Manifest, write_manifest
from tunerd_trainer.data.mixing import epoch_counts
from tunerd_trainer.data.plan import EpochPlan
from tunerd_trainer.data.samples import Asset, Sample
from tunerd_trainer.data.sources.entries import Location
from tunerd_trainer.engine.ranks import Ranks


def samples_of(rows):
    """Each row is a bucket, a dataset counted from 1, and optionally the sample's own repeats and its choices."""

    def sample(index, bucket, dataset, repeats=1, captions=1, random_crop=False, flip=False):
        texts = tuple(f"{index} {variant}" for variant in range(captions))
        return Sample(
            (Asset(Location(str(index)), ""),),
            texts,
            Size(1, 1),
            Size(bucket, 1),
            dataset - 1,
            repeats,
            random_crop,
            flip,
        )

    return [sample(index, *row) for index, row in enumerate(rows)]


def manifest_of(samples):
    with tempfile.TemporaryDirectory() as folder:
        write_manifest(Path(folder, "manifest"), samples)
        return Manifest(Path(folder, "manifest"))


def times_in_an_epoch(sample):
    """Dataset n has n + 1 repeats."""
    return (sample.dataset + 1) * sample.repeats


def plan_of(samples, *arguments):
    counts = [sum(times_in_an_epoch(each) for each in samples if each.dataset == index) for index in range(3)]
    return EpochPlan(manifest_of(samples), counts, *arguments)


STORED_MANIFEST = Path(__file__).parents[1] / "stored" / "manifest-3.arrow"


def buckets_in(batch):
    return len({view.sample.bucket for view in batch})


few = st.integers(1, 3)
rows = st.tuples(st.integers(1, 4), few, few, few, st.booleans(), st.booleans())
datasets = st.lists(rows, min_size=1, max_size=30).map(samples_of)
batch_sizes, seeds = st.integers(1, 12), st.integers(0, 2**62)


@given(datasets, batch_sizes, seeds)
def test_every_epoch_holds_each_image_its_repeats_times_in_full_batches(samples, batch_size, seed):
    plan, epoch = plan_of(samples, batch_size, seed, 1), sum(map(times_in_an_epoch, samples))

    batches = [plan.batch(step) for step in range(3 * epoch // batch_size + 1)]

    assert {len(batch) for batch in batches} == {batch_size}
    stream = [view.sample for batch in batches for view in batch]
    for start in (0, epoch, 2 * epoch):
        assert Counter(stream[start : start + epoch]) == {sample: times_in_an_epoch(sample) for sample in samples}


@given(datasets, batch_sizes, seeds)
def test_the_first_epoch_mixes_buckets_only_for_leftovers(samples, batch_size, seed):
    sizes = Counter(sample.bucket for sample in samples for _ in range(times_in_an_epoch(sample)))
    plan = plan_of(samples, batch_size, seed, 1)

    pure = sum(buckets_in(plan.batch(step)) == 1 for step in range(sizes.total() // batch_size))

    assert pure >= sum(size // batch_size for size in sizes.values())


def test_later_epochs_keep_whole_batches_though_they_begin_inside_one():
    plan = plan_of(samples_of([(index % 3, 1) for index in range(101)]), 8, 0, 1)

    mixed = sum(buckets_in(plan.batch(step)) > 1 for step in range(101))

    assert mixed <= 2 * 8  # At most two in each of the eight epochs.


@given(datasets, batch_sizes, seeds, st.integers(0, 50), st.integers(0, 50))
def test_what_is_reached_holds_all_that_the_steps_need_in_any_order_of_asking(samples, batch_size, seed, start, length):
    steps = range(start, start + length)

    reached = set(plan_of(samples, batch_size, seed, 1).reached(steps))

    plan = plan_of(samples, batch_size, seed, 1)
    shown = {view for step in reversed(steps) for view in plan.batch(step)}
    assert {view.caption for view in reached} >= {view.caption for view in shown}
    assert {view._replace(caption="") for view in reached} >= {view._replace(caption="") for view in shown}
    epochs = length * batch_size / sum(map(times_in_an_epoch, samples))
    fewest_passes = epochs * min(each.dataset + 1 for each in samples)
    assert reached == shown or fewest_passes > 16


def test_captions_crops_and_flips_are_drawn_evenly_and_only_where_asked():
    varied, plain = samples = samples_of([(1, 1, 1, 3, True, True), (1, 1)])
    plan = plan_of(samples, 2 * 1500, 0, 1)

    shown = Counter(plan.batch(0))

    assert [view[1:4] for view in shown if view.sample == plain] == [("1 0", 2, False)]
    counts = [count for view, count in shown.items() if view.sample == varied]
    assert len(counts) == 3 * 5 * 2
    assert 25 < min(counts) <= max(counts) < 75


def test_the_order_changes_with_the_epoch_the_revision_and_every_bit_of_the_seed():
    samples = samples_of([(1, 1)] * 30)
    cases = [(5, 1, 0), (5, 1, 1), (5, 2, 0), (5 + 2**32, 1, 0), (5 + 2**61, 1, 0), (6 + 2**61, 1, 0)]

    orders = {tuple(plan_of(samples, 30, seed, revision).batch(epoch)) for seed, revision, epoch in cases}

    assert len(orders) == len(cases)


def test_a_released_run_keeps_its_order():
    """The expected samples, captions, crops and flips are those of 0.1.0's plan."""
    plan = plan_of(samples_of([(1 + index % 2, 1 + index // 4, 1, 2, True, True) for index in range(6)]), 3, 7, 2)

    views = ", ".join(f"{each.caption} {each.place} {each.flipped:d}" for step in range(4) for each in plan.batch(step))

    assert (
        views
        == "5 0 2 0, 5 1 1 0, 1 0 2 1, 4 0 4 1, 4 0 4 0, 2 0 1 0, 0 0 1 1, 3 0 3 0, 5 0 4 0, 4 1 1 1, 2 1 2 1, 0 1 4 1"
    )


def test_a_manifest_of_several_batches_gives_back_any_of_its_samples():
    samples = samples_of([(1, 1)] * (ROWS_IN_A_BATCH + 5))
    asset = samples[-1].target._replace(location=Location("caf\udce9.parquet", 7, "image"))
    samples[-1] = samples[-1]._replace(assets=(asset,), background="#102030")
    indices = [-1 % len(samples), 0, ROWS_IN_A_BATCH, ROWS_IN_A_BATCH - 1, 0]

    manifest = manifest_of(samples)

    assert list(manifest) == samples
    assert list(manifest.take(indices)) == [samples[index] for index in indices]


@pytest.mark.parametrize(
    ("epochs", "samples", "batch_size", "steps"), [(1, 1000, 4, 250), (1, 9, 4, 3), (1.1, 50, 1, 55), (1, 1, 8, 1)]
)
def test_epochs_round_up_to_a_whole_step(epochs, samples, batch_size, steps):
    journal = Journal(changes=[Change(revision=DatasetRevision(samples=samples))])

    assert total_steps(Recipe(spec=RunSpec(epochs=epochs, batch_size=batch_size), journal=journal)) == steps


def test_the_journal_goes_by_step_and_then_by_arrival():
    ready = [
        Change(step=step, number=number, revision=DatasetRevision(number=number))
        for number, step in enumerate((0, 20, 10, 10), 1)
    ]
    journal = Journal(changes=[Change(step=25, reserved=True), *reversed(ready)])

    assert [data_at(journal, step).revision.number for step in (9, 10, 19, 20, 25)] == [1, 4, 4, 2, 2]
    assert [must_wait(journal, step) for step in (24, 25)] == [False, True]
    governed = {change.revision.number: steps for change, steps in spans(journal, 5, 30) if steps}
    assert governed == {1: range(5, 10), 4: range(10, 20), 2: range(20, 30)}


def test_a_run_ends_at_the_first_length_that_it_reaches():
    lengths = [(10, 30), (20, 25), (26, 90)]
    changes = [Change(step=step, settings=RunSpec(steps=steps), keys=["epochs", "steps"]) for step, steps in lengths]
    first = Change(revision=DatasetRevision(samples=20))
    recipe = Recipe(spec=RunSpec(epochs=1, batch_size=1), journal=Journal(changes=[first, *changes]))

    assert total_steps(recipe) == 25
    assert [(spec.epochs, spec.steps) for spec in (spec_at(recipe, 9), spec_at(recipe, 10))] == [(1, 0), (0, 30)]


@given(
    st.lists(st.tuples(st.integers(1, 12), st.sampled_from([0, 0.5, 1, 3])), min_size=1, max_size=3).filter(
        lambda each: each[0][1]
    ),
    seeds,
)
def test_weights_set_the_shares_and_no_weighted_image_is_left_out_of_an_epoch(sizes_and_weights, seed):
    sizes, weights = zip(*sizes_and_weights, strict=True)
    counts = epoch_counts(
        DatasetRevision(pass_samples=sizes, datasets=[DatasetSpec(repeats=1, weight=weight) for weight in weights])
    )
    samples = samples_of([(1, index + 1) for index, size in enumerate(sizes) for _ in range(size)])

    epoch = [view.sample for view in EpochPlan(manifest_of(samples), counts, sum(counts), seed, 1).batch(0)]

    assert set(epoch) == {sample for sample in samples if weights[sample.dataset]}
    for index, weight in enumerate(weights):
        assert sum(each.dataset == index for each in epoch) == pytest.approx(
            len(epoch) * weight / sum(weights), abs=1.5
        )


@given(st.integers(1, 300), st.integers(1, 70))
def test_any_number_of_processes_take_each_slot_of_a_batch_once_and_evenly(batch_size, count):
    shares = [Ranks(own, count).share_of(batch_size) for own in range(count)]

    assert [slot for share in shares for slot in share] == list(range(batch_size))
    assert max(map(len, shares)) - len(shares[0]) in (0, 1)


def test_a_format_1_manifest_gives_its_conditioning_images_the_control_role(tmp_path):
    plain = {"path": b"a.png", "row": 0, "column": "", "sha256": "aa", "captions": ["a fox"], "width": 64, "height": 48}
    plain |= {"bucket_width": 32, "bucket_height": 24, "dataset": 1, "repeats": 3, "random_crop": True, "flip": False}
    plain |= {"background": "white", "conditioning": b"", "conditioning_sha256": ""}
    rows = [plain, plain | {"conditioning": b"edges/a.png", "conditioning_sha256": "bb"}]
    table = pa.Table.from_pylist(rows, metadata={"tunerd_format": "1"})
    with pa.ipc.new_file(tmp_path / "1.arrow", table.schema) as writer:
        writer.write_table(table)

    alone, paired = Manifest(tmp_path / "1.arrow")

    target, control = Asset(Location("a.png"), "aa"), Asset(Location("edges/a.png"), "bb", "control")
    assert alone == Sample((target,), ("a fox",), Size(64, 48), Size(32, 24), 1, 3, random_crop=True)
    assert paired == alone._replace(assets=(target, control))


def test_a_manifest_of_format_2_opens_and_joins_one_with_clips(tmp_path):
    still = Sample((Asset(Location("a.png"), "aa"),), ("a fox",), Size(64, 48), Size(32, 24), flip=True)
    clip = still._replace(clip=Clip((0, 0.5), 9, 16))
    write_manifest(tmp_path / "3.arrow", [still])
    table = pa.ipc.open_file(tmp_path / "3.arrow").read_all().drop_columns(["starts", "frames", "fps"])
    table = table.replace_schema_metadata({"tunerd_format": "2"})
    with pa.ipc.new_file(tmp_path / "2.arrow", table.schema) as writer:
        writer.write_table(table)

    joined = Manifest(tmp_path / "2.arrow").followed_by([Manifest(STORED_MANIFEST)])

    assert list(joined) == [still, still, clip]
