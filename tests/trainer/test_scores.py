"""Likeness, drift and copying, against a direct computation."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.data import write_images
from tests.support.problems import problem_of, problems_of, warnings_of
from tests.support.scorers import similarities, write_scorer
from tunerd_proto.scores import best_of
from tunerd_proto.text import steps_text
from tunerd_proto.v1 import RunSpec, Scores
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.library import check, train
from tunerd_trainer.models.scorer import Scorer, check_scorer
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.validation.gates import has_plateaued, worse_than_base
from tunerd_trainer.spec.weights_budget import thinned
from tunerd_trainer.storage.allowed import ANYWHERE

SQUARES = [(32, 32)] * 5  # So that a file is the very crop that is trained on.


@pytest.fixture
def photos(tmp_path):
    return write_images(tmp_path / "photos", SQUARES, seed=5)


@pytest.fixture
def scored(make_spec, scorer, photos):
    def make(*overrides, family="sd3"):
        prompts = ["validation.prompts=[a red fox, a blue owl]", "validation.drift_prompts=[a picture, a fox]"]
        settings = [f"validation.scorer={scorer}", f"datasets[0].path={photos}", "optimizer.learning_rate=3e-2"]
        return make_spec(*settings, *(prompts if family != "ddpm" else []), *overrides, family=family)

    return make


def faults_in(events):
    """A tiny random model need not get more like its photos."""
    return [each for each in warnings_of(events) if each.code != "NO_IMPROVEMENT"]


def trained(spec, folder):
    train(spec, folder, on_event=(events := []).append)
    return [event.validation for event in events if event.HasField("validation")], faults_in(events)


def files(folder, images):
    return [folder / image.artifact.name for image in images]


def weights(folder):
    return max(folder.glob("checkpoints/*/weights.safetensors")).read_bytes()


@pytest.mark.parametrize(("family", "holds_out"), [("sd3", False), ("sd3", True), ("ddpm", False)])
def test_the_scores_equal_a_direct_computation(family, holds_out, scored, scorer, photos, tmp_path):
    held_out = write_images(tmp_path / "held", SQUARES[:2], seed=6)
    spec = scored(*[f"validation.datasets=[{held_out}]"] * holds_out, family=family)

    (first, last), warnings = trained(spec, run := tmp_path / "run")

    real, generated = sorted(photos.glob("*.png")), files(run, last.images)
    to_training = similarities(scorer, generated, real)
    to_subject = similarities(scorer, generated, sorted(held_out.glob("*.png"))) if holds_out else to_training
    before, after = (files(run, each.drift_images or each.images) for each in (first, last))
    assert not warnings
    assert last.likeness == pytest.approx(to_subject.mean(), abs=1e-5)
    assert last.copying == pytest.approx(to_training.max(), abs=1e-5)
    assert last.drift == pytest.approx(1 - np.diag(similarities(scorer, before, after)).mean(), abs=1e-5)
    assert (first.drift, last.drift > 1e-4) == (0, True)
    assert [image.prompt for image in last.drift_images] == ([] if family == "ddpm" else ["a picture", "a fox"])
    for image, nearest in zip(last.images, to_training.argmax(1), strict=True):
        assert image.nearest.name == str(real[nearest])
        assert Image.open(run / image.nearest.artifact.name).tobytes() == Image.open(real[nearest]).tobytes()


def test_class_images_count_for_copying_but_not_for_likeness_and_a_large_dataset_is_sampled(
    scored, scorer, photos, tmp_path
):
    classes = write_images(tmp_path / "classes", SQUARES * 2, seed=7)
    second = (
        f"datasets=[{{path: {photos}, resolution: 32}}, {{path: {classes}, resolution: 32, prior_preservation: 1}}]"
    )

    (_, last), _ = trained(scored(second, "validation.max_scored_images=5"), run := tmp_path / "run")

    subject, generated = sorted(photos.glob("*.png")), files(run, last.images)
    compared = similarities(scorer, generated, [*subject, *sorted(classes.glob("*.png"))[::2]])
    assert last.likeness == pytest.approx(compared[:, :5].mean(), abs=1e-5)
    assert [image.nearest.similarity for image in last.images] == pytest.approx(compared.max(1), abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "embedding"),
    [
        ("vit", lambda model, inputs: model(**inputs).last_hidden_state[:, 0]),  # Its pooler is not in its files.
        ("clip", lambda model, inputs: model.visual_projection(model.vision_model(**inputs).pooler_output)),
        ("resnet", lambda model, inputs: model(**inputs).last_hidden_state.mean((2, 3))),
    ],
)
def test_other_kinds_of_image_model_score_too(kind, embedding, photos, tmp_path):
    folder, paths = write_scorer(tmp_path / kind, kind, max_shard_size="8KB"), sorted(photos.glob("*.png"))

    check_scorer(str(folder), ANYWHERE)
    rows = Scorer.load(str(folder), ANYWHERE, tmp_path, Reporter()).embed([Image.open(path) for path in paths])

    assert (rows @ rows.T).numpy() == pytest.approx(similarities(folder, paths, paths, embedding), abs=1e-5)


def _with_config(folder, **keys):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda folder: shutil.rmtree(folder), "does not exist"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"junk" * 9), "cannot be read"),
        (lambda folder: (folder / "config.json").write_text("{"), "is damaged"),
        (lambda folder: _with_config(folder, auto_map={"AutoModel": "code.Model"}), "refers to code"),
        (lambda folder: _with_config(folder, _attn_implementation="someone/kernel"), "refers to code"),
        (lambda folder: write_scorer(folder, "text"), "cannot score images"),
    ],
)
def test_the_handshake_refuses_a_scorer_that_cannot_work(spoil, says, scored, scorer, tmp_path):
    spoil(folder := shutil.copytree(scorer, tmp_path / "scorer"))

    problem = problem_of(check, scored(f"validation.scorer={folder}"), tmp_path)

    assert (problem.field, says in problem.reason) == ("validation.scorer", True)


def test_scoring_changes_no_weight_and_its_failure_ends_a_run_only_by_a_gate(scored, scorer, tmp_path):
    broken = shutil.copytree(scorer, tmp_path / "broken")
    save_file(dict(list(load_file(scorer / "model.safetensors").items())[1:]), broken / "model.safetensors")
    often = ("validation.every=2", "lora.dropout=0.1", "ema.decay=0.9")
    train(scored(*often, "validation={every: 0}"), tmp_path / "plain")

    _, no_warnings = trained(scored(*often), tmp_path / "scored")
    validations, warnings = trained(scored(*often, f"validation.scorer={broken}"), tmp_path / "failing")
    missed = problem_of(train, scored(*often, f"validation.scorer={broken}", "gates.max_drift=2"), tmp_path / "failing")

    assert weights(tmp_path / "plain") == weights(tmp_path / "scored") == weights(tmp_path / "failing")
    assert (no_warnings, [each.code for each in warnings]) == ([], ["SCORING_FAILED"] * 3)
    assert [(len(each.images), each.HasField("likeness")) for each in validations] == [(2, False)] * 3
    assert (missed.code, "could not be measured" in missed.reason) == ("GATE_MISSED", True)


def test_gates_on_the_scores_pass_and_miss_by_the_measured_values(scored, tmp_path):
    (_, last), _ = trained(scored(), tmp_path)

    def gates(slack):
        limits = f"min_likeness: {last.likeness - slack}, max_drift: {last.drift + slack}"
        return f"gates={{{limits}, max_copying: {last.copying + slack}}}"

    assert train(scored(gates(1e-5)), tmp_path).exists()
    missed = problems_of(train, scored(gates(-1e-5), "validation.every=0"), tmp_path / "other")
    assert [each.field for each in missed] == ["gates.min_likeness", "gates.max_drift", "gates.max_copying"]


def test_a_photo_that_is_gone_leaves_the_scores_as_they_were(scored, photos, tmp_path):
    (_, calm), _ = trained(scored(), tmp_path / "calm")
    events = []

    def remove_photos(event):
        events.append(event)
        if event.HasField("step_done"):
            shutil.rmtree(photos, ignore_errors=True)

    train(scored(), tmp_path / "run", on_event=remove_photos)

    last = [event.validation for event in events if event.HasField("validation")][-1]
    assert (last.likeness, last.copying, faults_in(events)) == (calm.likeness, calm.copying, [])
    assert [each.nearest.name for each in last.images] == [each.nearest.name for each in calm.images]


@pytest.mark.parametrize(
    "overrides",
    [
        ["validation.prompts=null"],
        ["validation.scores=false", "gates.min_likeness=0.5"],
        ["validation.best_by=loss"],
        ["validation.best_by=likness", "validation.split=1"],
        ["gates.max_validation_loss=1", "gates.max_drift=7"],
        ["checkpoint.weights_budget=lots"],
    ],
)
def test_settings_that_cannot_work_are_refused_and_their_fix_passes(overrides, scored, tmp_path):
    fixes = [fix for problem in problems_of(check, scored(*overrides), tmp_path) for fix in problem.overrides]

    assert check(scored(*overrides, *fixes), tmp_path).spec.validation.scores


def test_early_stopping_and_the_best_step_follow_the_chosen_score():
    values = {0: (9, 0.1), 1: (8, 0.5), 2: (7, 0.4), 3: (6, 0.505)}
    scores = {step: Scores(step=step, loss=loss, likeness=likeness) for step, (loss, likeness) in values.items()}

    def stops(name, share):
        spec = RunSpec(validation={"best_by": name}, early_stopping={"patience": 2, "min_improvement": share})
        return has_plateaued(scores, range(4), spec)

    assert [stops("loss", 0.02), stops("likeness", 0.02), stops("likeness", 0)] == [False, True, False]
    scores[3].likeness = 0.45
    assert [best_of(scores.values(), name).step for name in ("loss", "likeness")] == [3, 1]
    for step, each in scores.items():
        each.basis["likeness"] = "new prompts" if step > 1 else "old prompts"
    assert best_of(scores.values(), "likeness").step == 3


def test_the_losses_that_the_first_release_stored_still_name_the_best_checkpoint(tmp_path):
    (tmp_path / "losses.json").write_text('{"0": 0.9, "20": 0.5, "10": 0.4}')
    for step in (10, 20):
        (folder := RunFolder(tmp_path)).checkpoint(step).mkdir(parents=True)

    folder.write_scores([*folder.scores().values(), Scores(step=30, loss=0.6, basis={"loss": "abc"})])

    assert best_of(folder.scores().values(), "loss").step == 10
    assert [(each.step, each.validation_loss) for each in folder.checkpoints()] == [(10, 0.4), (20, 0)]


@given(st.integers(2, 60), st.integers(0, 12))
def test_a_full_budget_keeps_the_newest_step_and_spreads_the_others(validations, room):
    kept = []
    for step in range(1, validations + 1):
        kept = thinned([*kept, step], room)

    assert len(kept) == min(room, validations)
    assert kept[-1:] == [validations][:room]
    assert max(np.diff([0, *kept]), default=0) <= 2 * -(-validations // max(room, 1))


def test_many_steps_are_listed_briefly():
    assert steps_text([7, *range(50, 1000, 50), 975, 990]) == "7, 50 to 950 every 50, 975, 990"


def test_a_storage_fault_while_the_nearest_images_are_read_changes_no_score(scored, tmp_path, monkeypatch):
    train(scored("validation.every=2"), tmp_path / "calm")
    monkeypatch.setattr("tunerd_trainer.run.validation.scoring.read_targets", lambda *arguments: 1 / 0)

    _, warnings = trained(scored("validation.every=2"), tmp_path / "faulty")

    assert RunFolder(tmp_path / "faulty").scores() == RunFolder(tmp_path / "calm").scores()
    assert [each.code for each in warnings] == ["SCORING_FAILED"] * 3


def test_kept_weights_leave_the_disk_that_checkpoints_and_the_export_need(make_spec, tmp_path, monkeypatch):
    settings = ("steps=40", "validation.prompts=a fox", "validation.every=1", "checkpoint={every: 10, keep: 3}")
    train(make_spec(*settings, "checkpoint.weights_budget=0"), tmp_path / "bare", cache=tmp_path / "cache")

    def used(folder):
        files = {file.stat().st_ino: file.stat().st_size for file in folder.rglob("*.safetensors")}
        return sum(files.values())

    run, real = tmp_path / "run", shutil.disk_usage
    disk = used(tmp_path / "bare") + 3 * RunFolder(tmp_path / "bare").checkpoints()[0].size_bytes
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: real(path)._replace(free=disk - used(run)) if path == run else real(path)
    )
    train(make_spec(*settings), run, cache=tmp_path / "cache", on_event=(events := []).append)

    assert {each.code for each in warnings_of(events)} == {"WEIGHTS_NOT_KEPT"}
    assert (RunFolder(run).steps_with_weights()[:2], used(run) <= disk) == ([1, 2], True)


def test_a_result_that_is_less_like_the_subject_than_the_base_model_gets_a_warning():
    base, result = Scores(step=0, likeness=0.4), Scores(step=9, likeness=0.3)
    spec = RunSpec(validation={"best_by": "likeness"})

    assert [each.code for each in worse_than_base(result, base, spec)] == ["NO_IMPROVEMENT"]
    assert not list(worse_than_base(Scores(step=9, likeness=0.5), base, spec))
