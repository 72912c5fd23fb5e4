from collections import Counter
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.problems import problem_of
from tests.support.steps import prepare_run, single_samples, trained_bytes
from tests.support.stock import stock_pipeline
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.data.tags import with_varied_tags
from tunerd_trainer.handshake.check import check_swap
from tunerd_trainer.library import check
from tunerd_trainer.storage.allowed import ANYWHERE

SHUFFLED = ("datasets[0].caption=a, red, fox", "datasets[0].shuffle_tags=true", "caption_dropout=0")


def varied(caption, times=3000, **settings):
    dataset = DatasetSpec(**settings)
    return Counter(with_varied_tags(caption, dataset, np.random.default_rng(seed)) for seed in range(times))


def test_every_order_of_the_free_tags_is_as_likely():
    counts = varied("first,b ,  c,, d,", shuffle_tags=True, keep_tags=1)

    assert counts == pytest.approx({", ".join(["first", *order]): 500 for order in permutations("bcd")}, rel=0.15)


def test_each_free_tag_is_dropped_on_its_own_and_the_rest_keep_their_order():
    counts = varied("first, b, c", tag_dropout=0.2, keep_tags=1)

    assert counts == pytest.approx({"first, b, c": 1920, "first, b": 480, "first, c": 480, "first": 120}, rel=0.2)


def test_the_trigger_stays_and_uses_up_none_of_the_kept_tags():
    assert set(varied("sks, first, b, in SKS style, desks", 9, tag_dropout=1, keep_tags=1, trigger="sks")) == {
        "sks, first, in SKS style"
    }


@given(st.lists(st.text("abc( ", min_size=1).map(str.strip).filter(bool)), st.integers(0, 5), st.integers(0, 99))
def test_shuffling_loses_no_tag(tags, keep, seed):
    dataset = DatasetSpec(shuffle_tags=True, keep_tags=keep)

    result = with_varied_tags(",".join(tags), dataset, np.random.default_rng(seed)).split(", ") if tags else []

    assert (result[:keep], sorted(result)) == (tags[:keep], sorted(tags))


def test_a_step_gets_stock_embeddings_of_orders_that_only_the_seed_and_the_step_decide(models, make_spec, tmp_path):
    pipeline, orders = stock_pipeline(models["flux"]), [", ".join(each) for each in permutations(["a", "red", "fox"])]
    stock = [pipeline.encode_prompt(order, max_sequence_length=12)[0] for order in orders]
    settings = (*SHUFFLED, "batch_size=6", "model.max_text_tokens=12", "datasets[0].resolution=32x32")

    def orders_in(name, step, *more):
        batch = prepare_run(make_spec(*settings, *more, family="flux"), tmp_path / name).batch(step)
        texts = (one.inputs.text["prompt_embeds"] for one in single_samples(batch))
        return [[torch.allclose(text, each, atol=1e-5) for each in stock].index(True) for text in texts]

    first = orders_in("a", 1)
    assert len(set(first)) > 2
    assert first == orders_in("b", 1, "microbatch_size=1")
    assert orders_in("a", 2) != first != orders_in("c", 1, "seed=1")


@pytest.mark.parametrize("family", ["sd3", "qwen-image"])
def test_live_encoding_gives_the_caches_bits_and_stores_no_caption(family, make_spec, tmp_path):
    """These captions are one tag each."""
    live = trained_bytes(make_spec("datasets[0].shuffle_tags=true", family=family), tmp_path / "live")

    assert live == trained_bytes(make_spec(family=family), tmp_path / "cached")
    assert [len(list(tmp_path.glob(f"{run}/cache/texts/*/*"))) for run in ("live", "cached")] == [1, 4]


def test_the_memory_plan_counts_text_encoders_that_stay_on_the_device(make_spec, tmp_path):
    cached, live = (check(make_spec(*more), tmp_path).estimate for more in ((), SHUFFLED))

    assert live.weights_bytes == cached.weights_bytes + cached.text_encoders_bytes


def test_a_swap_varies_tags_only_in_a_run_that_began_so(images, make_spec, tmp_path):
    plain, live = (prepare_run(make_spec(*more), tmp_path / str(len(more))).recipe for more in ((), SHUFFLED))
    datasets = [DatasetSpec(path=str(images), tag_dropout=0.1)]

    assert problem_of(check_swap, datasets, plain, ANYWHERE).code == "CANNOT_CHANGE"
    assert check_swap(datasets, live, ANYWHERE)[0].images == 7
