"""tunerd replaces or deletes only what it wrote, and nobody has changed since."""

import shutil
from contextlib import closing

import pytest
import torch
from PIL import Image

from tests.support.daemon import Daemon, cli
from tests.support.problems import problem_of
from tests.support.stock import stock_pipeline
from tunerd_proto.v1.run_pb2 import RUN_STATE_PAUSED

LORA = "pytorch_lora_weights.safetensors"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def finished(daemon, spec):
    (run := daemon.client.start(spec)).wait()
    return run


def test_a_lost_or_damaged_database_costs_no_run_and_none_of_the_users_files(make_spec, other_images, tmp_path):
    theirs = [
        tmp_path / "state" / name for name in ("runs/exp1/notes.txt", "runs/.a.partial/x", "cache/latents/fox.pt")
    ]
    for path in theirs:
        path.parent.mkdir(parents=True)
        path.write_text("mine")
    with closing(Daemon(tmp_path, "--cache-size=200kB")) as daemon:
        assert problem_of(lambda: daemon.client.start(make_spec(), id="exp1")).code == "FOLDER_TAKEN"
        run = daemon.client.start(make_spec("steps=8", "checkpoint.every=4", "validation.prompts=a"), paused=True)
        run.swap([other_images], at_step=6).wait(applied=False)
        run.resume()
        expected = daemon.weights(run)
        run.download(tmp_path / "out")
        deleted = daemon.client.start(run.written_spec(4), origin=(run.id, 4), paused=True)
        deleted.delete()
        daemon.stop()
        shutil.rmtree(daemon.state / "runs" / run.id / "checkpoints" / "step-000008")
        with (daemon.state / "tunerd.db").open("r+b") as database:
            database.seek(4096)
            database.write(bytes(range(256)) * 64)

        daemon.start()

        (rebuilt,) = daemon.client.list()
        assert (rebuilt.id, rebuilt.state, rebuilt.step, rebuilt.total_steps) == (run.id, RUN_STATE_PAUSED, 4, 8)
        assert len(run.save_images(tmp_path / "images")) == 2
        run.resume()
        assert daemon.weights(run) == expected
        assert run.download(tmp_path / "out")[-1].name == "README.md"
        daemon.client.cache(prune=True)
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    assert len(list(daemon.state.glob("tunerd.db.damaged-*[0-9]"))) == 1


@pytest.mark.slow
def test_train_rebuilds_its_run_and_replaces_no_result_that_it_cannot_account_for(spec_file, tmp_path):
    out, command = tmp_path / "out", ("train", spec_file, "--output", tmp_path / "out")
    assert cli(*command).returncode == 0
    before = files_in(out / ".tunerd/runs/train/checkpoints") | {out / LORA: (out / LORA).read_bytes()}
    (out / ".tunerd" / "tunerd.db").write_bytes(b"")

    other, same = cli(*command, "--set=seed=1"), cli(*command)

    assert (other.returncode, "seed (it was 42)" in other.stderr) == (2, True)
    assert (same.returncode, "rebuilt from its checkpoint" in same.stderr, "step 1/4" in same.stderr) == (
        0,
        True,
        False,
    )
    assert {path: path.read_bytes() for path in before} == before
    shutil.rmtree(out / ".tunerd")
    refused = cli(*command, "--set=seed=1")
    assert (refused.returncode, "--force" in refused.stderr, (out / LORA).read_bytes()) == (2, True, before[out / LORA])


def test_not_even_force_replaces_what_the_run_reads(daemon, models, make_spec, spec_file, tmp_path):
    model = shutil.copytree(models["sd3"], tmp_path / "model")
    (first,) = finished(daemon, make_spec()).download(tmp_path / "lora" / LORA)
    run, before = finished(daemon, make_spec(f"lora.init={first}")), files_in(tmp_path)

    results = [
        cli("train", spec_file, "--set=method=full", f"--set=model.path={model}", "--output", model, "--force"),
        cli("train", spec_file, f"--set=lora.init={first}", "--output", first.parent, "--force"),
        daemon.cli("download", run.id, first.parent, "--force"),
    ]

    assert [(result.returncode, "The run reads" in result.stderr) for result in results] == [(2, True)] * 3
    assert files_in(tmp_path) == before


