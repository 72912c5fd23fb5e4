"""Rewarms, the text encoders' rate and the schedule-free optimizer, through a daemon's updates and forks."""

import math

import pytest

from tests.support.daemon import events_of
from tunerd import RefusedError, load_spec


def test_a_longer_fork_rewarms_as_an_update_does_and_its_own_fork_goes_on_exactly(daemon, make_spec):
    settings = ("optimizer.name=adamw-schedule-free", "optimizer.schedule=cosine", "checkpoint={every: 2, keep: 9}")
    longer = ["steps=10", "optimizer.rewarm_steps=3"]
    parent = daemon.client.start(make_spec(*settings, "steps=5"))
    updated = daemon.client.start(make_spec(*settings, "steps=5"), paused=True)
    updated.update(longer, at_step=4).wait(applied=False)
    updated.resume()
    parent.wait()

    (fork := daemon.client.start(load_spec(parent.written_spec(4), longer), origin=(parent.id, 4))).wait()
    midway = daemon.client.start(fork.written_spec(6), origin=(fork.id, 6))

    assert daemon.weights(midway) == daemon.weights(fork) == daemon.weights(updated)
    last, stretched = (1e-3 * (1 + math.cos(math.pi * done)) / 2 for done in (3 / 5, 4 / 10))
    assert events_of(fork, "step_done")[0].step_done.learning_rate == pytest.approx(last + (stretched - last) / 4)
    told = [
        sum(f"from {last:.2e} to {stretched:.2e}" in event.message for event in events_of(run, "notice"))
        for run in (fork, updated, midway)
    ]
    assert told == [1, 1, 0]


@pytest.mark.parametrize(
    "settings", [[], ["lora.text_encoders=true", "optimizer={name: prodigy, learning_rate: 1}"]], ids=str
)
def test_an_update_of_a_text_rate_that_the_run_cannot_have_is_refused(settings, daemon, make_spec):
    run = daemon.client.start(make_spec(*settings, family="sd"), paused=True)

    with pytest.raises(RefusedError, match=r"Leave out lora\.text_learning_rate"):
        run.update({"lora.text_learning_rate": 1})
