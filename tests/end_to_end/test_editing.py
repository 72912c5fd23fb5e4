"""An edit model's run through the daemon, with references from the client's machine."""

import base64
import io
import json
import shutil

import numpy as np
from PIL import Image

from tests.support.daemon import events_of
from tests.support.data import picture, write_edits

FAMILY = "qwen-image-2.1"  # Its text encoder sees the references too.


def test_references_are_uploaded_swapped_validated_and_reported_and_a_kill_changes_no_bit(daemon, make_spec, tmp_path):
    local = tmp_path / "local"
    first, second = (write_edits(local / str(seed), reference_sizes=[(96, 64)] * seed, seed=seed) for seed in (1, 2))
    picture((64, 96), 9).save(local / "own.png")
    validation = {"edits": [{"prompt": "a blue owl", "references": [str(local / "own.png")]}], "inference_steps": 2}
    settings = (f"validation={json.dumps(validation)}", "steps=60", "checkpoint.every=10")
    spec, swapped = (
        daemon.client.upload(
            make_spec(f"datasets={json.dumps([each | {'reference_resolution': 80}])}", *settings, family=FAMILY)
        )
        for each in (first, second)
    )
    shutil.rmtree(local)
    whole, killed = (daemon.client.start(spec, paused=True) for _ in range(2))
    for run in (whole, killed):
        run.swap(swapped, at_step=15)

    whole.resume()
    expected = daemon.weights(whole)
    killed.resume()
    killed.wait(step=12)
    daemon.jobs("train")[0].kill()

    assert (daemon.weights(killed), killed.status().attempt) == (expected, 2)
    assert not events_of(whole, "warning")
    (edit,), (asked,) = whole.status().last_validation.images, whole.validate(["a red fox"]).images
    saved = whole.save_images(tmp_path / "images")
    reference = tmp_path / "images" / edit.references[0].name.removeprefix("validations/")
    assert reference in saved
    assert np.array_equal(Image.open(reference), picture((64, 96), 9))
    assert asked.references[0].sha256 != edit.references[0].sha256
    assert daemon.cli("report", whole.id, "--output", tmp_path / "report").returncode == 0
    assert base64.b64encode(reference.read_bytes()).decode() in (tmp_path / "report" / "report.html").read_text()


def test_the_contact_sheet_shows_each_samples_references_before_its_target(daemon, make_spec, tmp_path):
    dataset = write_edits(tmp_path, [(32, 32)], [(96, 64), (64, 96)])
    colours = {"before-1": (255, 0, 0), "before-2": (0, 255, 0), "after": (0, 0, 255)}
    for folder, colour in colours.items():
        Image.new("RGB", Image.open(path := tmp_path / folder / "000.png").size, colour).save(path)

    inspection = daemon.client.inspect(
        make_spec(f"datasets={json.dumps([dataset])}", family="flux2-klein"), contact_sheet=True
    )

    row = map(tuple, np.asarray(Image.open(io.BytesIO(inspection.contact_sheet)))[150].tolist())
    assert [colour for colour in dict.fromkeys(row) if colour in colours.values()] == list(colours.values())
