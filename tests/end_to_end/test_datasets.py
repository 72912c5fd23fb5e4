import json
import shutil
import signal
import subprocess

import numpy as np
import pytest
from PIL import Image
from transformers import AutoTokenizer

from tests.support.daemon import TUNERD, cli, events_of
from tests.support.data import picture, write_images
from tests.support.models import TEXT_TOKENS
from tunerd import RefusedError


def encoded_counts(events):
    return {event.progress.phase: event.progress.total for event in events if event.progress.phase.startswith("encode")}


def test_once_a_revision_is_prepared_its_files_may_change_or_go(daemon, make_spec, tmp_path):
    def run_on(name):
        data = write_images(tmp_path / name, seed=300)
        shaping = f"{{path: {data}, resolution: 32, crop: random, flip: yes}}"
        return data, daemon.client.start(make_spec(f"datasets=[{shaping}]", "validation.split=1", "steps=60"))

    data, disturbed = run_on("disturbed")
    disturbed.wait(step=1)
    write_images(data, seed=301)
    (data / "001.txt").write_text("another caption")
    assert disturbed.pause().step < 60
    shutil.rmtree(data)
    disturbed.resume()

    assert daemon.weights(disturbed) == daemon.weights(run_on("untouched")[1])


def test_a_swap_to_the_same_folder_takes_up_the_edits_and_encodes_only_those(daemon, make_spec, tmp_path):
    data = write_images(tmp_path / "data", seed=310)
    run = daemon.client.start(make_spec(f"datasets[0].path={data}", "steps=100000"))
    run.wait(step=1)
    seen = run.pause().last_sequence
    picture((40, 40), 311).save(data / "001.png")
    (data / "002.txt").write_text("an edited caption")
    (data / "003.png").unlink()
    for suffix in (".png", ".txt"):
        (data / f"004{suffix}").rename(data / f"renamed{suffix}")

    revision = run.swap([{"path": data}]).wait(applied=False).revision

    run.cancel()
    assert (revision.number, revision.images) == (2, 6)
    assert encoded_counts(run.watch(after=seen)) == {"encode captions": 1, "encode images": 1}


def test_neither_a_swap_nor_a_new_run_from_a_checkpoint_trains_on_held_out_images(
    daemon, images, other_images, make_spec, tmp_path
):
    images = shutil.copytree(images, tmp_path / "first")
    both = shutil.copytree(other_images, shutil.copytree(images, tmp_path / "both") / "more").parent
    run = daemon.client.start(make_spec("validation.split=3", f"datasets[0].path={images}"), paused=True)
    run.swap([{"path": both}], at_step=2).wait(applied=False)
    for path in images.glob("*.png"):  # The same pictures in other bytes.
        Image.open(path).save(path, compress_level=0)
    run.swap([{"path": images}], at_step=0).wait(applied=False)
    run.resume()
    parent = run.wait()

    fork = daemon.client.start(
        make_spec("validation.split=3", f"datasets[0].path={both}", "datasets[0].flip=yes", "steps=6"),
        origin=(run.id, 4),
    )

    assert [(each.images, each.held_out) for each in (*parent.revisions, *fork.wait().revisions)] == [
        (4, 3),
        (11, 3),
        (4, 3),
        (11, 3),
    ]
    assert events_of(fork, "validation")[0].validation.loss == pytest.approx(parent.last_validation.loss, rel=1e-5)


@pytest.mark.full
def test_train_resumed_with_another_resolution_makes_a_new_revision(spec_file, tmp_path):
    command = ["train", spec_file, "--output", tmp_path / "out", "--set=steps=150", "--json"]
    with subprocess.Popen([*TUNERD, *command], stderr=subprocess.PIPE, text=True) as first:
        next(line for line in first.stderr if line.startswith("step "))
        first.send_signal(signal.SIGTERM)
        first.communicate()

    run = json.loads(cli(*command, "--set=datasets[0].resolution=48").stdout)

    assert [each["datasets"][0]["resolution"] for each in run["revisions"]] == ["32", "48"]
    assert 0 < run["revisions"][1]["first_step"] < run["step"] == 150
    assert "has finished, and its data has changed" in cli(*command).stderr


