"""Lengthening a run stretches its schedule, which raises the learning rate. A rewarm spreads that rise over steps."""

from collections import defaultdict
from copy import deepcopy
from math import ceil

from tunerd_proto.internal import Change, Recipe, Rewarm, SchedulePosition
from tunerd_proto.text import counted
from tunerd_proto.v1 import OptimizerSpec, RunSpec
from tunerd_trainer.core.journal import apply_change, length_of, spec_at, timeline
from tunerd_trainer.spec.schedules import level_at, rate_at_level

MAX_DEFAULT_STEPS = 100


def rewarm_at(recipe: Recipe, step: int) -> Rewarm:
    """The latest rewarm that has begun once `step` steps are done. It may be over, and is empty if there is none."""
    if recipe.spec.optimizer.schedule == "constant":
        return Rewarm()
    updates: dict[int, list[Change]] = defaultdict(list, {recipe.first_step: []})
    for change in timeline(recipe.journal):
        if change.keys and change.step <= step:
            updates[change.step].append(change)
    spec, before = deepcopy(recipe.spec), recipe.parent_position
    rewarm = before.rewarm
    for start, changes in updates.items():
        if start > recipe.first_step:
            before = _position(spec, length_of(spec, recipe.journal), start - 1, rewarm)
        for change in changes:
            apply_change(spec, change)
        length = length_of(spec, recipe.journal)
        is_lengthened = 0 < before.length < length and start >= spec.optimizer.warmup_steps
        if is_lengthened and level_at(spec.optimizer, start, length) > before.level:
            may_rewarm = not changes or any(change.may_rewarm for change in changes)  # A fork starts with no change.
            steps = _rewarm_steps(spec.optimizer, length - start) if may_rewarm else 0
            rewarm = Rewarm(first_step=start, steps=steps, level=before.level)
    return rewarm


def position_after(recipe: Recipe, steps_done: int) -> SchedulePosition:
    """Where the schedule stood in the last of these steps, for a fork to go on from."""
    if steps_done <= recipe.first_step:
        return recipe.parent_position
    last = steps_done - 1
    spec = spec_at(recipe, last)
    return _position(spec, length_of(spec, recipe.journal), last, rewarm_at(recipe, last))


def rewarm_notice(recipe: Recipe, step: int) -> str:
    """What to tell the user if a lengthening raises the rate once `step` steps are done. Otherwise empty."""
    if not step or (rewarm := rewarm_at(recipe, step)).first_step != step:
        return ""
    spec = spec_at(recipe, step)
    length = length_of(spec, recipe.journal)
    old, new = (rate_at_level(spec.optimizer, each) for each in (rewarm.level, level_at(spec.optimizer, step, length)))
    pace = f"The rise is spread over {counted(rewarm.steps, 'step')}" if rewarm.steps else "It rises at once"
    return (
        f"Stretching the {spec.optimizer.schedule} schedule to {length} steps raises the learning rate "
        f"from {old:.2e} to {new:.2e}. {pace} (optimizer.rewarm_steps)."
    )


def _position(spec: RunSpec, length: int, step: int, rewarm: Rewarm) -> SchedulePosition:
    return SchedulePosition(length=length, level=level_at(spec.optimizer, step, length, rewarm), rewarm=rewarm)


def _rewarm_steps(spec: OptimizerSpec, remaining: int) -> int:
    if spec.HasField("rewarm_steps"):
        return spec.rewarm_steps
    return min(ceil(remaining / 10), MAX_DEFAULT_STEPS)
