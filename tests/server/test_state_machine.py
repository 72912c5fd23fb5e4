"""Random requests, retries, kills and restarts against the real service, its database and its jobs."""

import asyncio
import itertools
import shutil
import tempfile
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

from tunerd_proto.text import state_name
from tunerd_proto.v1 import service_pb2 as api
from tunerd_proto.v1.run_pb2 import OPERATION_STATE_SCHEDULED, OPERATION_STATE_SUCCEEDED
from tunerd_server.api.service import Service
from tunerd_server.runs.cache_manager import CacheManager
from tunerd_server.runs.daemon import Daemon
from tunerd_server.runs.resources import Resources
from tunerd_server.store.database import Store
from tunerd_server.telemetry.metrics import Metrics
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
EXPECTED_REFUSALS = {"WRONG_STATE", "STEP_PASSED", "NO_CHECKPOINT", "RUN_NOT_FOUND", "RUN_EXISTS"}

run_ids = st.sampled_from("ab")
steps_ahead = st.none() | st.integers(-2, 8)


class Machine(RuleBasedStateMachine):
    def __init__(self, launcher, spec, other_images, cache):
        super().__init__()
        self.launcher, self.spec, self.other_images = launcher, spec, other_images
        self.folder, self.loop = Path(tempfile.mkdtemp()), asyncio.new_event_loop()
        (self.folder / "cache").symlink_to(cache)
        self.numbers, self.acknowledged = itertools.count(), []
        self.wait(self.boot())

    def wait(self, coroutine):
        return self.loop.run_until_complete(asyncio.wait_for(coroutine, 120))

    async def boot(self):
        self.store = Store(self.folder / "db")
        self.daemon = Daemon(Resources(self.folder, self.store, self.launcher, Metrics()))
        self.service = Service(self.daemon, CacheManager(self.daemon.resources, None, 0))

    async def crash(self):
        """Nothing that the daemon writes from here on is kept."""
        kept = self.store._db.serialize()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.store.close()
        (self.folder / "db").write_bytes(kept)

    def send(self, method, **fields):
        request = getattr(api, f"{method}Request")(request_id=f"request-{next(self.numbers)}", **fields)
        try:
            self.wait(getattr(self.service, method)(request, None))
        except ProblemError as error:
            assert error.problems[0].code in EXPECTED_REFUSALS, error  # noqa: PT017
            assert not self.store.operation(request.request_id)
            return False
        self.acknowledged.append((method, request))
        return True

    def runs(self):
        return [record.run for _, record in self.store.runs(2**62, 9)]

    def at_step(self, run_id, ahead):
        record = self.store.run(run_id)
        return None if ahead is None or not record else max(0, record.run.step + ahead)

    @initialize()
    def begin(self):
        self.create("a", paused=False)

    @rule(run_id=run_ids, paused=st.booleans())
    def create(self, run_id, paused):
        self.send("CreateRun", run_id=run_id, spec=self.spec, paused=paused)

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
        if self.send("DeleteRun", run_id=run_id):
            self.acknowledged = [each for each in self.acknowledged if each[1].run_id != run_id]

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
        method, request = self.acknowledged[choice % len(self.acknowledged)]
        count = "SELECT count(*) FROM operations"
        before = self.store._db.execute(count).fetchone()
        self.wait(getattr(self.service, method)(request, None))
        assert self.store._db.execute(count).fetchone() == before

    @rule(steps=st.integers(1, 6))
    def let_it_train(self, steps):
        for run in [run for run in self.runs() if run.device]:
            ledger = self.daemon.supervisor(run.id).ledger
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
        assert sum(bool(run.device) for run in self.runs()) <= 1
        for run in self.runs():
            events = self.store.events(run.id, 0, 10**6)
            states = [None, *(state_name(event.state) for event in events if event.HasField("state"))]
            assert all(after in AFTER[before].split() for before, after in itertools.pairwise(states)), states
            assert [event.sequence for event in events] == list(range(1, run.last_sequence + 1))

    @invariant()
    def no_command_is_lost_or_doubled(self):
        assert all(self.store.operation(request.request_id) for _, request in self.acknowledged)
        for run in self.runs():
            asked = [
                request.request_id
                for method, request in self.acknowledged
                if request.run_id == run.id and method in ("SwapDatasets", "UpdateRun")
            ]
            journal = [
                change.operation_id
                for change in self.store.run(run.id).recipe.journal.changes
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

    def teardown(self):
        try:
            self.every_operation_ends_and_every_step_had_its_rate()
        finally:
            self.loop.run_until_complete(self.crash())
            self.loop.close()
            shutil.rmtree(self.folder)

    def every_operation_ends_and_every_step_had_its_rate(self):
        for run in self.runs():
            self.send("PauseRun", run_id=run.id)
        for _, request in self.acknowledged:
            wait = api.WaitOperationRequest(operation_id=request.request_id, state=OPERATION_STATE_SCHEDULED)
            assert "INTERNAL" not in [each.code for each in self.wait(self.service.WaitOperation(wait, None)).problems]
        for run in self.runs():
            journal = {change.operation_id: change.step for change in self.store.run(run.id).recipe.journal.changes}
            updates = [
                (journal[request.request_id], order, request.spec.optimizer.learning_rate)
                for order, (method, request) in enumerate(self.acknowledged)
                if method == "UpdateRun" and request.request_id in journal
            ]
            for event in self.store.events(run.id, 0, 10**6):
                if event.HasField("step_done"):
                    assert (
                        event.step_done.learning_rate
                        == max([(0, -1, 1e-3), *(each for each in updates if each[0] < event.step)])[2]
                    )


@pytest.mark.slow
def test_no_illegal_state_and_no_lost_or_doubled_command(launcher, make_spec, other_images, tmp_path):
    spec = make_spec("steps=1000000", "checkpoint.every=5")
    bounds = settings(
        max_examples=20, stateful_step_count=30, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )

    run_state_machine_as_test(lambda: Machine(launcher, spec, other_images, tmp_path), settings=bounds)
