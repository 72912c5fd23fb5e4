"""The recipes of other trainers, all in one run, through the daemon."""

import pytest
from PIL import Image

from tests.support.daemon import events_of, first_event
from tests.support.data import picture, write_images

RECIPES = (
    "lora={rank: 4, text_encoders: true, text_learning_rate: 5e-4}",
    "optimizer.name=adamw-schedule-free",
    "validation={prompts: a red fox, inference_steps: 2, every: 3}",
    "checkpoint.every=3",
    "batch_size=3",
)
PLUS = ("lora.rslora=true", "lora.plus_ratio=4")
VARIANTS = [
    pytest.param("sd", (*PLUS, "model.max_text_tokens=12", "model.clip_skip=2"), id="sd"),
    pytest.param("sd3", ("method=lokr", "processes=2", "precision=bf16"), marks=pytest.mark.slow, id="lokr-processes"),
    pytest.param("sdxl", (*PLUS, "method=dora", "precision=fp16"), marks=pytest.mark.full, id="dora-fp16"),
    pytest.param("flux", ("compile=always", "model.quantization=int8-quanto"), marks=pytest.mark.full, id="compiled"),
]


@pytest.fixture
def datasets(tmp_path):
    folder = write_images(tmp_path / "photos")
    for path in sorted(folder.glob("*.png")):
        picture(Image.open(path).size, 1).save(folder / f"{path.stem}-masklabel.png")
        path.with_suffix(".txt").write_text("a, red fox, blue, owl, picture")

    def datasets(caption):
        tags = "shuffle_tags: true, tag_dropout: 0.3, keep_tags: 1"
        classes = f"generate: 2, caption: {caption}, prior_preservation: 1, prior_target: base"
        return f"datasets=[{{path: {folder}, resolution: 32, flip: true, {tags}}}, {{{classes}}}]"

    return datasets


@pytest.mark.parametrize(("family", "settings"), VARIANTS)
def test_a_killed_and_swapped_run_ends_on_the_bits_of_a_calm_twin(family, settings, daemon, datasets, make_spec):
    def start(steps):
        spec = make_spec(*RECIPES, *settings, datasets("a fox"), f"steps={steps}", family=family)
        run = daemon.client.start(daemon.client.upload(spec), paused=True)
        run.swap(make_spec(datasets("a owl"), family=family), at_step=2)
        run.resume()
        return run

    run = start(10**6)
    run.wait(step=4)
    daemon.jobs("train")[-1].kill()
    run.wait(step=first_event(run, "warning").step + 1)
    steps = run.pause().step + 2
    assert run.validate(["an owl"]).images
    run.update({"steps": steps})
    run.resume()

    assert daemon.weights(run) == daemon.weights(start(steps))
    assert {event.warning.code for event in events_of(run, "warning")} == {"WORKER_DIED"}
    assert (run.status().dataset_revision, run.status().skipped_steps) == (2, 0)
