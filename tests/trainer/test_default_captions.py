"""`default_caption` captions the images that have no caption of their own."""

import pytest

from tests.support.scans import IMAGES, A, B, C, contents, in_parquet, lines


@pytest.mark.parametrize(
    ("files", "path"),
    [
        ({"a.txt": "own", "b.txt": " \n"}, ""),
        ({"metadata.jsonl": lines([{"file_name": "a.png", "text": "own"}, {"file_name": "b.png", "text": None}])}, ""),
        ({"t.csv": "image,text\na.png,own\nb.png, \nc.png,"}, "t.csv"),
        ({"t": in_parquet(image=[A, B, C], text=["own", "", None])}, "t"),
    ],
)
def test_it_replaces_a_missing_or_empty_caption_and_no_other(files, path, scan):
    found = scan(IMAGES | files, path, default_caption="a  fox", trigger="sks")

    assert contents(found) == [(A, ("sks, own",)), (B, ("sks, a fox",)), (C, ("sks, a fox",))]
    assert found.skips == []
    assert found.notes[-1].startswith("Images whose caption is `default_caption`: ")


@pytest.mark.parametrize("captions", ["auto", ".tags", "embedded", "none"])
def test_a_folder_needs_no_other_caption(captions, scan):
    found = scan(IMAGES, captions=captions, default_caption="a fox")

    assert contents(found) == [(image, ("a fox",)) for image in (A, B, C)]


def test_a_scan_without_it_is_not_affected_by_one_with_it(scan):
    scan(IMAGES, captions="embedded", default_caption="a fox")

    assert ["metadata has no description" in skip.reason for skip in scan({}, captions="embedded").skips] == [True] * 3


def test_a_numbered_folders_name_comes_first(scan):
    assert contents(scan({"2_owl/a.png": A, "b.png": B}, default_caption="a fox")) == [(A, ("owl",)), (B, ("a fox",))]
