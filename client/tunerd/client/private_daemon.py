"""Starts a daemon as a subprocess. The client never imports the server package."""

import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunerd.client.client import DEFAULT_SERVER, Client
from tunerd.errors import FailedError, RefusedError
from tunerd_proto.v1 import Problem

SERVER_MODULES = ("torch", "diffusers", "transformers", "peft", "prometheus_client", "grpc_health", "grpc_reflection")
POLL_SECONDS = 0.05
SHARED_DAEMON_VARIABLES = tuple(
    f"TUNERD_{name}" for name in ("TOKEN", "READ_TOKEN", "TLS_", "ALLOW_PATH", "KEEP_", "LOG_", "TENANTS")
)


def missing_server_modules() -> list[str]:
    return [name for name in SERVER_MODULES if importlib.util.find_spec(name) is None]


def server_command(module: str = "tunerd_server") -> list[str]:
    """Refuses if the `server` extra is not installed."""
    if missing := missing_server_modules():
        reason = f"Only the client is installed; training needs the [server] extra ({missing[0]} is missing)."
        fix = "Install tunerd[server] from where you installed tunerd. In a clone: pip install '.[server]'"
        raise RefusedError(problems=[Problem(code="EXTRA_MISSING", reason=reason, fix=fix)])
    return [sys.executable, "-P", "-m", module]


@contextmanager
def private_daemon(
    state_dir: Path, metrics_listen: str = "off", *flags: str, with_nodes: bool = False, pause_runs: bool = False
) -> Iterator[str]:
    """Yields the address of a daemon that only this user can reach. It stops when the block or process ends."""
    command = [*server_command(), f"--state-dir={state_dir}", f"--metrics-listen={metrics_listen}", "--stop-with-stdin"]
    state_dir.mkdir(parents=True, exist_ok=True)
    log_path = state_dir / "daemon.log"
    with tempfile.TemporaryDirectory(prefix="tunerd-") as private, log_path.open("a+") as log:
        socket_path, log_start = f"{private}/api", log.tell()
        command += ["--listen", f"unix:{socket_path}", *flags, *(["--pause-runs"] if pause_runs else [])]
        left_out = SHARED_DAEMON_VARIABLES if with_nodes else (*SHARED_DAEMON_VARIABLES, "PET_")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(left_out)}
        daemon = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
        )
        try:
            while not accepts(socket_path):
                if daemon.poll() is not None:
                    log.seek(log_start)
                    why = log.read().strip().removeprefix("Error: ") or "The daemon did not start."
                    raise RefusedError(why) if daemon.returncode == RefusedError.exit_code else FailedError(why)
                time.sleep(POLL_SECONDS)
            yield f"unix:{socket_path}"
        finally:
            daemon.communicate()


@contextmanager
def named_or_private(client: Client) -> Iterator[Client]:
    """Yields `client`, or a client of a temporary private daemon if no daemon was named and none is running."""
    host, _, port = DEFAULT_SERVER.rpartition(":")
    if client.server != DEFAULT_SERVER or missing_server_modules() or accepts((host, int(port))):
        yield client
        return
    with tempfile.TemporaryDirectory() as state, private_daemon(Path(state)) as address, Client(address) as private:
        yield private


def accepts(address: str | tuple[str, int]) -> bool:
    with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET) as probe:
        return probe.connect_ex(address) == 0
