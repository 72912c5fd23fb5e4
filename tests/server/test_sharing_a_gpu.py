"""Where a swap is encoded when the run holds an accelerator.

The daemon runs in this process and is told that it has GPUs. Its jobs are real, and run on the CPU.
"""

import asyncio
from functools import partial

import pytest

from tests.support.in_process import ADMIN, PretendGpus, boot
from tunerd_proto.internal.stored_pb2 import OperationRecord
from tunerd_proto.v1 import service_pb2 as api
from tunerd_proto.v1.run_pb2 import OPERATION_STATE_SUCCEEDED, RUN_STATE_QUEUED
from tunerd_server.store.database import Store


@pytest.mark.parametrize(
    ("count", "has_room", "encodings", "attempts"),
    [
        pytest.param(2, False, ["cuda:0", "cuda:1"], 1, id="spare"),
        pytest.param(1, True, ["cuda:0", "cuda:0 shared"], 1, id="beside"),
        pytest.param(1, False, ["cuda:0", "cuda:0 shared", "cuda:0", "cuda:0"], 2, id="lent"),
    ],
)
@pytest.mark.slow
def test_a_swap_takes_a_spare_gpu_else_room_on_its_own_else_a_loan(
    count, has_room, encodings, attempts, launcher, make_spec, other_images, tmp_path
):
    gpus = PretendGpus(launcher, count, has_room)

    async def scenario():
        runs = boot(tmp_path, gpus)[0].workspaces["admin"]
        spec = make_spec("device=cuda", "precision=fp32", "steps=1000000")
        for run_id in ("run", "next")[: 3 - count]:
            await runs.once(
                "create",
                run_id,
                "",
                partial(runs.create, api.CreateRunRequest(spec=spec, run_id=run_id, priority=int(run_id == "next"))),
            )
            await runs.supervisor("run").ledger.until(lambda: runs.supervisor("run").run.device)
        supervisor = runs.supervisor("run")
        await supervisor.ledger.until(lambda: supervisor.run.step >= 2)
        request = api.SwapDatasetsRequest(datasets=[{"path": str(other_images)}])
        await runs.once("swap", "run", "swap", supervisor.swap, OperationRecord(swap=request))
        await supervisor.ledger.until(lambda: runs.operation("swap").state >= OPERATION_STATE_SUCCEEDED)
        await runs.stop(0)
        return supervisor.run

    run, store = asyncio.run(scenario()), Store(tmp_path / "tunerd.db")

    assert (gpus.encodings, run.attempt, run.dataset_revision) == (encodings, attempts, 2)
    events = store.events("run", 0, 10**6)
    assert sum(event.notice.startswith("Lending cuda:0") for event in events) == attempts - 1
    steps = [event.step for event in events if event.HasField("step_done")]
    assert steps == list(range(1, len(steps) + 1))
    if count == 1:
        assert (store.run("next").run.state, store.run("next").run.attempt) == (RUN_STATE_QUEUED, 0)


@pytest.mark.parametrize("has_room", [True, False], ids=["beside", "lent"])
@pytest.mark.full
def test_a_run_and_its_swap_encode_on_all_of_its_gpus(has_room, launcher, make_spec, other_images, tmp_path):
    gpus = PretendGpus(launcher, 3, has_room)

    async def scenario():
        runs = boot(tmp_path, gpus)[0].workspaces["admin"]
        spec = make_spec("device=cuda", "precision=fp32", "steps=1000000", "processes=3", "batch_size=3")
        await runs.once("create", "run", "", partial(runs.create, api.CreateRunRequest(spec=spec, run_id="run")))
        supervisor = runs.supervisor("run")
        await supervisor.ledger.until(lambda: supervisor.run.step)
        request = api.SwapDatasetsRequest(datasets=[{"path": str(other_images)}])
        await runs.once("swap", "run", "swap", supervisor.swap, OperationRecord(swap=request))
        await supervisor.ledger.until(lambda: runs.operation("swap").state >= OPERATION_STATE_SUCCEEDED)
        await runs.stop(0)
        return supervisor.run

    run, cards = asyncio.run(scenario()), ["cuda:0", "cuda:1", "cuda:2"]

    assert (run.dataset_revision, run.attempt) == (2, 1 if has_room else 2)
    assert sorted(each for each in gpus.encodings if "shared" not in each) == sorted(cards * (1 if has_room else 3))
    if has_room:
        assert sorted(gpus.encodings[3:]) == [f"{card} shared" for card in cards]


def test_two_gpus_train_two_runs_at_once(launcher, make_spec, tmp_path):
    async def scenario():
        runs = boot(tmp_path, PretendGpus(launcher, 2, True))[0].workspaces["admin"]
        spec = make_spec("device=cuda", "steps=1000000")
        for run_id in "abc":
            await runs.once("create", run_id, "", partial(runs.create, api.CreateRunRequest(spec=spec, run_id=run_id)))
        for supervisor in map(runs.supervisor, "ab"):
            await supervisor.ledger.until(lambda run=supervisor.run: run.step)
        devices = [runs.supervisor(run_id).run.device for run_id in "abc"]
        await runs.stop(0)
        return devices

    assert asyncio.run(scenario()) == ["cuda:0", "cuda:1", ""]


@pytest.mark.slow
def test_a_run_that_preempts_lends_the_gpu_to_its_own_waiting_swap(launcher, make_spec, other_images, tmp_path):
    async def scenario():
        daemon, service = boot(tmp_path, PretendGpus(launcher, 1, True))
        runs = daemon.workspaces["admin"]
        await service.CreateRun(
            api.CreateRunRequest(spec=make_spec("device=cuda", "steps=1000000"), run_id="low"), ADMIN
        )
        await service.WaitRun(api.WaitRunRequest(run_id="low", step=1), ADMIN)
        await service.CreateRun(api.CreateRunRequest(spec=make_spec("device=cuda"), run_id="urgent"), ADMIN)
        swap = api.SwapDatasetsRequest(run_id="urgent", datasets=[{"path": str(other_images)}], at_step=3)
        await service.SwapDatasets(swap, ADMIN)
        while len(daemon.host.devices._claims) < 3:  # The swap's own.
            await daemon.host.devices._changed.wait()
        await service.SetPriority(api.SetPriorityRequest(run_id="urgent", priority=1, preempt=True), ADMIN)
        ended = await asyncio.wait_for(service.WaitRun(api.WaitRunRequest(run_id="urgent"), ADMIN), 120)
        await runs.stop(0)
        return ended

    ended = asyncio.run(scenario())

    assert (ended.step, ended.dataset_revision, list(ended.problems)) == (4, 2, [])
