import math
import time
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunerd_proto.v1 import Device, Machine, Run
from tunerd_server.jobs import shares
from tunerd_server.jobs.claims import Claim
from tunerd_server.jobs.devices import DevicePool
from tunerd_server.runs.queue_place import queue_place
from tunerd_server.tenants.tenant import Tenant

ADMIN, RED, BLUE = Tenant(), Tenant("red"), Tenant("blue")


class Cards:
    """A pool, with claims that are known by their runs' ids. An evicted run keeps its devices until it leaves."""

    def __init__(self, count):
        self.pool, self.claims, self.evicted, self._uses = DevicePool(), {}, {}, {}
        cards = [Device(id=f"cuda:{number}", kind="cuda") for number in range(count)]
        self.pool.add(Machine(devices=[*cards, Device(id="cpu", kind="cpu")]))

    def join(self, name, tenant=ADMIN, gpus=1, seconds=0, kind="cuda", **fields):
        run = Run(id=name, tenant=tenant.name, total_steps=seconds, last_step={"seconds": bool(seconds)}, **fields)
        self.claims[name] = Claim(kind, tenant, run, len(self.claims), gpus, self._evict)
        self._uses[name] = ExitStack()
        self._uses[name].enter_context(self.pool.use(self.claims[name]))

    def leave(self, name):
        self._uses.pop(name).close()

    def running(self):
        return {claim.run.id: len(claim.devices) for claim in self.pool.holders()}

    def _evict(self, claim, why):
        self.evicted[claim.run.id] = why


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def test_a_run_of_several_processes_gets_its_gpus_together_and_is_not_overtaken():
    cards = Cards(3)
    for name, gpus in (("first", 2), ("large", 3), ("small", 1)):
        cards.join(name, gpus=gpus)
    cards.join("on-cpu", gpus=2, kind="cpu")
    assert cards.running() == {"first": 2, "on-cpu": 1}

    cards.leave("first")

    assert cards.running() == {"large": 3, "on-cpu": 1}


def test_tenants_of_equal_priority_get_equal_time_however_many_runs_each_has_queued(clock):
    cards, used = Cards(1), {"red": 0, "blue": 0}
    for tenant, seconds in ((RED, 300), (BLUE, 100)):
        for number in range(50):
            cards.join(f"{tenant.name}-{number}", tenant, seconds=seconds)

    for _ in range(40):
        (claim,) = cards.pool.holders()
        clock[0] += claim.run.total_steps
        used[claim.tenant.name] += claim.run.total_steps
        cards.leave(claim.run.id)

    assert abs(used["red"] - used["blue"]) <= 300


def test_a_freed_device_goes_to_the_higher_priority_and_then_to_the_tenant_with_fewer():
    cards = Cards(2)
    for name in ("red-1", "red-2", "red-3"):
        cards.join(name, RED)
    cards.join("blue", BLUE)
    cards.join("red-urgent", RED, priority=1)

    cards.leave("red-1")
    assert set(cards.running()) == {"red-2", "red-urgent"}
    cards.leave("red-2")
    assert set(cards.running()) == {"red-urgent", "blue"}


def test_a_tenant_at_its_limit_keeps_no_other_waiting_and_is_told_why():
    cards, limited = Cards(4), Tenant("red", max_devices=2)
    for name in ("a", "b", "c"):
        cards.join(name, limited, priority=9)
    cards.join("other", BLUE)

    assert set(cards.running()) == {"a", "b", "other"}
    assert "uses 2 of the 2 devices" in queue_place(cards.claims["c"], cards.pool).reason


@pytest.mark.parametrize(
    ("tenant", "gpus", "priority", "evicted"),
    [
        (ADMIN, 1, 5, {"new"}),
        (ADMIN, 2, 5, {"new", "old"}),
        (ADMIN, 3, 5, {"wide", "new"}),
        (ADMIN, 4, 5, {"new", "old", "wide"}),
        (ADMIN, 3, 1, set()),  # Pausing the two of lower priority would not be enough.
        (ADMIN, 1, 0, set()),
        (RED, 1, 5, {"old"}),
        (RED, 2, 5, set()),
        (Tenant("red", may_preempt=True), 1, 5, {"new"}),
        (Tenant("red", may_preempt=True, max_devices=1), 1, 5, {"old"}),
    ],
)
def test_an_urgent_run_pauses_no_more_than_it_needs_and_may_and_then_gets_those_devices(
    tenant, gpus, priority, evicted
):
    cards = Cards(4)
    cards.join("old", RED)
    cards.join("wide", BLUE, gpus=2, priority=1)
    cards.join("new", BLUE)
    cards.join("earlier", Tenant("green"), priority=priority)

    cards.join("urgent", tenant, gpus=gpus, priority=priority, preempt=True)

    assert set(cards.evicted) == evicted
    for name in evicted:
        cards.leave(name)
    assert (set(cards.evicted), "urgent" in cards.running()) == (evicted, bool(evicted))
    assert not any(
        "urgent" in why for name, why in cards.evicted.items() if cards.claims[name].tenant.name != tenant.name
    )


