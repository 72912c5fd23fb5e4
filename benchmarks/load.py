"""How the daemon answers with many watchers, with a long history, for the curves of a long run, and with many tenants.

python -m benchmarks.load
"""

import asyncio
import multiprocessing
import random
import statistics
import tempfile
import time
import urllib.request
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

import grpc

from tunerd_proto.internal.stored_pb2 import Recipe, RunRecord
from tunerd_proto.v1 import service_pb2 as api
from tunerd_proto.v1.run_pb2 import RUN_STATE_SUCCEEDED, Event
from tunerd_proto.v1.service_pb2_grpc import TunerServiceStub
from tunerd_server.store.database import Store

WATCHERS, RUNS, EVENTS_A_RUN, SECONDS = 100, 1000, 1000, 6
LONG_RUN_STEPS, TENANTS = 100_000, 20


def watch_and_scrape(address, metrics_url, run_id, after, token, ready):
    """In a process of its own. Each watcher has its own connection, and the first never reads."""

    async def watch(index):
        channel = grpc.aio.insecure_channel(address, options=[("grpc.use_local_subchannel_pool", 1)])
        call = TunerServiceStub(channel).WatchRun(
            api.WatchRunRequest(run_id=run_id, after_sequence=after if index else 0), metadata=headers.items()
        )
        await call.read()
        started.append(index)
        while index:
            await call.read()
        await asyncio.Event().wait()

    async def scrape():
        while True:
            await asyncio.to_thread(
                lambda: urllib.request.urlopen(urllib.request.Request(metrics_url, headers=headers)).read()
            )
            if len(started) == WATCHERS:
                ready.set()
            await asyncio.sleep(1)

    async def both():
        await asyncio.gather(scrape(), *map(watch, range(WATCHERS)))

    started, headers = [], {"authorization": f"Bearer {token}"}
    asyncio.run(both())


def latencies(call, seconds=SECONDS):
    """In milliseconds, at up to 50 calls a second."""
    times, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        started = time.perf_counter()
        call()
        times.append((time.perf_counter() - started) * 1000)
        time.sleep(0.02)
    return times


def summary(times):
    return f"median {statistics.median(times):.1f} ms, p99 {statistics.quantiles(times, n=100)[98]:.1f} ms"


def with_watchers(daemon, run, status, token=""):
    rates, times = {False: [], True: []}, {False: [], True: []}
    context = multiprocessing.get_context("spawn")
    for watched in (False, True) * 3:
        if watched:
            ready = context.Event()
            arguments = (daemon.address, daemon.metrics_url, run.id, run.status().last_sequence, token, ready)
            (watchers := context.Process(target=watch_and_scrape, args=arguments)).start()
            ready.wait()
        step, started = run.status().step, time.perf_counter()
        times[watched] += latencies(status)
        rates[watched].append((run.status().step - step) / (time.perf_counter() - started))
        if watched:
            watchers.kill()
    for watched, label in ((False, "no watcher"), (True, f"{WATCHERS} watchers and a scrape a second")):
        steps = ", ".join(f"{rate:.1f}" for rate in rates[watched])
        print(f"{label}: status {summary(times[watched])}; steps a second: {steps}")


def add_history(database, template):
    store = Store(database)
    event = Event(step_done=template.last_step, message="step 1000/1000  loss 0.1234  lr 1.00e-04")
    for number in range(RUNS):
        record = RunRecord(run=template, recipe=Recipe(spec=template.spec))
        record.run.id, record.run.state, record.run.last_sequence = f"old-{number}", RUN_STATE_SUCCEEDED, EVENTS_A_RUN
        with store.transaction(durable=False):
            store.put_run(record)
            for event.sequence in range(1, EVENTS_A_RUN + 1):
                store.add_event(record.run.id, event)
    record.run.id, record.run.step, record.run.last_sequence = "long", LONG_RUN_STEPS, LONG_RUN_STEPS
    with store.transaction(durable=False):
        store.put_run(record)
        for step in range(1, LONG_RUN_STEPS + 1):
            event.sequence, event.step, event.step_done.loss = step, step, 1 / step
            store.add_event("long", event)
    store.close()