def test_a_download_replaces_only_its_own_runs_unchanged_files(daemon, make_spec, tmp_path):
    ours, theirs = finished(daemon, make_spec("checkpoint.every=2")), finished(daemon, make_spec("method=dora"))
    ours.download(tmp_path, step=2)
    lora, card = ours.download(tmp_path)
    card.write_text(card.read_text() + "My notes")
    assert "The model card is README.tunerd.md" in daemon.cli("download", ours.id, tmp_path).stdout
    (tmp_path / "README.tunerd.md").write_text("mine too")
    assert ours.download(tmp_path)[-1].name == "README.tunerd-2.md"
    before = files_in(tmp_path)

    assert (problem_of(theirs.download, tmp_path).code, files_in(tmp_path)) == ("OUTPUT_TAKEN", before)
    assert daemon.cli("download", theirs.id, tmp_path, "--force").stdout.endswith("for ComfyUI\n")
    assert (lora.read_bytes() != before[lora], "My notes" in card.read_text()) == (True, False)
    ours.download(tmp_path, force=True)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == [LORA]
    lora.write_bytes(b"merged by hand")
    assert (problem_of(ours.download, tmp_path).code, lora.read_bytes()) == ("OUTPUT_TAKEN", b"merged by hand")


def test_a_download_over_a_sharded_pipeline_loads_the_trained_weights(daemon, models, make_spec, tmp_path):
    run = finished(daemon, make_spec("method=full"))
    stock_pipeline(models["sd3"]).save_pretrained(tmp_path / "old", max_shard_size="20KB")
    run.download(tmp_path / "clean")
    (theirs := tmp_path / "old" / "transformer" / "model-mine.safetensors").touch()

    assert problem_of(run.download, tmp_path / "old").code == "OUTPUT_TAKEN"
    run.download(tmp_path / "old", force=True)

    loaded, expected = (stock_pipeline(tmp_path / name).transformer.state_dict() for name in ("old", "clean"))
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    assert theirs.exists()
    assert problem_of(run.download, tmp_path / "x.safetensors").fix == "Give a folder."


def test_a_lora_can_be_saved_under_a_name_of_its_own(daemon, make_spec, tmp_path):
    run = finished(daemon, make_spec())

    results = [daemon.cli("download", run.id, "loras/fox.safetensors", cwd=tmp_path) for _ in range(2)]

    assert [result.stdout for result in results] == ["Saved loras/fox.safetensors\n"] * 2
    assert files_in(tmp_path / "loras") == {tmp_path / "loras/fox.safetensors": run.download(tmp_path)[0].read_bytes()}
    kept = [run.download(tmp_path / name, force=True)[0] for name in ("model-v1.safetensors", "model.safetensors")]
    run.download(tmp_path / "diffusion_pytorch_model.safetensors", force=True)
    assert all(path.exists() for path in kept)


def test_images_reports_and_sheets_replace_only_their_like(daemon, make_spec, spec_file, tmp_path):
    run = finished(daemon, make_spec())
    commands = {
        "00-a.png": ("validate", run.id, "--prompt=a", "--output=."),
        "summary.md": ("report", run.id, "--output=."),
        "sheet.png": ("inspect", spec_file, "--sheet=sheet.png"),
    }

    for name, command in commands.items():
        (tmp_path / name).write_text("mine")
        assert (daemon.cli(*command, cwd=tmp_path).returncode, (tmp_path / name).read_text()) == (2, "mine")
        assert [daemon.cli(*command, *more, cwd=tmp_path).returncode for more in (["--force"], [])] == [0, 0]
    Image.open(tmp_path / "sheet.png").load()


def test_a_cancel_saves_first_unless_it_is_told_not_to(daemon, make_spec):
    def cancelled(*flags):
        run = daemon.client.start(make_spec("steps=1000000", "checkpoint.every=0"))
        run.wait(step=3)
        said = daemon.cli("cancel", run.id, *flags).stdout
        return run, run.status(), said

    (run, saved, _), (_, unsaved, said) = cancelled(), cancelled("--no-save")

    assert [checkpoint.step for checkpoint in saved.checkpoints] == [saved.step]
    weights = daemon.state / "runs" / run.id / "checkpoints" / f"step-{saved.step:06d}" / "weights.safetensors"
    assert daemon.weights(daemon.client.start(make_spec(f"steps={saved.step}"))).startswith(weights.read_bytes())
    assert (list(unsaved.checkpoints), "were not saved" in said) == ([], True)