def test_inspect_needs_no_weights_and_says_what_a_run_then_does(daemon, models, spec_file, make_spec, tmp_path):
    model = shutil.copytree(models["sd3"], tmp_path / "model")
    for weights in model.rglob("*.safetensors"):
        weights.write_bytes(b"")
    data = write_images(tmp_path / "data", [(32, 32), (64, 32), (32, 48), (16, 16), (40, 40)], seed=320)
    shutil.copy(data / "000.png", data / "001.jpg")
    (data / "002.txt").write_text("a red fox " * 40)
    (data / "004.png").write_bytes(b"<html>")
    dataset = f"datasets=[{{path: {data}, resolution: 32, crop: square, repeats: 3}}]"
    command = ("inspect", spec_file, f"--set=model.path={model}", f"--set={dataset}")

    found = daemon.client.inspect(make_spec(f"model.path={model}", dataset))
    shown = daemon.cli(*command, "--sheet", tmp_path / "sheet.png")
    strict = daemon.cli(*command, "--set=datasets[0].max_skipped=0")

    assert (found.images, found.samples, found.steps_per_epoch, found.enlarged) == (5, 15, 8, 1)
    assert [(each.width, each.height, each.images) for each in found.buckets] == [(32, 32, 5)]
    assert (found.mean_crop_loss, found.max_crop_loss) == pytest.approx(((1 / 2 + 1 / 3) / 5, 1 / 2))
    assert [list(each.names) for each in found.duplicates] == [[f"{data}/000.png", f"{data}/001.jpg"]]
    captions = {(data / f"00{index}.txt").read_text() for index in range(4)}
    tokenizer = AutoTokenizer.from_pretrained(model / "tokenizer_3")
    cut = sum(len(tokenizer(caption).input_ids) > TEXT_TOKENS for caption in captions)
    assert {each.tokens: each.captions for each in found.truncations}[TEXT_TOKENS] == cut > 0
    assert (shown.returncode, strict.returncode) == (0, 2)
    for result in (shown, strict):
        assert f"{data}/004.png: the file is not an image in a known format" in result.stdout
    first_crop = np.asarray(Image.open(tmp_path / "sheet.png").crop((12, 12, 204, 204)).resize((32, 32)), dtype=float)
    assert np.abs(first_crop - np.asarray(Image.open(data / "000.png"))).mean() < 3
    run = daemon.client.start(make_spec(dataset, "steps=null", "epochs=1")).wait()
    assert (run.step, run.revisions[0].images, run.revisions[0].skipped) == (8, 5, 1)
    assert run.revisions[0].truncated_captions >= cut


def test_every_bad_value_of_a_dataset_is_refused_at_once_and_its_fix_passes(daemon, make_spec):
    mistakes = {"captions": "txt", "encoding": "klingon", "sizing": "edge", "crop": "centre", "background": "pink"}
    mistakes |= {"min_size": "big", "max_skipped": 5}
    overrides = [*(f"datasets[0].{key}={value}" for key, value in mistakes.items()), "validation.split=2.5"]

    with pytest.raises(RefusedError) as raised:
        daemon.client.check(make_spec(*overrides))

    problems = raised.value.problems
    assert {problem.field for problem in problems} == {each.partition("=")[0] for each in overrides}
    assert daemon.client.check(make_spec(*overrides, *(fix for each in problems for fix in each.overrides))).images == 7


def test_a_table_is_checked_before_its_run_or_swap_is_accepted(daemon, make_spec, tmp_path):
    (table := tmp_path / "table.csv").write_text("photo,text\na.png,a fox")
    run = daemon.client.start(make_spec(), paused=True)

    for request in (daemon.client.start, run.swap):
        with pytest.raises(RefusedError, match=r"--set datasets\[0\].image_column=NAME"):
            request(make_spec(f"datasets[0].path={table}"))