def with_history(daemon, template, spec):
    daemon.stop()
    add_history(daemon.state / "tunerd.db", template)
    daemon.start()
    client, numbers = daemon.client, iter(range(RUNS))
    for _ in range(30):  # More than keep their series.
        client.start(spec, paused=True).cancel()
    assert len([client.run(run.id).status() for run in client.list()]) > RUNS
    with grpc.insecure_channel(daemon.address) as channel:
        page = latencies(lambda: TunerServiceStub(channel).ListRuns(api.ListRunsRequest()), 4)
    status = latencies(lambda: client.run(f"old-{next(numbers)}").status(), 4)
    print(
        f"{RUNS:,} ended runs, {RUNS * EVENTS_A_RUN:,} events: status {summary(status)}; a page of 100 {summary(page)}"
    )
    print_size(daemon)


def print_size(daemon):
    megabytes, series = daemon.process.memory_info().rss / 1e6, len(daemon.metrics())
    print(f"the daemon holds {megabytes:.0f} MB and exports {series:,} series")


def with_long_run(daemon):
    """Each round restarts the daemon, which then has to read all of the run's events."""
    from tests.support.daemon import live_page

    first, again = [], []
    for _ in range(5):
        daemon.stop()
        daemon.start()
        daemon.client.capabilities()  # Waits for the zygote's imports, which would take a core.
        with live_page(daemon) as url:
            for times in (first, again):
                started = time.perf_counter()
                page = urllib.request.urlopen(f"{url}run?run=long").read()
                times.append((time.perf_counter() - started) * 1000)
    assert b"<polyline" in page
    assert daemon.client.run("long").history().steps == LONG_RUN_STEPS
    found = (f"median {statistics.median(times):.0f} ms, at most {max(times):.0f} ms" for times in (first, again))
    print(f"the live page of a run of {LONG_RUN_STEPS:,} steps: at first {', then '.join(found)}")


def with_tenants(folder, spec):
    """One run trains, and the others are queued behind it. Each call asks, as its tenant, for a run drawn at random."""
    from tests.support.daemon import TeamDaemon, token_of

    keys = {"allow_paths": [spec.model.path, spec.datasets[0].path], "max_devices": 1, "max_disk": "1TB"}
    tenants, draw = {f"team-{number}": keys for number in range(TENANTS)}, random.Random(0)
    with closing(TeamDaemon(folder, tenants, "--cache-size=1TB", env={"OMP_NUM_THREADS": "1"})) as daemon:
        runs = [daemon.of(tenant).start(spec) for tenant in islice(cycle(tenants), RUNS)]
        runs[0].wait(step=20)
        assert sorted(run.queue.place for run in daemon.client.list()) == list(range(RUNS))
        print(f"{TENANTS} tenants, {RUNS:,} runs that have not ended:")
        with_watchers(
            daemon, daemon.client.run(f"team-0:{runs[0].id}"), lambda: draw.choice(runs).status(), token_of("admin")
        )
        print_size(daemon)


def main():
    # Here, so that the watchers' process does not import torch.
    from tests.support import models
    from tests.support.daemon import Daemon
    from tests.support.data import write_images
    from tunerd import load_spec

    with tempfile.TemporaryDirectory() as work:
        # One thread for training, so that on two cores the daemon and the load have the other, as beside a GPU.
        daemon = Daemon(Path(work), env={"OMP_NUM_THREADS": "1"})
        try:
            model = {"path": models.build("sd3", Path(work, "model")), "max_text_tokens": models.TEXT_TOKENS}
            spec = load_spec(
                {"model": model, "datasets": write_images(Path(work, "images")), "steps": 10**6, "batch_size": 4}
            )
            run = daemon.client.start(spec)
            run.wait(step=20)
            with_watchers(daemon, run, run.status)
            with_history(daemon, run.cancel(), spec)
            with_long_run(daemon)
        finally:
            daemon.close()
        (teams := Path(work, "teams")).mkdir()
        with_tenants(teams, spec)


if __name__ == "__main__":
    main()
