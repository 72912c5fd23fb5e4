"""A real daemon in a subprocess, and the CLI against it."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tunerd import Client, Credentials
from tunerd_server.store.layout import StateFolder

TUNERD = (sys.executable, "-m", "tunerd")


def eventually(condition, timeout=120):
    """For what no RPC can wait on, such as a file or a process."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def cli(*arguments, env=(), cwd=None):
    command = [*TUNERD, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | dict(env), cwd=cwd, capture_output=True, text=True)
    assert "Traceback" not in result.stderr, result.stderr
    return result


class Daemon:
    def __init__(self, folder, *flags, env=(), prefix=(), credentials=None):
        self._folder, self._prefix = folder, prefix
        self.state, self._log = folder / "state", folder / "daemon.log"
        self._flags, self._env = flags, os.environ | dict(env)
        self.address = "127.0.0.1:0"
        self.start()
        self.client = Client(self.address, credentials=credentials)
        self._token = credentials.token if credentials else ""

    def start(self):
        addresses = ("--listen", self.address, "--metrics-listen", "127.0.0.1:0")
        with self._log.open("w") as log:
            command = [*self._prefix, *TUNERD, "serve", "--state-dir", self.state, *addresses, *self._flags]
            self.process = psutil.Popen(
                command, cwd=self._folder, env=self._env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

        def listening():
            assert self.process.poll() is None, self.log()
            return re.search(r"Listening on (\S+); metrics: (\S+);", self.log())

        self.address, self.metrics_url = eventually(listening).groups()

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def close(self):
        self.client.close()
        if self.process.poll() is None:
            self.stop()
        assert "Traceback" not in self.log(), self.log()

    def cancel_all(self):
        for run in self.client.list():
            if not run.HasField("end_time"):
                self.client.run(run.id).cancel(save=False)

    def log(self):
        return self._log.read_text()

    def jobs(self, task=""):
        found = []
        for child in self.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if child.name().startswith(f"tunerd-{task}") and not is_gone(child):
                    found.append(child)
        return found

    def cli(self, *arguments, cwd=None, tenant=None):
        token = token_of(tenant) if tenant else self._token
        return cli(*arguments, env={"TUNERD_SERVER": self.address, "TUNERD_TOKEN": token}, cwd=cwd)

    def scrape(self, token=None):
        token = self._token if token is None else token
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with urllib.request.urlopen(urllib.request.Request(self.metrics_url, headers=headers)) as response:
            return response.read().decode()

    def audit(self, name="changes"):
        return [json.loads(line) for line in (self.state / "audit" / f"{name}.jsonl").read_text().splitlines()]

    def metrics(self):
        """{(name, *label values in the order of their names): value}"""
        families = text_string_to_metric_families(self.scrape())
        return {
            (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
            for family in families
            for sample in family.samples
        }

    def weights(self, run):
        """The bytes of a finished run's last checkpoint."""
        ended = run.wait()
        runs = StateFolder(self.state).runs(ended.tenant)
        folder = runs / ended.id.rpartition(":")[2] / "checkpoints" / f"step-{ended.step:06d}"
        return (folder / "weights.safetensors").read_bytes() + (folder / "optimizer.safetensors").read_bytes()


def token_of(tenant):
    return f"the-{tenant}-token"


class TeamDaemon(Daemon):
    """`tenants` has each one's keys but for its token file. `client` is the admin's."""

    def __init__(self, folder, tenants, *flags, env=()):
        self._folder, self._clients = folder, {}
        self.configure(tenants)
        flags = ("--token-file=admin.token", "--tenants=tenants.yaml", *flags)
        super().__init__(folder, *flags, env=env, credentials=Credentials(token_of("admin")))

    def configure(self, tenants):
        """Takes effect at the next start."""
        for name in ("admin", *tenants):
            (self._folder / f"{name}.token").write_text(f"{token_of(name)}  # name: ci\n")
        listed = {name: {"token_file": f"{name}.token", **keys} for name, keys in tenants.items()}
        (self._folder / "tenants.yaml").write_text(json.dumps({"tenants": listed}, default=str))

    def of(self, tenant):
        if tenant not in self._clients:
            self._clients[tenant] = Client(self.address, credentials=Credentials(token_of(tenant)))
        return self._clients[tenant]

    def close(self):
        for client in self._clients.values():
            client.close()
        super().close()


class FaultyDaemon(Daemon):
    """Its training jobs misbehave as `faults/sitecustomize.py` describes."""

    def __init__(self, folder, *flags):
        self._faults = folder / "faults"
        self.inject()
        path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("faults")), os.environ.get("PYTHONPATH")]))
        super().__init__(folder, *flags, env={"PYTHONPATH": path, "TUNERD_TEST_FAULTS": str(self._faults)})

    def inject(self, **faults):
        (draft := self._faults.with_name("draft")).write_text(json.dumps(faults))
        draft.replace(self._faults)


def first_event(run, kind, after=0):
    return next(event for event in run.watch(after=after, timeout=120) if event.HasField(kind))


def events_of(run, kind):
    """Of a run that has ended."""
    return [event for event in run.watch() if event.HasField(kind)]


@contextmanager
def live_page(daemon):
    """Yields the address that `tunerd ui` prints."""
    command = [*TUNERD, "ui", "--server", daemon.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as page:
        try:
            yield page.stdout.readline().strip()
        finally:
            page.send_signal(signal.SIGTERM)
        assert "Traceback" not in page.stderr.read()
