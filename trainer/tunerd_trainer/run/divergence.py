"""Reports a run whose loss or weights are no longer finite, and rolls it back. Does not import torch."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass

from tunerd_proto.internal import Recipe
from tunerd_proto.v1 import RunSpec
from tunerd_trainer.core.choices import default_rate, rate_overrides
from tunerd_trainer.core.files import remove_folder, write_file
from tunerd_trainer.core.journal import spec_at, timeline
from tunerd_trainer.core.text_settings import trains_text_encoders
from tunerd_trainer.problems import ProblemError, fixable, refusal
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.spec.optimizer import TEXT_RATE, text_peak_rate

# Weights trained at more than this multiple of the default learning rate count as ruined, even if they are finite.
MAX_RATE_FACTOR = 100


@dataclass(frozen=True)
class Divergence:
    step: int  # The step at which the run failed.
    last_applied_step: int  # The last step that changed the weights.


def not_finite(reason: str, spec: RunSpec) -> ProblemError:
    optimizer, default = spec.optimizer, default_rate(spec.optimizer.name, spec.method)
    overrides = rate_overrides(min(optimizer.learning_rate / 10, default), optimizer.min_learning_rate)
    if trains_text_encoders(spec) and (text_rate := spec.lora.text_learning_rate):
        is_same = text_rate == optimizer.learning_rate
        overrides.append(f"{TEXT_RATE}=null" if is_same else f"{TEXT_RATE}={min(text_rate / 10, default):g}")
    problem = fixable("NOT_FINITE", "", reason, overrides)
    problem.fix = (
        f"Lower the learning rate with {problem.fix} and train again, or pass that to `tunerd update` and resume. "
        "The run then rolls back to a checkpoint from before it diverged."
    )
    if spec.precision == "fp16":
        problem.fix += " If fp16 overflows, start a run in bf16 or fp32."
    return ProblemError([problem])


def note_divergence(folder: RunFolder, divergence: Divergence) -> None:
    write_file(folder.divergence, json.dumps(asdict(divergence)).encode())


def noted_divergence(folder: RunFolder) -> Divergence | None:
    """The recorded divergence, which is kept until the run trains again or is rolled back."""
    with suppress(OSError, ValueError, TypeError):
        return Divergence(**json.loads(folder.divergence.read_bytes()))
    return None


def latest_step_before(divergence: Divergence, recipe: Recipe, folder: RunFolder) -> int:
    """The step of the newest checkpoint that the divergence did not affect, or 0."""
    changes = [each for each in timeline(recipe.journal) if recipe.first_step <= each.step < divergence.step]
    limits = [divergence.last_applied_step - 1]
    # If the run was already rolled back and got no further than before, go back further.
    limits += [each.step - 1 for each in changes if each.diverged_step >= divergence.step]
    for step in reversed([recipe.first_step, *(each.step for each in changes)]):
        spec = spec_at(recipe, step)
        highest = max(spec.optimizer.learning_rate, text_peak_rate(spec))
        if highest <= MAX_RATE_FACTOR * default_rate(spec.optimizer.name, spec.method):
            break
        limits.append(step)
    usable = [each.step for each in folder.checkpoints() if each.step <= min(limits)]
    if recipe.first_step and not usable:
        reason = "The run has no checkpoint left from before it diverged."
        raise refusal("NO_CHECKPOINT", reason, "Fork its parent again at an earlier step, with a lower learning rate.")
    return max(usable, default=0)


def go_back(folder: RunFolder, step: int) -> None:
    for checkpoint in folder.checkpoints():
        if checkpoint.step > step:
            folder.set_aside_checkpoint(checkpoint.step, "diverged")
    for later in (each for each in folder.steps_with_weights() if each > step):
        remove_folder(folder.weights(later))
    folder.write_scores(each for each in folder.scores().values() if each.step <= step)
    folder.divergence.unlink(missing_ok=True)
