"""Fills in the parts of a `Run` that its folder decides. Does not import torch."""

from tunerd_proto.scores import best_of, ranking_score
from tunerd_proto.v1 import Run
from tunerd_trainer.run.folder import RunFolder


def show_saved(run: Run, folder: RunFolder) -> None:
    """Lists the checkpoints and the kept steps, and finds the best, the latest and the base model's scores."""
    for name in ("checkpoints", "kept_steps", "best", "last_scores"):
        run.ClearField(name)
    run.checkpoints.extend(folder.checkpoints())
    run.kept_steps.extend(folder.kept_steps())
    scores = folder.scores()
    if best := best_of((scores[each.step] for each in run.checkpoints if each.step in scores), ranking_score(run.spec)):
        run.best.CopyFrom(best)
    if reached := [step for step in scores if step <= run.step]:
        run.last_scores.CopyFrom(scores[reached[-1]])
    if 0 in scores and scores[0].HasField("loss"):
        run.base_loss = scores[0].loss
