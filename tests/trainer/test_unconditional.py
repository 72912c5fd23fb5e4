"""Models that take no text, and datasets that have none."""

import shutil

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.problems import problem_of, warnings_of
from tests.support.steps import prepare_run
from tunerd import load_spec
from tunerd_trainer.library import check, train


@pytest.fixture
def uncaptioned(images, tmp_path):
    return shutil.copytree(images, tmp_path / "photos", ignore=shutil.ignore_patterns("*.txt"))


def samples_of(prepared):
    return [view.sample for view in prepared.first_plan().batch(0)]


def test_a_model_photos_and_a_length_are_enough(models, uncaptioned, tmp_path):
    events = []

    train(load_spec({"model": models["ddpm"], "datasets": [uncaptioned], "steps": 2}), tmp_path, on_event=events.append)

    images = [path.read_bytes() for path in (tmp_path / "validations" / "step-000002").iterdir()]
    assert (len(set(images)), warnings_of(events)) == (4, [])
    assert {"encode captions", "encode images"} & {event.progress.phase for event in events} == {"encode images"}


def test_every_image_is_cropped_to_the_one_size_that_the_pipeline_generates(models, uncaptioned, tmp_path):
    spec = load_spec({"model": models["ddpm"], "datasets": [uncaptioned], "steps": 1, "batch_size": 7})

    samples = samples_of(prepare_run(spec, tmp_path))

    assert ({sample.bucket for sample in samples}, len(set(samples))) == ({(32, 32)}, 7)


def test_a_table_needs_no_column_of_captions(uncaptioned, make_spec, tmp_path):
    rows = [{"img": {"bytes": path.read_bytes()}, "label": 3} for path in sorted(uncaptioned.iterdir())]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), table := tmp_path / "train.parquet")

    prepared = prepare_run(make_spec(f"datasets[0].path={table}", family="ddpm"), tmp_path)

    assert prepared.recipe.journal.changes[0].revision.images == 7


def test_settings_about_text_get_a_warning(make_spec, tmp_path):
    settings = ("datasets[0].trigger=sks", "caption_dropout=0.1", "validation.prompts=a fox", "validation.guidance=3")

    warnings = check(make_spec(*settings, family="ddpm"), tmp_path).warnings

    assert [warning.field for warning in warnings] == [setting.partition("=")[0] for setting in settings]


@pytest.mark.parametrize(("trigger", "caption"), [("null", ""), ("sks", "sks")])
def test_a_model_that_takes_text_trains_without_it_only_when_told_to(
    trigger, caption, uncaptioned, make_spec, tmp_path
):
    settings = (f"datasets[0].path={uncaptioned}", f"datasets[0].trigger={trigger}")

    prepared = prepare_run(make_spec(*settings, "datasets[0].captions=none"), tmp_path / "run")

    assert {sample.captions for sample in samples_of(prepared)} == {(caption,)}
    assert problem_of(check, make_spec(*settings), tmp_path).code == "CAPTIONS_MISSING"


def test_a_size_that_the_stock_pipeline_cannot_generate_gets_a_warning_whose_fix_passes(make_spec, tmp_path):
    warnings = check(make_spec("datasets[0].resolution=64", family="ddpm"), tmp_path).warnings

    fixes = [override for warning in warnings for override in warning.overrides]
    assert fixes == ["datasets[0].resolution=32x32", "validation.resolution=32x32"]
    assert not check(make_spec(*fixes, family="ddpm"), tmp_path).warnings


def test_a_swap_and_a_validation_get_those_warnings_too(daemon, uncaptioned, make_spec):
    run = daemon.client.start(make_spec(family="ddpm"), paused=True)

    run.swap([{"path": uncaptioned, "caption": "a fox", "resolution": 64}]).wait(applied=False)
    run.validate(["a fox"])

    run.cancel()
    fields = [warning.field for warning in warnings_of(run.watch())]
    assert fields == ["datasets[0].caption", "datasets[0].resolution", "prompts"]


def test_a_greyscale_model_is_refused_for_that(models, make_spec, tmp_path):
    config = shutil.copytree(models["ddpm"], tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace('_channels": 3', '_channels": 1'))

    problem = problem_of(check, make_spec(f"model.path={config.parent}", family="ddpm"), tmp_path)

    assert (problem.field, "has in_channels 1" in problem.reason) == ("model.path", True)


def test_a_model_that_cannot_be_found_is_not_said_to_need_captions(uncaptioned, tmp_path):
    spec = load_spec({"model": tmp_path / "absent", "datasets": [uncaptioned], "steps": 1})

    assert problem_of(check, spec, tmp_path).code == "MODEL_NOT_FOUND"
