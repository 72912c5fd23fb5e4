import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunerd_proto.v1.spec_pb2 import DatasetSpec
from tunerd_trainer.core.buckets import Canvas, Size, buckets_for, buckets_of, nearest_bucket, sizes_for

FULL_SIZE = Canvas(multiple=16, native_side=1024)
multiples, sides = st.sampled_from([8, 16, 32, 64]), st.integers(256, 2048)


@given(multiples, sides, st.sampled_from(["area", "shorter-edge"]), st.sampled_from(["center", "square"]))
def test_buckets_are_few_aligned_and_of_about_the_asked_size(multiple, side, sizing, crop):
    buckets = buckets_of(DatasetSpec(resolution=str(side), sizing=sizing, crop=crop), Canvas(multiple, 1024))

    assert len(set(buckets)) == len(buckets) <= (1 if crop == "square" else 48)
    assert all(length % multiple == 0 for bucket in buckets for length in bucket)
    if sizing == "area":
        assert all(0.7 < bucket.width * bucket.height / side**2 < 1.4 for bucket in buckets)
    else:
        assert all(abs(min(bucket) - side) <= multiple / 2 for bucket in buckets)


def test_an_exact_size_is_the_only_bucket_whatever_the_sizing():
    assert buckets_of(DatasetSpec(resolution="1216x832", sizing="shorter-edge"), FULL_SIZE) == [(1216, 832)]


def test_buckets_at_1024_are_the_usual_ones_and_respect_the_models_largest_side():
    buckets = buckets_for("1024", FULL_SIZE)

    assert nearest_bucket(Size(1920, 1080), buckets) == (1344, 768)
    assert nearest_bucket(Size(3024, 4032), buckets) == (896, 1152)
    assert max(map(max, buckets_for("1024", Canvas(16, 1024, max_side=1536)))) <= 1536


@pytest.mark.parametrize(
    ("text", "size"), [("1.0", (1024, 1024)), (".25", (512, 512)), ("768", (768, 768)), ("1216 X 832", (1216, 832))]
)
def test_a_resolution_is_a_side_megapixels_or_a_size(text, size):
    assert sizes_for(text, FULL_SIZE) == [size]


@pytest.mark.parametrize("text", ["", "0", "-5", "big", "nan", "1000x1000", "0x0", "99999", "1,024"])
def test_other_resolutions_are_refused(text):
    with pytest.raises(ValueError, match=r"is not a side|multiples of 16|largest side"):
        sizes_for(text, FULL_SIZE)
