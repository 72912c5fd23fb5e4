"""Random requests, retries, kills and restarts against the real service, its database and its jobs."""

import asyncio
import itertools
import json
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support.in_process import ADMIN, boot
from tunerd_proto.names import qualified
from tunerd_proto.text import state_name
from tunerd_proto.v1 import service_pb2 as api
from tunerd_proto.v1.run_pb2 import OPERATION_STATE_SCHEDULED, OPERATION_STATE_SUCCEEDED
from tunerd_server.api.callers import Caller
from tunerd_server.tenants.tenant import Tenant
from tunerd_trainer.problems import ProblemError

AFTER = {
    None: "QUEUED PAUSED",
    "QUEUED": "QUEUED PREPARING PAUSED CANCELLED",
    "PREPARING": "QUEUED PREPARING RUNNING PAUSED FAILED CANCELLED",
    "RUNNING": "QUEUED PREPARING PAUSED SUCCEEDED FAILED CANCELLED",
    "PAUSED": "QUEUED RUNNING CANCELLED",
    "FAILED": "QUEUED",
    "SUCCEEDED": "",
    "CANCELLED": "",
}
EXPECTED_REFUSALS = {"WRONG_STATE", "STEP_PASSED", "NO_CHECKPOINT", "RUN_NOT_FOUND", "RUN_EXISTS", "RUN_PINNED"}
EXPECTED_REFUSALS |= {"QUEUE_FULL"}
# Only red may pre-empt another tenant's runs. Blue may have one run that has not ended.
TENANTS = (
    Tenant("red", Path("unread"), allow_paths=("/",), may_preempt=True),
    Tenant("blue", Path("unread"), allow_paths=("/",), max_queue=1),
)
ACTIONS = {"CreateRun", "PauseRun", "ResumeRun", "CancelRun", "SwapDatasets", "UpdateRun", "SetPriority", "PinRun"}

run_ids = st.sampled_from(["a", "a", "red:a", "red:a", "blue:a", "blue:b"])
steps_ahead = st.none() | st.integers(-2, 8)
priorities = st.integers(0, 2)


def split(run_id):
    tenant, _, own_id = run_id.rpartition(":")
    return tenant or "admin", own_id


