"""The HTTP port: /metrics, and the probes, which need no token and do not depend on any run. It has no TLS."""

import asyncio
import gc
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server

from prometheus_client import CollectorRegistry, disable_created_metrics, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from tunerd_proto.names import ADMIN
from tunerd_server.api.callers import UNKNOWN_CALLER, Tokens
from tunerd_server.api.listening import cannot_listen, split_address
from tunerd_server.telemetry.audit import AuditTrail
from tunerd_server.telemetry.metrics import Metrics
from tunerd_trainer.problems import ProblemError

PATIENCE_SECONDS = 5
# A scrape of 1,000 runs computes for a tenth of a second in its thread. An RPC waits for the GIL after each of its
# system calls, and by default for 5 ms each time.
SWITCH_SECONDS = 0.0002
GC_THRESHOLD = 100_000  # Above the objects that such a scrape holds at once, which would set off full collections.


class _Handler(WSGIRequestHandler):
    timeout = 30

    def log_message(self, *arguments: Any) -> None:
        """A line for each scrape would drown the log."""


class _Server(ThreadingWSGIServer):
    def handle_error(self, *arguments: Any) -> None:
        """Ignores callers that disconnect or time out."""


class _Server6(_Server):
    address_family = socket.AF_INET6


def scraped_registry(
    metrics: Metrics, audit: AuditTrail, tokens: Tokens | None, authorization: str, peer: str
) -> CollectorRegistry | None:
    """With tenants, only the admin's tokens get the series that name runs. An unknown token gets nothing."""
    try:
        is_admin = not tokens or (authorization and tokens.caller(authorization).tenant == ADMIN)
    except ProblemError as error:
        audit.denial(UNKNOWN_CALLER.principal, "scrape", error.problems[0].code, peer=peer)
        return None
    return metrics.registry if is_admin else metrics.fleet_only()


def serve_monitoring(address: str, registry_for: Callable[[str, str], Any], is_ready: Callable[[], bool]) -> str:
    """Returns the URL of the metrics. `registry_for` takes a scrape's Authorization header and address."""
    if address == "off":
        return address
    host, port = split_address(address, "--metrics-listen")
    disable_created_metrics()
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.set_threshold(GC_THRESHOLD)
    loop = asyncio.get_running_loop()

    def is_alive() -> bool:
        """Pings the event loop, since the HTTP thread would answer even if the loop were stuck."""
        loop.call_soon_threadsafe((answered := threading.Event()).set)
        return answered.wait(PATIENCE_SECONDS)

    def answer(environ: dict[str, Any], start_response: Callable[..., object]) -> Iterable[bytes]:
        status = "401 Unauthorized"
        if probe := {"/healthz": is_alive, "/readyz": is_ready}.get(environ["PATH_INFO"]):
            status = "200 OK" if probe() else "503 Service Unavailable"
        elif registry := registry_for(environ.get("HTTP_AUTHORIZATION", ""), environ["REMOTE_ADDR"]):
            return make_wsgi_app(registry)(environ, start_response)  # type: ignore[no-any-return]
        start_response(status, [("Content-Type", "text/plain")])
        return [status.encode()]

    try:
        server = make_server(host.strip("[]"), port, answer, _Server6 if ":" in host else _Server, _Handler)
    except OSError as error:
        raise cannot_listen(address, "--metrics-listen") from error
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://{host}:{server.server_port}/metrics"
