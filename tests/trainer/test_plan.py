from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunerd_proto.internal.job_pb2 import Change, Journal, Recipe
from tunerd_proto.v1.run_pb2 import DatasetRevision
from tunerd_proto.v1.spec_pb2 import DatasetSpec, RunSpec
from tunerd_trainer.data.buckets import Size
from tunerd_trainer.data.manifest import Sample
from tunerd_trainer.data.mixing import epoch_counts
from tunerd_trainer.data.plan import Plan
from tunerd_trainer.journal import data_at, must_wait, spans, spec_at, total_steps


def samples_of(pairs):
    """Each pair is a bucket and a dataset. Dataset n has n + 1 repeats."""
    return [
        Sample(str(index), "", "", Size(1, 1), Size(bucket, 1), repeats - 1)
        for index, (bucket, repeats) in enumerate(pairs)
    ]


def plan_of(samples, *arguments):
    return Plan(
        samples, [sum(each.dataset == index for each in samples) * (index + 1) for index in range(3)], *arguments
    )


datasets = st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3)), min_size=1, max_size=40).map(samples_of)
batch_sizes, seeds = st.integers(1, 12), st.integers(0, 2**62)


@given(datasets, batch_sizes, seeds)
def test_every_epoch_holds_each_image_its_repeats_times_in_full_batches(samples, batch_size, seed):
    plan, epoch = plan_of(samples, batch_size, seed, 1), sum(sample.dataset + 1 for sample in samples)

    batches = [plan.batch(step) for step in range(3 * epoch // batch_size + 1)]

    assert {len(batch) for batch in batches} == {batch_size}
    stream = [sample for batch in batches for sample in batch]
    for start in (0, epoch, 2 * epoch):
        assert Counter(stream[start : start + epoch]) == {sample: sample.dataset + 1 for sample in samples}


@given(datasets, batch_sizes, seeds)
def test_the_first_epoch_mixes_buckets_only_for_leftovers(samples, batch_size, seed):
    sizes = Counter(sample.bucket for sample in samples for _ in range(sample.dataset + 1))
    plan = plan_of(samples, batch_size, seed, 1)

    pure = sum(len({each.bucket for each in plan.batch(step)}) == 1 for step in range(sizes.total() // batch_size))

    assert pure >= sum(size // batch_size for size in sizes.values())


def test_later_epochs_keep_whole_batches_though_they_begin_inside_one():
    plan = plan_of(samples_of([(index % 3, 1) for index in range(101)]), 8, 0, 1)

    mixed = sum(len({each.bucket for each in plan.batch(step)}) > 1 for step in range(101))

    assert mixed <= 2 * 8  # At most two in each of the eight epochs.


@given(datasets, batch_sizes, seeds, st.integers(0, 50), st.integers(0, 50))
def test_reached_samples_are_those_of_the_steps_in_any_order_of_asking(samples, batch_size, seed, start, length):
    steps = range(start, start + length)

    reached = plan_of(samples, batch_size, seed, 1).reached(steps)

    plan = plan_of(samples, batch_size, seed, 1)
    assert set(reached) == {sample for step in reversed(steps) for sample in plan.batch(step)}


def test_the_order_changes_with_the_epoch_the_revision_and_every_bit_of_the_seed():
    samples = samples_of([(1, 1)] * 30)
    cases = [(5, 1, 0), (5, 1, 1), (5, 2, 0), (5 + 2**32, 1, 0), (5 + 2**61, 1, 0), (6 + 2**61, 1, 0)]

    orders = {tuple(plan_of(samples, 30, seed, revision).batch(epoch)) for seed, revision, epoch in cases}

    assert len(orders) == len(cases)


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
        DatasetRevision(sizes=sizes, datasets=[DatasetSpec(repeats=1, weight=weight) for weight in weights])
    )
    samples = samples_of([(1, index + 1) for index, size in enumerate(sizes) for _ in range(size)])

    epoch = Plan(samples, counts, sum(counts), seed, 1).batch(0)

    assert set(epoch) == {sample for sample in samples if weights[sample.dataset]}
    for index, weight in enumerate(weights):
        assert sum(each.dataset == index for each in epoch) == pytest.approx(
            len(epoch) * weight / sum(weights), abs=1.5
        )
