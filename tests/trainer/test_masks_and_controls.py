"""Masks and conditioning images reach their samples, under the names that other tools give them."""

import io

import pytest
from PIL import Image

from tests.support.scans import A, B, C, in_parquet, lines, png
from tunerd_trainer.problems import ProblemError


def flat(mode, colour):
    Image.new(mode, (32, 32), colour).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def others(scanned):
    """Each sample's assets beside its target, as a role and a file's name or a column."""
    return [
        [(each.role, each.location.column or each.location.path.rpartition("/")[2]) for each in sample.assets[1:]]
        for sample in scanned.samples
    ]


@pytest.mark.parametrize(
    ("key", "role", "name"),
    [
        ("masks", "mask", "other/a.png"),
        ("masks", "mask", "other/a.jpg.png"),
        ("masks", "mask", "other/A_mask.png"),
        ("masks", "mask", "other/a-masklabel.png"),
        ("masks", "mask", "a_mask.png"),
        ("masks", "mask", "_controls/a.mask.webp"),
        ("conditioning", "control", "_controls/a.depth.jpg"),
        ("conditioning", "control", "a-condlabel.png"),
        ("conditioning", "control", "other/a_0.png"),
        ("conditioning", "control", "other/a_0000.png"),
    ],
)
def test_a_paired_image_is_found_under_its_usual_names(key, role, name, scan, tmp_path):
    found = scan({"a.jpg": A, name: B}, caption="x", **{key: (tmp_path / "data" / name).parent})

    assert (others(found), found.skips, found.notes) == ([[(role, name.rpartition("/")[2])]], [], [])


def test_ai_toolkits_controls_are_told_apart_by_their_kind(scan, tmp_path):
    files = {"a.png": A, "_controls/a.depth.jpg": B, "_controls/a.mask.webp": C}
    folders = {"caption": "x", "masks": tmp_path / "data", "conditioning": tmp_path / "data" / "_controls"}

    assert others(scan(files, **folders)) == [[("control", "a.depth.jpg"), ("mask", "a.mask.webp")]]
    assert "keep one of a.depth.jpg, a.pose.jpg" in scan({"_controls/a.pose.jpg": B}, **folders).skips[0].reason


def test_numbered_control_images_pair_only_where_there_is_no_doubt(scan, tmp_path):
    targets = {f"in/{name}.png": A for name in ("a", "b", "c", "d", "d_0")}
    controls = {f"other/{name}.png": B for name in ("a_0", "a_1", "b_1", "c", "c_0", "d_0")}

    found = scan(targets | controls, "in", caption="x", conditioning=tmp_path / "data" / "other")
    (several,) = scan({"one/a.png": A}, "one", caption="x", references=[tmp_path / "data" / "other"]).skips

    assert others(found) == [[("control", "c.png")], [("control", "d_0.png")]]
    assert [skip.name.rpartition("/")[2] for skip in found.skips] == ["a.png", "b.png", "d.png"]
    assert "(a_0.png, a_1.png)" in several.reason
    assert "a folder of its own, list those in `references`, and name it as a.png" in several.reason


def test_onetrainers_masks_apply_unless_the_spec_says_otherwise(scan, tmp_path):
    files = {"in/a.png": A, "in/a-masklabel.png": C, "in/b.png": B, "masks/a.png": C, "in/t.csv": "image\na.png"}

    found = scan(files, "in", caption="x")

    assert others(found) == [[("mask", "a-masklabel.png")], []]
    assert "have no -masklabel.png file: b.png" in found.notes[-1]
    assert others(scan({}, "in/t.csv", caption="x")) == [[("mask", "a-masklabel.png")]]
    assert others(scan({}, "in", caption="x", sidecar_masks=False)) == [[], []]
    named = scan({}, "in", caption="x", masks=tmp_path / "data" / "masks")
    assert (others(named), "has no mask" in named.skips[0].reason) == ([[("mask", "a.png")]], True)


def test_a_tables_columns_give_masks_and_conditioning_images(scan):
    columns = {"mask_column": "Mask", "conditioning_column": "edges"}
    rows = lines([{"file_name": "a.png", "text": "x", "mask": "m.png", "edges": "e.png"}])
    table = in_parquet(image=[A, B], text=["x", "y"], mask=[C, None], edges=[B, A])

    embedded = scan({"t": table}, "t", **columns)
    named = scan({"in/metadata.jsonl": rows, "in/a.png": A, "in/m.png": B, "in/e.png": C}, "in", **columns)

    assert others(embedded) == [[("control", "edges"), ("mask", "mask")]]
    assert [skip.reason for skip in embedded.skips] == ["the row has no mask"]
    assert (others(named), named.skips) == ([[("control", "e.png"), ("mask", "m.png")]], [])


def test_only_an_image_with_transparency_has_an_alpha_mask(scan):
    with pytest.raises(ProblemError, match=r"no usable image .* has a transparent pixel"):
        scan({"a.png": A, "b.png": flat("RGBA", (9, 9, 9, 255))}, caption="x", alpha_mask=True)

    found = scan({"c.png": flat("RGBA", (9, 9, 9, 128)), "d.png": flat("LA", (9, 0))}, caption="x", alpha_mask=True)

    target, alpha = found.samples[2].assets
    assert (others(found)[:2], alpha) == ([[], []], target._replace(role="alpha"))
    assert [skip.name[-5:] for skip in found.skips if "wholly transparent" in skip.reason] == ["d.png"]


@pytest.mark.parametrize(
    ("mask", "reason"),
    [(flat("L", 0), "all black"), (flat("L", 1), "at most 1 of 255"), (png(0, (64, 32)), "aspect"), (b"", "empty")],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_whose_mask_is_useless_is_skipped_by_name(mask, reason, scan):
    ((name, found),) = scan({"a.png": A, "a-masklabel.png": mask}, caption="x").skips

    assert (name[-6:], reason in found) == ("/a.png", True)


def test_a_black_mask_is_kept_if_unmasked_pixels_have_a_weight(scan):
    assert scan({"a.png": A, "a-masklabel.png": flat("L", 0)}, caption="x", unmasked_weight=0.1).samples
