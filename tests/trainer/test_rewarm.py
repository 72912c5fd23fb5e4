"""The learning rate of a run that is lengthened."""

import json
import math
from itertools import pairwise

import pytest

from tests.support.resuming import interrupt, last_state
from tunerd import load_spec
from tunerd_proto.internal import Change, Journal, Recipe
from tunerd_trainer.core.journal import spec_at
from tunerd_trainer.library import train
from tunerd_trainer.spec.rewarm import position_after, rewarm_at, rewarm_notice
from tunerd_trainer.spec.schedules import learning_rate

COSINE = ("steps=1000", "optimizer={schedule: cosine, learning_rate: 1}")


def cosine(step, length):
    return (1 + math.cos(math.pi * step / length)) / 2


def recipe_with(updates, *settings):
    """`updates` has the overrides for each step."""
    changes = [
        Change(step=step, settings=load_spec({}, each), keys=[key.partition("=")[0] for key in each], may_rewarm=True)
        for step, each in updates.items()
    ]
    return Recipe(spec=load_spec({}, [*COSINE, *settings]), journal=Journal(changes=changes))


def rates_of(recipe, steps):
    specs = {step: spec_at(recipe, step) for step in steps}
    return [learning_rate(spec.optimizer, step, spec.steps, rewarm_at(recipe, step)) for step, spec in specs.items()]


@pytest.mark.parametrize(
    ("update", "length", "steps"),
    [(["steps=1200"], 1200, 30), (["steps=5000"], 5000, 100), (["steps=1200", "optimizer.rewarm_steps=7"], 1200, 7)],
)
def test_the_rate_rises_from_the_last_one_to_the_stretched_schedule(update, length, steps):
    recipe = recipe_with({900: update})

    rates = rates_of(recipe, range(899, length))

    rises = [later - earlier for earlier, later in pairwise(rates[: steps + 2])]
    assert rates[0] == pytest.approx(cosine(899, 1000))
    assert 0 < min(rises) <= max(rises) <= cosine(900, length) / steps
    assert rates[steps] < cosine(899 + steps, length)
    assert rates[steps + 1 :] == pytest.approx([cosine(step, length) for step in range(900 + steps, length)])
    assert [step for step in range(length) if rewarm_notice(recipe, step)] == [900]


@pytest.mark.parametrize(
    ("updates", "settings"),
    [
        ({900: ["steps=2000"]}, ["optimizer.schedule=constant"]),
        ({900: ["steps=950"]}, []),
        ({900: ["optimizer.learning_rate=13"]}, []),
        ({0: ["steps=2000"]}, []),
        ({900: ["steps=2000"]}, ["optimizer.warmup_steps=920"]),
        ({900: ["steps=2000"]}, ["optimizer.rewarm_steps=0"]),
    ],
    ids=str,
)
def test_other_changes_give_the_rates_of_a_run_that_began_with_them(updates, settings):
    (update,), steps = updates.values(), range(900, 950)

    assert rates_of(recipe_with(updates, *settings), steps) == rates_of(recipe_with({}, *settings, *update), steps)


@pytest.mark.parametrize("length", [1015, 1500, 9000])
def test_a_second_change_of_length_during_the_rise_makes_no_jump(length):
    rates = rates_of(recipe_with({1000: ["steps=2000"], 1010: [f"steps={length}"]}), range(999, min(length, 1200)))

    assert max(later - earlier for earlier, later in pairwise(rates)) < 0.01


def test_a_new_peak_applies_at_once_during_the_rise():
    longer, steps = {1000: ["steps=2000"]}, range(1010, 1200)

    lowered = rates_of(recipe_with(longer | {1010: ["optimizer.learning_rate=0.1"]}), steps)

    assert lowered == pytest.approx([rate / 10 for rate in rates_of(recipe_with(longer), steps)])


@pytest.mark.parametrize("step", [1000, 1001, 1050, 1150])
def test_a_fork_and_its_fork_go_on_at_the_rates_of_their_parent(step):
    parent = fork = recipe_with({1000: ["steps=2000"]})

    for _ in range(2):
        fork = Recipe(spec=spec_at(fork, step), first_step=step, parent_position=position_after(fork, step))

    assert rates_of(fork, range(step, 1200)) == rates_of(parent, range(step, 1200))


def applied_rates(spec, folder):
    events = []
    train(spec, folder, on_event=events.append)
    rates = [event.step_done.learning_rate for event in events if event.HasField("step_done")]
    return rates, [event.notice for event in events if event.notice]


def test_training_again_with_more_steps_rewarms_aloud_and_survives_a_kill(make_spec, tmp_path):
    settings = ("optimizer.schedule=cosine", "checkpoint.every=1")
    short, long = make_spec(*settings, "steps=3"), make_spec(*settings, "steps=7", "optimizer.rewarm_steps=2")
    for name in ("whole", "broken"):
        train(short, tmp_path / name)
    interrupt(long, tmp_path / "broken", 5)

    rates, notices = applied_rates(long, tmp_path / "whole")
    train(long, tmp_path / "broken")

    levels = [(2 * 0.25 + cosine(3, 7)) / 3, (0.25 + 2 * cosine(4, 7)) / 3, cosine(5, 7), cosine(6, 7)]
    assert rates == pytest.approx([1e-3 * level for level in levels])
    assert notices == [
        "Stretching the cosine schedule to 7 steps raises the learning rate from 2.50e-04 to 6.11e-04. "
        "The rise is spread over 2 steps (optimizer.rewarm_steps)."
    ]
    assert last_state(tmp_path / "broken") == last_state(tmp_path / "whole")


def test_a_run_that_an_earlier_release_lengthened_keeps_its_rates(make_spec, tmp_path):
    train(make_spec("optimizer.schedule=cosine", "steps=3"), tmp_path)
    interrupt(long := make_spec("optimizer.schedule=cosine", "steps=7"), tmp_path, 4)
    stored = json.loads((tmp_path / "recipe.json").read_text())
    del stored["journal"]["changes"][-1]["may_rewarm"]
    (tmp_path / "recipe.json").write_text(json.dumps(stored))

    rates, _ = applied_rates(long, tmp_path)

    assert rates == pytest.approx([1e-3 * cosine(step, 7) for step in range(3, 7)])
