"""A video model through a real daemon and the CLI."""

import shutil

import av
import pytest
from PIL import Image

from tests.support.data import write_images
from tests.support.problems import problem_of
from tests.support.videos import decoded, moving_square, write_videos
from tunerd_proto.dataset_files import sha256_of
from tunerd_proto.v1 import FindMissingFilesRequest


def test_uploaded_videos_frames_and_stills_are_inspected_trained_swapped_and_downloaded(daemon, models, tmp_path):
    data = write_images(write_videos(tmp_path / "clips", [40, 33, 20]), [(32, 32)])
    (data / "walk").mkdir()
    for number, frame in enumerate(moving_square(33)):
        Image.fromarray(frame).save(data / "walk" / f"{number}.png")
    (data / "walk.txt").write_text("a square")
    shutil.copy(data / "clip-0.mkv", data / "000.mov")  # As the video of a Live Photo, whose caption it shares.
    (spec := tmp_path / "spec.yaml").write_text(
        f"model: {models['wan2.2']}\nsteps: 4\ndatasets: [{{path: clips, resolution: 32}}]\n"
        "validation: {prompts: a fox, inference_steps: 2, frames: 5}"
    )

    inspected = daemon.cli("inspect", spec, "--upload").stdout
    daemon.cli("start", spec, "--upload", "--id", "video", "--paused")
    run = daemon.client.run("video")
    refused = problem_of(run.update, {"validation.frames": 4})
    write_videos(tmp_path / "others", [33])
    (swap := tmp_path / "swap.yaml").write_text("datasets: [{path: others, fps: 12, frames: 9}]")
    daemon.cli("swap", "video", swap, "--upload", "--at-step", "2")
    run.resume()
    run.wait()
    said = daemon.cli("download", "video", tmp_path / "out" / "fox.safetensors").stdout
    daemon.cli("validate", "video", "--output", tmp_path / "shots")

    assert "32x32, 33 frames  4" in inspected
    assert "clip-2.mkv: the video is too short" in inspected
    assert (refused.overrides, run.status().step) == (["validation.frames=5"], 4)
    saved = sorted(path.name for path in (tmp_path / "out").iterdir() if str(path) in said)
    assert saved == ["fox_high_noise.safetensors", "fox_low_noise.safetensors"]
    (clip,) = (tmp_path / "shots").rglob("*.mp4")
    with av.open(clip) as file:
        assert (decoded(clip).shape, file.streams.video[0].average_rate) == ((5, 32, 32, 3), 12)


@pytest.mark.parametrize("path", ["", "clips.csv"])
def test_videos_are_uploaded_for_a_video_model_and_for_no_other(path, daemon, models, tmp_path):
    data = write_images(write_videos(tmp_path, [33]), [(32, 32)])
    (data / "clips.csv").write_text("image,video\n000.png,clip-0.mkv\n")
    video = data / "clip-0.mkv"
    checksum = FindMissingFilesRequest(sha256=[sha256_of(video)])
    found = {}

    for family in ("sd3", "wan"):
        spec = {"model": models[family], "datasets": [{"path": data / path, "caption": "a square", "resolution": 32}]}
        inspection = daemon.client.inspect(daemon.client.upload(spec))
        is_sent = not daemon.client._stub.FindMissingFiles(checksum).sha256
        found[family] = (is_sent, max(bucket.frames for bucket in inspection.buckets), len(inspection.skipped))

    assert found == {"sd3": (False, 1, 0), "wan": (True, 33, 0)}


def test_two_runs_of_one_expert_each_share_a_folder(daemon, make_spec, tmp_path):
    for expert in ("high-noise", "low-noise"):
        run = daemon.client.start(make_spec(f"model.experts={expert}", "steps=1", family="wan2.2"))
        run.wait()
        run.download(tmp_path)

    assert sorted(path.stem[-10:] for path in tmp_path.glob("*.safetensors")) == ["_low_noise", "high_noise"]
