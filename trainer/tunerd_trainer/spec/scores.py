"""The defaults and rules of a spec's scores, gates and early stopping."""

from collections.abc import Iterator

from tunerd_proto.scores import IMAGE_SCORES, holds_out, ranking_score
from tunerd_proto.v1 import Problem, RunSpec
from tunerd_trainer.core.journal import prompts_in
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.problems import fixable

DEFAULT_SCORER, DEFAULT_SCORED_IMAGES = "facebook/dinov2-small", 1000
DRIFT_PROMPTS = (
    "a photo of a lighthouse on a rocky coast",
    "a bowl of ripe pears on a wooden table",
    "a pencil drawing of a steam locomotive",
    "a crowded street market at night",
)
# The keys of `validation` that cannot change in a run, since its scores would no longer be comparable.
SCORE_KEYS = ("scores", "scorer", "drift_prompts", "max_scored_images", "best_by")
# The score that each gate with a fixed limit applies to.
GATE_SCORES = {
    "max_validation_loss": "loss",
    "min_improvement": "loss",
    "min_likeness": "likeness",
    "max_drift": "drift",
    "max_copying": "copying",
}


def fill_scores(spec: RunSpec, layout: Layout | None) -> None:
    """Leaves a spec that asks for no score as it is."""
    validation = spec.validation
    if not validation.HasField("scores") and (validation.scorer or validation.drift_prompts or _needing_scores(spec)):
        validation.scores = True
    if not validation.scores:
        return
    validation.scorer = validation.scorer or DEFAULT_SCORER
    validation.best_by = validation.best_by or ("loss" if holds_out(spec) else "likeness")
    if not validation.HasField("max_scored_images"):
        validation.max_scored_images = DEFAULT_SCORED_IMAGES
    if layout and layout.family.takes_text and not validation.drift_prompts:
        validation.drift_prompts.extend(DRIFT_PROMPTS)


def score_problems(spec: RunSpec, layout: Layout | None) -> Iterator[Problem]:
    """`spec` must have its defaults filled in."""
    validation = spec.validation
    for field, keys in () if holds_out(spec) else _needing_loss(spec).items():
        reason = f"`{field}` needs a held-out loss, but no image is held out."
        yield fixable("NOTHING_HELD_OUT", field, reason, ["validation.split=0.05"], [f"{key}=null" for key in keys])
    for key in () if validation.scores else _needing_scores(spec):
        yield fixable("REQUIRED", key, f"{key} needs the images to be scored.", ["validation.scores=true"])
    if validation.scores and layout and not prompts_in(validation):
        reason = "Scores need generated images, but the spec has no validation prompt."
        problem = fixable("REQUIRED", "validation.prompts", reason, ["validation.prompts=a photo"])
        problem.fix += ", with a prompt for your subject."
        yield problem
    if spec.early_stopping.ListFields() and not spec.early_stopping.HasField("patience"):
        yield fixable("REQUIRED", "early_stopping.patience", "patience is required.", ["early_stopping.patience=3"])
    if spec.early_stopping.ListFields() and not validation.every:
        reason = "Early stopping needs periodic validations."
        yield fixable("OUT_OF_RANGE", "validation.every", reason, ["validation.every=250"])


def gated_scores(spec: RunSpec) -> set[str]:
    """The scores that the run's result must have, for its gates to be evaluated."""
    names = {GATE_SCORES[field.name] for field, _ in spec.gates.ListFields() if field.name in GATE_SCORES}
    return names | ({ranking_score(spec)} if spec.gates.no_worse_than else set())


def _gates_on(spec: RunSpec, *scores: str) -> list[str]:
    return [f"gates.{field.name}" for field, _ in spec.gates.ListFields() if GATE_SCORES.get(field.name) in scores]


def _needing_scores(spec: RunSpec) -> list[str]:
    return _gates_on(spec, *IMAGE_SCORES) + (["validation.best_by"] if ranking_score(spec) in IMAGE_SCORES else [])


def _needing_loss(spec: RunSpec) -> dict[str, list[str]]:
    """The sections of the spec that need a held-out loss, each with the keys to clear so that it needs none."""
    needs = {"gates": _gates_on(spec, "loss")}
    if ranking_score(spec) == "loss":
        needs["gates"] += ["gates.no_worse_than"] if spec.gates.no_worse_than else []
        needs["early_stopping"] = ["early_stopping"] if spec.early_stopping.ListFields() else []
        needs["validation.best_by"] = ["validation.best_by"] if spec.validation.best_by else []
    return {field: keys for field, keys in needs.items() if keys}