def test_a_run_does_not_preempt_while_a_more_important_one_waits():
    cards = Cards(1)
    cards.join("running")
    cards.join("important", priority=9)
    cards.join("urgent", priority=5, preempt=True)
    assert not cards.evicted

    cards.leave("important")

    assert set(cards.evicted) == {"running"}


runs = st.tuples(st.sampled_from([RED, BLUE, Tenant("green", max_devices=2)]), st.integers(1, 2), st.integers(0, 1))


@settings(max_examples=60)
@given(st.lists(runs, min_size=4, max_size=12))
def test_the_forecast_is_what_then_happens(queue):
    with pytest.MonkeyPatch.context() as patch:
        now = [0.0]
        patch.setattr(time, "monotonic", lambda: now[0])
        patch.setattr(shares, "HALF_LIFE_SECONDS", math.inf)
        cards, started = Cards(3), {}
        for number, (tenant, gpus, priority) in enumerate(queue):  # No two sets of runs take equally long.
            cards.join(str(number), tenant, gpus, seconds=2**number, priority=priority)
        waiting = [name for name in cards.claims if name not in cards.running()]
        predicted = {name: cards.pool.place_of(cards.claims[name]) for name in waiting}

        while running := cards.running():
            started |= {name: now[0] for name in running if name not in started}
            now[0], ended = min((started[name] + 2 ** int(name), name) for name in running)
            cards.leave(ended)

    assert {name: wait for name, (_, wait) in predicted.items()} == {name: started[name] for name in waiting}
    assert sorted(place for place, _ in predicted.values()) == list(range(1, len(waiting) + 1))


def test_no_wait_is_given_behind_a_run_whose_end_is_unknown_but_a_time_limit_bounds_it():
    for tenant, wait in ((RED, math.inf), (Tenant("red", max_run_time=60), pytest.approx(60, abs=1))):
        cards = Cards(1)
        cards.join("endless", tenant)
        cards.join("next", BLUE)

        assert cards.pool.place_of(cards.claims["next"]) == (1, wait)
        assert "endless" not in queue_place(cards.claims["next"], cards.pool).reason


def test_a_run_does_not_preempt_behind_its_own_tenants_run_that_is_over_the_limit():
    cards, limited = Cards(2), Tenant("red", max_devices=2, may_preempt=True)
    cards.join("own", limited, priority=9)
    cards.join("other", BLUE)
    cards.join("wide", limited, gpus=2, priority=10)

    cards.join("urgent", limited, priority=5, preempt=True)

    assert not cards.evicted


def test_each_urgent_run_pauses_one_run_however_slowly_and_in_whatever_order_they_are_saved():
    cards = Cards(3)
    for name in ("a", "b", "c"):
        cards.join(name, BLUE)
    cards.join("first", RED, priority=1, preempt=True, preempt_by_admin=True)
    cards.join("second", priority=2, preempt=True)
    assert list(cards.evicted) == ["c", "b"]

    cards.leave("c")
    cards.leave("b")

    assert (list(cards.evicted), set(cards.running())) == (["c", "b"], {"a", "first", "second"})


def test_a_run_is_evicted_at_its_time_limit_unless_it_has_done_its_last_step(clock):
    cards, limited = Cards(2), Tenant("red", max_run_time=60)
    cards.join("finishing", limited, seconds=5, step=5)
    cards.join("training", limited, seconds=5, step=4)
    clock[0] += 59
    cards.pool.tick()
    assert not cards.evicted

    clock[0] += 1
    cards.pool.tick()

    assert list(cards.evicted) == ["training"]
