"""Reference images, from folders and from a table's columns."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from tests.support.data import picture, write_edits
from tests.support.problems import warnings_of
from tests.support.steps import prepare_run
from tunerd_trainer.data.reading import read_crops
from tunerd_trainer.data.samples import View
from tunerd_trainer.storage.paths import Storage

SIZES = ((96, 64), (64, 96))


@pytest.fixture
def prepare(make_spec, tmp_path):
    def prepare(dataset, name="run", **options):
        spec = make_spec(f"datasets={json.dumps([dataset])}", "batch_size=4", family="flux2-klein")
        return prepare_run(spec, tmp_path / name, cache=tmp_path / "cache", **options)

    return prepare


def rows_of(folder):
    return [
        {"image": f"after/{path.name}", "text": path.with_suffix(".txt").read_text()}
        | {"source": f"before-1/{path.name}", "style": f"before-2/{path.name}"}
        for path in sorted((folder / "after").glob("*.png"))
    ]


def as_csv(folder):
    lines = [",".join(row.values()) for row in rows_of(folder)]
    (folder / "pairs.csv").write_text("\n".join(["image,text,Source,Style", *lines]))
    return {"path": str(folder / "pairs.csv"), "reference_columns": ["source", "style"]}


def as_metadata(folder):
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows_of(folder))))
    return {"path": str(folder), "reference_columns": ["source", "style"]}


def as_parquet(folder):
    def embedded(key, cell):
        return cell if key == "text" else {"bytes": (folder / cell).read_bytes(), "path": None}

    rows = [{key: embedded(key, cell) for key, cell in row.items()} for row in rows_of(folder)]
    parquet.write_table(pa.Table.from_pylist(rows), folder / "pairs.parquet")
    return {"path": str(folder / "pairs.parquet"), "reference_columns": ["source", "style"]}


def as_subfolders(folder):
    inside = [str(shutil.move(each, folder / "after")) for each in sorted(folder.glob("before-*"))]
    return {"path": str(folder / "after"), "references": inside, "max_skipped": 0}


@pytest.mark.parametrize("layout", [as_csv, as_metadata, as_parquet, as_subfolders])
def test_every_layout_gives_the_batch_of_the_plain_folders(layout, prepare, tmp_path):
    (expected,) = prepare(write_edits(tmp_path / "data", reference_sizes=SIZES), "plain").batch()
    events = []

    (microbatch,) = prepare(layout(tmp_path / "data") | {"resolution": 32}, on_event=events.append).batch()

    assert [each.shape[2:] for each in expected.inputs.references] == [(16, 24), (24, 16)]
    not_tensors = {"text_lengths": 0, "expert": 0}
    torch.testing.assert_close(*(vars(each.inputs) | not_tensors for each in (microbatch, expected)), rtol=0, atol=0)
    assert microbatch.inputs.expert == expected.inputs.expert
    assert not warnings_of(events)


def test_rows_may_differ_in_their_references_and_a_bad_one_is_named(prepare, tmp_path):
    write_edits(tmp_path, reference_sizes=SIZES)
    picture((640, 64), 0).save(tmp_path / "narrow.png")
    (tmp_path / "broken.png").write_bytes(b"nothing")
    first = rows_of(tmp_path)[0]
    changes = [{}, {"style": None}, {"source": "before-1/001.png"}, {"source": "", "style": ""}, {"source": "gone.png"}]
    changes += [{"source": "narrow.png"}, {"source": "broken.png"}, {"style": [first["style"]] * 2}]
    (tmp_path / "pairs.jsonl").write_text("\n".join(json.dumps(first | each) for each in changes))
    dataset, events = {"path": str(tmp_path / "pairs.jsonl"), "reference_columns": ["source", "style"]}, []

    prepared = prepare(dataset | {"resolution": 32, "max_skipped": 1}, on_event=events.append)

    assert [len(sample.assets) for sample in prepared.samples()] == [3, 2, 3]
    assert {len(each.inputs.references) for each in prepared.batch()} == {1, 2}
    reasons = " ".join(each.reason for each in warnings_of(events))
    for words in (
        "no reference image",
        "gone.png does not exist",
        "640x64",
        "broken.png is unusable",
        "several images",
    ):
        assert words in reasons


def test_an_image_that_lacks_one_of_its_references_is_skipped_by_name(prepare, tmp_path):
    dataset, events = write_edits(tmp_path, reference_sizes=SIZES), []
    (tmp_path / "before-2" / "001.png").unlink()

    prepared = prepare(dataset, on_event=events.append)

    (warning,) = warnings_of(events)
    assert len(prepared.samples()) == 3
    assert "001.png is skipped: the image has no reference image of the same name" in warning.reason


@pytest.mark.parametrize(("place", "flipped"), [(0, False), (4, True)])
def test_a_reference_of_its_targets_shape_gets_its_crop_and_another_stays_whole(place, flipped, prepare, tmp_path):
    dataset = write_edits(tmp_path, [(256, 128)], [(256, 128), (64, 96)])
    shutil.copy(tmp_path / "after" / "000.png", tmp_path / "before-1")
    (sample,) = prepare(dataset | {"resolution": "128x128", "reference_resolution": 128}).samples()

    target, aligned, other = read_crops(Storage(tmp_path), View(sample, "", place, flipped).crops())

    whole = np.asarray(picture((64, 96), (0, 0, 2)))
    assert np.array_equal(target, aligned)
    assert np.array_equal(other, whole[:, ::-1] if flipped else whole)
