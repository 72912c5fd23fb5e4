"""`subfolders: false` reads only a folder's own files."""

import pytest

from tests.support.layouts import each, under
from tests.support.scans import CLEAN, IMAGES, RECORDS, beside, contents, delimited, lines
from tunerd_trainer.problems import ProblemError

ROWS_BELOW = [{"image": f"rejects/{name}", "caption": "x"} for name in IMAGES]


@pytest.mark.parametrize("own", [beside(), IMAGES | {"metadata.jsonl": lines(RECORDS + ROWS_BELOW)}])
def test_the_images_below_are_counted_and_not_trained_on(own, scan):
    found = scan(own | under("rejects", beside()), subfolders=False)

    assert (contents(found), found.skips) == (CLEAN, [])
    assert found.notes == ["Images that are passed over, since `subfolders` is false: 3."]
    assert len(scan({}).samples) == 6


def test_a_subfolder_of_masks_still_applies(scan, tmp_path):
    found = scan(beside() | each("m/{}.png"), subfolders=False, masks=tmp_path / "data" / "m")

    assert ([len(sample.assets) for sample in found.samples], found.notes) == ([2, 2, 2], [])


def test_a_folder_with_images_only_below_is_refused_with_a_fix_that_works(scan):
    with pytest.raises(ProblemError) as refused:
        scan(under("photos", beside()), subfolders=False)

    assert refused.value.problems[0].overrides == ["datasets[0].subfolders=true"]
    assert contents(scan({}, subfolders=True)) == CLEAN


def test_a_table_says_that_it_has_no_effect(scan):
    found = scan(IMAGES | {"t.csv": delimited()}, "t.csv", subfolders=False)

    assert (contents(found), "no effect" in found.notes[0]) == (CLEAN, True)
