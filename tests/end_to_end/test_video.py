"""A video model through a real daemon and the CLI."""

import shutil

from PIL import Image

from tests.support.data import write_images
from tests.support.problems import problem_of
from tests.support.videos import decoded, moving_square, write_videos


def test_uploaded_videos_frames_and_stills_are_inspected_trained_swapped_and_downloaded(daemon, models, tmp_path):
    data = write_images(write_videos(tmp_path / "clips", [40, 33, 20]), [(32, 32)])
    (data / "walk").mkdir()
    for number, frame in enumerate(moving_square(33)):
        Image.fromarray(frame).save(data / "walk" / f"{number}.png")
    (data / "walk.txt").write_text("a square")
    shutil.copy(data / "clip-0.mkv", data / "000.mov")  # As the video of a Live Photo.
    (spec := tmp_path / "spec.yaml").write_text(
        f"model: {models['wan2.2']}\nsteps: 4\ndatasets: [{{path: clips, resolution: 32}}]\n"
        "validation: {prompts: a fox, inference_steps: 2, frames: 5}"
    )

    inspected = daemon.cli("inspect", spec, "--upload").stdout
    daemon.cli("start", spec, "--upload", "--id", "video", "--paused")
    run = daemon.client.run("video")
    refused = problem_of(run.update, {"validation.frames": 6})
    run.swap([{"path": write_videos(tmp_path / "others", [9]), "frames": 9}], at_step=2).wait(applied=False)
    run.resume()
    run.wait()
    saved = [path.name for path in run.download(tmp_path / "out" / "fox.safetensors")]
    daemon.cli("validate", "video", "--output", tmp_path / "shots")

    assert "32x32, 33 frames  3" in inspected
    assert "clip-2.mkv: the video is too short" in inspected
    assert "000.mov: the video is empty or was not uploaded" in inspected
    assert (refused.overrides, run.status().step) == (["validation.frames=5"], 4)
    assert sorted(saved) == ["fox_high_noise.safetensors", "fox_low_noise.safetensors"]
    assert [decoded(path).shape for path in (tmp_path / "shots").rglob("*.mp4")] == [(5, 32, 32, 3)]


def test_two_runs_of_one_expert_each_share_a_folder(daemon, make_spec, tmp_path):
    for expert in ("high-noise", "low-noise"):
        run = daemon.client.start(make_spec(f"model.experts={expert}", "steps=1", family="wan2.2"))
        run.wait()
        run.download(tmp_path)

    assert sorted(path.stem[-10:] for path in tmp_path.glob("*.safetensors")) == ["_low_noise", "high_noise"]
