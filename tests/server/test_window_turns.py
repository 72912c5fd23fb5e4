"""Windows on GPUs that the daemon is told it has, and faults at chosen moments. The daemon runs in this process."""

import asyncio

import pytest

from tests.support.in_process import ADMIN, PretendGpus, boot
from tests.support.shards import size_of, write_shards
from tunerd_proto.v1 import RUN_STATE_PAUSED, RUN_STATE_RUNNING, RUN_STATE_SUCCEEDED
from tunerd_proto.v1 import service_pb2 as api
from tunerd_server.jobs.launcher import Launcher
from tunerd_server.runs import jobs
from tunerd_server.runs.cache_manager import CacheManager
from tunerd_server.store.database import Store

pytestmark = pytest.mark.slow


@pytest.fixture
def streamed(make_spec):
    def make(path, *overrides):
        settings = (f"datasets[0].path={path}", "datasets[0].stream=true", "datasets[0].shard_group=1")
        return make_spec("device=cuda", "precision=fp32", *settings, *overrides)

    return make


@pytest.fixture
def s3_launcher(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    launcher = Launcher(stall_seconds=600)
    yield launcher
    launcher.close()


def train(folder, gpus, specs, limit=None, meanwhile=None):
    """Runs each of `specs`, by its id, to its end. `meanwhile` gets the service and the first run's ledger."""

    async def scenario():
        daemon, service = boot(folder, gpus)
        if limit:
            CacheManager(daemon, limit)
        for run_id, spec in specs.items():
            await service.CreateRun(api.CreateRunRequest(spec=spec, run_id=run_id), ADMIN)
        if meanwhile:
            await meanwhile(service, daemon.workspaces["admin"].supervisor(next(iter(specs))).ledger)
        ended = [await service.WaitRun(api.WaitRunRequest(run_id=run_id), ADMIN) for run_id in specs]
        await daemon.workspaces["admin"].stop(0)
        return ended

    folder.mkdir(exist_ok=True)
    ended = asyncio.run(asyncio.wait_for(scenario(), 240))
    assert [(run.state, run.attempt) for run in ended] == [(RUN_STATE_SUCCEEDED, 1)] * len(specs)
    return Store(folder / "tunerd.db").events(next(iter(specs)), 0, 10**6)


def test_a_window_is_encoded_on_a_spare_gpu_else_beside_training_else_in_turns(launcher, streamed, tmp_path):
    spec = streamed(write_shards(tmp_path / "data", [20] * 30), "batch_size=8", "steps=60")

    def on(name, count, has_room, limit):
        events = train(tmp_path / name, gpus := PretendGpus(launcher, count, has_room), {"run": spec}, limit)
        assert [event.step for event in events if event.HasField("step_done")] == list(range(1, 61))
        assert size_of(tmp_path / name / "cache") <= limit
        weights = (tmp_path / name / "runs/run/checkpoints/step-000060/weights.safetensors").read_bytes()
        return set(gpus.encodings[2:]), sum(event.state == RUN_STATE_RUNNING for event in events), weights

    spare, beside, turns = on("spare", 2, False, 10**9), on("beside", 1, True, 10**9), on("turns", 1, False, 10**6)

    assert spare == ({"cuda:1"}, 1, turns[2])
    assert beside == ({"cuda:0 shared"}, 1, turns[2])
    assert turns[0] == {"cuda:0 shared", "cuda:0"}
    assert 4 < turns[1] < 10


def test_two_runs_at_the_least_bound_do_not_wait_for_each_others_shards(s3, s3_launcher, streamed, tmp_path):
    path = f"s3://{s3.bucket(write_shards(tmp_path / 'data', [9] * 6, padding=2_000_000))}/data"
    specs = {name: streamed(path, "steps=12", f"seed={seed}") for seed, name in enumerate("ab")}

    train(tmp_path / "state", PretendGpus(s3_launcher, 2, True), specs, limit=7_000_000)


def test_a_window_that_failed_ahead_of_its_time_is_tried_again(s3, s3_launcher, streamed, monkeypatch, tmp_path):
    monkeypatch.setattr(jobs, "MAX_OUTAGE_TRIES", 1)
    spec = streamed(f"s3://{s3.bucket(write_shards(tmp_path / 'data', [256] * 5))}/data", "batch_size=64", "steps=6")

    async def outage(service, ledger):
        await service.PauseRun(api.PauseRunRequest(run_id="run", hold=True, at_step=1), ADMIN)
        await ledger.until(lambda: ledger.run.progress.phase == "encode images")
        s3.fault = lambda method, path: 503
        await ledger.until(lambda: "If it is still so" in ledger.run.last_warning.warning.fix)
        s3.fault = lambda method, path: None
        await ledger.until(lambda: ledger.run.state == RUN_STATE_PAUSED)
        await service.ResumeRun(api.ResumeRunRequest(run_id="run"), ADMIN)

    train(tmp_path / "state", PretendGpus(s3_launcher, 1, True), {"run": spec}, meanwhile=outage)