class Machine(RuleBasedStateMachine):
    """Runs are known by the admin's names for them. Each request is sent by the run's own tenant."""

    def __init__(self, launcher, spec, other_images, cache, seen):
        super().__init__()
        self.launcher, self.spec, self.other_images, self.seen = launcher, spec, other_images, seen
        self.folder, self.loop = Path(tempfile.mkdtemp()), asyncio.new_event_loop()
        (self.folder / "cache").symlink_to(cache)
        self.numbers, self.acknowledged, self.is_drained = itertools.count(), [], False
        self.wait(self.boot())

    def wait(self, coroutine):
        return self.loop.run_until_complete(asyncio.wait_for(coroutine, 120))

    async def boot(self):
        self.daemon, self.service = boot(self.folder, self.launcher, *TENANTS)

    async def crash(self):
        """Nothing that the daemon writes from here on is kept."""
        stores = {name: workspace.store for name, workspace in self.daemon.workspaces.items()}
        kept = {name: store._db.serialize() for name, store in stores.items()}
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        self.daemon.host.audit.close()
        for name, store in stores.items():
            store.close()
            self.daemon.host.state.database(name).write_bytes(kept[name])

    def store(self, run_id):
        return self.daemon.workspaces[split(run_id)[0]].store

    def record(self, run_id):
        return self.store(run_id).run(split(run_id)[1])

    def events(self, run_id):
        return self.store(run_id).events(split(run_id)[1], 0, 10**6)

    def call(self, run_id, method, request):
        return self.wait(getattr(self.service, method)(request, Caller(split(run_id)[0])))

    def send(self, method, run_id, **fields):
        request_id = f"request-{next(self.numbers)}"
        request = getattr(api, f"{method}Request")(request_id=request_id, run_id=split(run_id)[1], **fields)
        try:
            self.call(run_id, method, request)
        except ProblemError as error:
            assert error.problems[0].code in EXPECTED_REFUSALS, error  # noqa: PT017
            assert not self.store(run_id).operation(request_id)
            return False
        self.acknowledged.append((method, run_id, request))
        return True

    def runs(self):
        """Lets no time pass, so that all are from one moment."""
        workspaces = self.daemon.workspaces.items()
        return {
            qualified(name, record.run.id): record.run for name, each in workspaces for _, record in each.store.runs()
        }

    def at_step(self, run_id, ahead):
        record = self.record(run_id)
        return None if ahead is None or not record else max(0, record.run.step + ahead)

    @initialize()
    def begin(self):
        self.create("a", paused=False, priority=0, preempt=False)

    @rule(run_id=run_ids, paused=st.booleans(), priority=priorities, preempt=st.booleans())
    def create(self, run_id, paused, priority, preempt):
        self.send("CreateRun", run_id=run_id, spec=self.spec, paused=paused, priority=priority, preempt=preempt)

    @rule(run_id=run_ids, priority=priorities, preempt=st.booleans())
    def set_priority(self, run_id, priority, preempt):
        self.send("SetPriority", run_id=run_id, priority=priority, preempt=preempt)

    @rule(run_id=st.sampled_from(["a", "red:a"]))
    def make_urgent(self, run_id):
        """An urgent run gets the device, whatever holds it."""
        others = [run.priority for name, run in self.runs().items() if name != run_id]
        urgent = {"priority": max(others, default=0) + 1, "preempt": True}
        if not self.send("CreateRun", run_id=run_id, spec=self.spec, **urgent):
            self.send("SetPriority", run_id=run_id, **urgent)
        if not self.is_drained:
            ledger = self.daemon.workspaces[split(run_id)[0]].supervisor("a").ledger
            self.wait(ledger.until(lambda: state_name(ledger.run.state) != "QUEUED"))

    @rule(run_id=run_ids, unpin=st.booleans())
    def pin(self, run_id, unpin):
        self.send("PinRun", run_id=run_id, unpin=unpin)

    @rule(choice=st.integers(0, 2))
    def drain_or_undo(self, choice):
        self.is_drained = not self.is_drained and choice == 0
        self.wait(self.service.Drain(api.DrainRequest(undo=not self.is_drained), ADMIN))
        self.seen["drains"] += self.is_drained

    @rule(run_id=run_ids, method=st.sampled_from(["CancelRun", "DeleteRun", "PauseRun", "SetPriority", "PinRun"]))
    def reach_for_anothers_run(self, run_id, method):
        stranger = Caller("red" if run_id.startswith("blue") else "blue")
        request = getattr(api, f"{method}Request")(run_id=":".join(split(run_id)))
        with pytest.raises(ProblemError, match="There is no run named"):
            self.wait(getattr(self.service, method)(request, stranger))

    @rule(run_id=run_ids, hold=st.booleans())
    def pause(self, run_id, hold):
        self.send("PauseRun", run_id=run_id, hold=hold)

    @rule(run_id=run_ids, method=st.sampled_from(["ResumeRun"] * 4 + ["CheckpointRun", "ExportRun", "CancelRun"]))
    def command(self, run_id, method):
        self.send(method, run_id=run_id)

    @rule(run_id=run_ids)
    def validate(self, run_id):
        self.send("ValidateRun", run_id=run_id, prompts=["a fox"])

    @rule(run_id=run_ids)
    def delete(self, run_id):
        was_pinned = (record := self.record(run_id)) and record.run.pinned
        if self.send("DeleteRun", run_id=run_id):
            assert not was_pinned
            self.acknowledged = [each for each in self.acknowledged if each[1] != run_id]

    @rule(run_id=run_ids, ahead=steps_ahead)
    def swap(self, run_id, ahead):
        self.send(
            "SwapDatasets",
            run_id=run_id,
            datasets=[{"path": str(self.other_images)}],
            at_step=self.at_step(run_id, ahead),
        )

    @rule(run_id=run_ids, ahead=steps_ahead)
    def update(self, run_id, ahead):
        rate = {"optimizer": {"learning_rate": 1e-3 / (2 + next(self.numbers))}}
        self.send(
            "UpdateRun",
            run_id=run_id,
            spec=rate,
            update_mask={"paths": ["optimizer.learning_rate"]},
            at_step=self.at_step(run_id, ahead),
        )

    @precondition(lambda self: self.acknowledged)
    @rule(choice=st.integers(0, 99))
    def retry(self, choice):
        method, run_id, request = self.acknowledged[choice % len(self.acknowledged)]
        count = "SELECT count(*) FROM operations"
        before = self.store(run_id)._db.execute(count).fetchone()
        self.call(run_id, method, request)
        assert self.store(run_id)._db.execute(count).fetchone() == before

    @rule(steps=st.integers(1, 6))
    def let_it_train(self, steps):
        for run in [run for run in self.runs().values() if run.device]:
            ledger = self.daemon.workspaces[run.tenant].supervisor(run.id).ledger
            goal, now = run.step + steps, ledger.run
            self.wait(
                ledger.until(
                    lambda now=now, goal=goal: now.step >= goal or state_name(now.state) not in ("PREPARING", "RUNNING")
                )
            )

    @rule()
    def kill_the_jobs(self):
        for job in psutil.Process(self.launcher._zygote.pid).children():
            with suppress(psutil.NoSuchProcess):
                if job.name() == "tunerd-train":
                    job.kill()

    @rule(gracefully=st.booleans())
    def restart(self, gracefully):
        if gracefully:
            self.wait(self.daemon.stop(20))
        self.loop.run_until_complete(self.crash())
        self.wait(self.boot())

    @invariant()
    def states_follow_legally_and_events_have_no_gap(self):
        assert sum(bool(run.device) for run in self.runs().values()) <= (0 if self.is_drained else 1)
        for run_id, run in self.runs().items():
            events = self.events(run_id)
            states = [None, *(state_name(event.state) for event in events if event.HasField("state"))]
            assert all(after in AFTER[before].split() for before, after in itertools.pairwise(states)), states
            assert [event.sequence for event in events] == list(range(1, run.last_sequence + 1))

    @invariant()
    def no_command_is_lost_or_doubled(self):
        assert all(self.store(run_id).operation(request.request_id) for _, run_id, request in self.acknowledged)
        for run_id, run in self.runs().items():
            sent = [(method, request) for method, name, request in self.acknowledged if name == run_id]
            asked = [request.request_id for method, request in sent if method in ("SwapDatasets", "UpdateRun")]
            journal = [
                change.operation_id
                for change in self.record(run_id).recipe.journal.changes
                if change.operation_id and not change.reserved
            ]
            ready = [
                each.operation_id
                for each in run.changes
                if each.state in (OPERATION_STATE_SCHEDULED, OPERATION_STATE_SUCCEEDED)
            ]
            assert [change.operation_id for change in run.changes] == asked
            assert set(ready) <= set(journal)
            assert len(journal) == len(set(journal))
            assert [each.principal for each in run.actions] == [run.tenant] * sum(each in ACTIONS for each, _ in sent)
            assert run.priority == [request.priority for _, request in sent if hasattr(request, "priority")][-1]

    @invariant()
    def each_tenant_sees_only_its_runs_and_keeps_to_its_limit(self):
        for tenant in TENANTS:
            listed = self.wait(self.service.ListRuns(api.ListRunsRequest(), Caller(tenant.name))).runs
            own = {name for _, name, _ in self.acknowledged if name.startswith(tenant.name)}
            assert {qualified(tenant.name, run.id) for run in listed} == own
            assert sum(not run.HasField("end_time") for run in listed) <= tenant.max_queue

    def teardown(self):
        try:
            self.wait(self.service.Drain(api.DrainRequest(undo=True), ADMIN))
            self.every_operation_ends_and_every_step_had_its_rate()
            self.nobody_preempted_beyond_its_right()
        finally:
            self.loop.run_until_complete(self.crash())
            self.loop.close()
            shutil.rmtree(self.folder)

    def every_operation_ends_and_every_step_had_its_rate(self):
        for run_id in self.runs():
            self.send("PauseRun", run_id=run_id)
        for _, run_id, request in self.acknowledged:
            wait = api.WaitOperationRequest(operation_id=request.request_id, state=OPERATION_STATE_SCHEDULED)
            assert "INTERNAL" not in [each.code for each in self.call(run_id, "WaitOperation", wait).problems]
        for run_id in self.runs():
            journal = {change.operation_id: change.step for change in self.record(run_id).recipe.journal.changes}
            updates = [
                (journal[request.request_id], order, request.spec.optimizer.learning_rate)
                for order, (method, _, request) in enumerate(self.acknowledged)
                if method == "UpdateRun" and request.request_id in journal
            ]
            for event in self.events(run_id):
                if event.HasField("step_done"):
                    assert (
                        event.step_done.learning_rate
                        == max([(0, -1, 1e-3), *(each for each in updates if each[0] < event.step)])[2]
                    )

    def nobody_preempted_beyond_its_right(self):
        entries = map(json.loads, (self.folder / "audit" / "changes.jsonl").read_text().splitlines())
        for entry in (entry for entry in entries if entry["action"] == "preempt"):
            assert not entry["detail"].startswith("for blue:")
            self.seen["pre-emptions"] += 1


@pytest.mark.slow
def test_no_illegal_state_and_no_lost_or_doubled_command(launcher, make_spec, other_images, tmp_path):
    spec, seen = make_spec("steps=1000000", "checkpoint.every=5"), Counter()
    bounds = settings(
        max_examples=20, stateful_step_count=40, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )

    run_state_machine_as_test(lambda: Machine(launcher, spec, other_images, tmp_path, seen), settings=bounds)

    assert min(seen["pre-emptions"], seen["drains"]) > 0
