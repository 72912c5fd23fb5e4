"""Kills the worker, the preparer, the zygote and the daemon at random, and pre-empts and drains the runs, while they
swap data and change settings.

    python -m benchmarks.soak [--kills 1000] [--seed 0] [--windows]

Every run must end on the bits of an undisturbed twin that has the same changes at the same steps. With
`--windows`, most of the data is streamed shards, and the cache holds a few steps of them at a time.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil

from tests.support import models
from tests.support.daemon import Daemon, eventually, is_gone
from tests.support.data import write_images
from tests.support.shards import write_shards
from tunerd import FailedError, load_spec
from tunerd_proto.v1.run_pb2 import OPERATION_STATE_SUCCEEDED, RUN_STATE_FAILED

KILLS_A_RUN = 25
# The last two cost the libraries' imports, so they are rarer.
VICTIMS = {"worker": 30, "preparer": 13, "checkpointing worker": 11, "pre-empted worker": 8, "zygote": 1, "daemon": 3}
STOPS = {"pre-emption": 29, "drain": 5}


class Soak:
    def __init__(self, daemon, model, folder, seed, streams):
        self.daemon, self.model, self.folder, self.random = daemon, model, folder, random.Random(seed)
        self.kills, self.streams = Counter(), streams

    def new_data(self):
        """Never seen before, so that it has to be encoded."""
        seed = self.random.getrandbits(60)
        if self.streams and seed % 4:
            shards = write_shards(self.folder / str(seed), [7] * 12, self.random.choice(["tar", "parquet"]), seed)
            return [{"path": shards, "resolution": 32, "stream": True, "shard_group": 2}]
        return [
            {"path": write_images(self.folder / str(seed), [(32, 32), (64, 32), (32, 48)] * 12, seed), "resolution": 32}
        ]

    def one_run(self, victims):
        """Whether a run that suffers these kills ends as its twin does."""
        values = {
            "model": {"path": self.model, "max_text_tokens": models.TEXT_TOKENS},
            "datasets": self.new_data(),
            "steps": 10**6,
        }
        spec = load_spec(
            values, ["device=cpu", "batch_size=2", "checkpoint.every=3", f"seed={self.random.getrandbits(32)}"]
        )
        run, changes = self.daemon.client.start(spec), []

        def change(verb, argument):
            changes.append((verb, argument, getattr(run, verb)(argument)))

        for victim in victims:
            self.advance(run)
            if victim == "preparer" or self.random.random() < 0.15:
                change("swap", self.new_data())
            if self.random.random() < 0.4:
                change("update", {"optimizer.learning_rate": self.random.uniform(1e-4, 1e-2)})
            if victim in STOPS:
                self.stop(victim, run, spec)
            elif victim == "pre-empted worker":
                self.kill_while_preempted(run, spec)
            else:
                self.kill(victim, run)
        self.advance(run)
        for _, _, operation in changes:
            with suppress(FailedError):
                operation.wait(applied=False)
        change("update", {"steps": max([run.pause().step, *(each.step for each in run.status().changes)]) + 40})
        changes[-1][2].wait(applied=False)
        run.resume()
        weights = self.daemon.weights(run)

        twin = self.daemon.client.start(spec, paused=True)
        for verb, argument, operation in changes:
            if (done := operation.status()).state == OPERATION_STATE_SUCCEEDED:
                getattr(twin, verb)(argument, at_step=done.step).wait(applied=False)
        twin.resume()
        same = weights == self.daemon.weights(twin)
        status = run.status()
        history = f"{status.step} steps, {len(changes)} changes, {status.attempt} attempts"
        print(f"{run.id}: {history}: {'same' if same else 'DIFFERENT'}", flush=True)
        return same

    def advance(self, run):
        """Usually past the furthest step so far, and sometimes not at all, so that recovery is hit too."""
        if run.status().state == RUN_STATE_FAILED:  # Four kills in a row, with no progress between.
            run.resume()
        if self.random.random() < 0.8:
            with suppress(FailedError):
                run.wait(step=run.status().step + self.random.randint(3, 8))
        if run.status().state == RUN_STATE_FAILED:
            run.resume()

    def stop(self, how, run, spec):
        """Counts only if the run's events say that it gave up its device. It must then come back by itself."""
        client, seen = self.daemon.client, self.holding(run).last_sequence
        if how == "drain":
            client.drain()
            client.drain(undo=True)
        else:
            self.preempt(spec)
        last = run.status().last_sequence
        events = islice(run.watch(after=seen), last - seen)
        self.kills[how] += any("resumes by itself" in event.notice for event in events)

    def kill_while_preempted(self, run, spec):
        """The worker dies at about the time that it is told to save."""
        self.holding(run)
        workers = eventually(lambda: self.daemon.jobs("train") or not self.holding(run))

        def kill():
            time.sleep(self.random.uniform(0, 0.02))
            with suppress(psutil.NoSuchProcess):
                workers[0].kill()
                self.kills["pre-empted worker"] += 1

        self.preempt(spec, kill)

    def preempt(self, spec, meanwhile=lambda: None):
        urgent = self.daemon.client.start(load_spec(spec, ["steps=2"]), paused=True, priority=1, preempt=True)
        urgent.resume()
        meanwhile()
        urgent.wait()
        urgent.delete()

    def holding(self, run):
        eventually(lambda: run.status().device or (run.status().state == RUN_STATE_FAILED and not run.resume()))
        return run.status()

    def kill(self, victim, run):
        daemon = self.daemon
        if victim == "preparer":
            processes = self.soon(lambda: daemon.jobs("scan") + daemon.jobs("plan") + daemon.jobs("encode"))
        elif victim == "daemon":
            processes = [daemon.process]
        else:
            processes = eventually(
                lambda: daemon.jobs("train") or (run.status().state == RUN_STATE_FAILED and not run.resume())
            )
        if victim == "checkpointing worker":
            if not self.soon(lambda: list((daemon.state / "runs" / run.id).glob("checkpoints/.*partial"))):
                victim = "worker"
        else:
            time.sleep(self.random.uniform(0, 0.04))  # To land anywhere within a step.
        family = daemon.process.children(recursive=True)
        with suppress(psutil.NoSuchProcess, IndexError):
            (processes[0].parent() if victim == "zygote" else processes[0]).kill()
            self.kills[victim] += 1
            eventually(lambda: is_gone(processes[0]))
        if victim == "daemon":
            eventually(lambda: all(map(is_gone, family)))  # No orphan.
            daemon.process.wait()
            daemon.start()

    @staticmethod
    def soon(look):
        deadline = time.monotonic() + 3
        while not (found := look()) and time.monotonic() < deadline:
            time.sleep(0.001)
        return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--windows", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        daemon, outcomes = Daemon(Path(work), *["--cache-size=400kB"] * arguments.windows), []
        try:
            model = models.build("sd3", Path(work, "model"))
            soak = Soak(daemon, model, Path(work), arguments.seed, arguments.windows)
            while (left := arguments.kills - soak.kills.total()) > 0:
                odds = VICTIMS | STOPS
                outcomes.append(soak.one_run(soak.random.choices(list(odds), odds.values(), k=min(left, KILLS_A_RUN))))
        finally:
            daemon.close()
    print(f"{sum(outcomes)} of {len(outcomes)} runs ended on their twin's bits, after: {dict(soak.kills)}")
    return not all(outcomes)


if __name__ == "__main__":
    sys.exit(main())
