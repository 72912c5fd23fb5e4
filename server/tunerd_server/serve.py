"""Starts the daemon, and shuts it down gracefully."""

import asyncio
import logging
import os
import signal
from contextlib import AsyncExitStack, closing
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tunerd_proto.v1 import RUN_STATE_SUCCEEDED
from tunerd_proto.v1.service_pb2_grpc import add_TunerServiceServicer_to_server
from tunerd_server.api.interceptor import Interceptor
from tunerd_server.api.listening import bind
from tunerd_server.api.monitoring import serve_monitoring
from tunerd_server.api.service import Service
from tunerd_server.api.tokens import Tokens
from tunerd_server.jobs.launcher import Launcher
from tunerd_server.nodes.cluster import Cluster
from tunerd_server.nodes.member import run_member_node
from tunerd_server.runs.cache_manager import CacheManager
from tunerd_server.runs.daemon import Daemon
from tunerd_server.runs.housekeeping import run_housekeeping
from tunerd_server.runs.resources import Resources
from tunerd_server.runs.states import ACTIVE
from tunerd_server.settings import Settings
from tunerd_server.store.state_folder import own_state
from tunerd_server.telemetry.gpus import GpuCollector
from tunerd_server.telemetry.metrics import Metrics
from tunerd_server.telemetry.redaction import Redactor
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.allowed import AllowedPaths

log = logging.getLogger(__name__)

SERVICE_NAME = "tunerd.v1.TunerService"
EXIT_SECONDS = 1  # The part of --stop-deadline reserved for ending the workers and closing the database.
SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise a second daemon would share the port, and get half the calls.
    ("grpc.max_receive_message_length", 4 * 2**20),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),  # Clients ping during a long wait.
)


async def serve(settings: Settings) -> int:
    """Returns the exit code."""
    stop, cluster = _stop_event(settings.stop_with_stdin), Cluster.of(os.environ)
    state_dir = settings.state_dir.expanduser().absolute()
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(state_dir / "cache" / "compiled"))
    if not cluster.node_rank:
        await _run_daemon(settings, state_dir, cluster, stop)
        return 0
    return await run_member_node(cluster, stop, settings.stop_deadline - EXIT_SECONDS)


async def _run_daemon(settings: Settings, state_dir: Path, cluster: Cluster, stop: asyncio.Event) -> None:
    async with AsyncExitStack() as stack:
        metrics = Metrics()
        store = stack.enter_context(own_state(state_dir))
        tokens, started = Tokens(settings.token_file, settings.read_token_file), asyncio.Event()
        interceptor = Interceptor(metrics, tokens, Redactor(os.environ), settings.max_streams)
        server = grpc.aio.server(interceptors=[interceptor], options=SERVER_OPTIONS)
        address = bind(server, settings)
        if settings.admits_only_its_user:
            interceptor.admit_only_own_user(address)
        metrics.watch_disk(state_dir)
        metrics_url = serve_monitoring(
            settings.metrics_listen, metrics.registry, lambda: started.is_set() and not stop.is_set()
        )
        launcher = stack.enter_context(closing(Launcher(settings.stall_timeout)))
        resources = Resources(state_dir, store, launcher, metrics, AllowedPaths(settings.allow_path), cluster)
        await stack.enter_async_context(resources.node_registry.listening())
        daemon = Daemon(resources, settings.max_queue, pause_runs=settings.pause_runs)
        cache = CacheManager(daemon.resources, settings.cache_size, settings.max_upload)
        health_service = await _add_services(server, Service(daemon, cache))
        await server.start()
        started.set()
        log.info("Listening on %s; metrics: %s; state: %s", address, metrics_url, state_dir)
        announcing = asyncio.create_task(_announce_machine(daemon, stop))
        housekeeping = asyncio.create_task(run_housekeeping(daemon, settings.keep_runs, settings.keep_runs_for))
        pruning = asyncio.create_task(cache.keep_within_limit())
        await stop.wait()
        housekeeping.cancel()
        pruning.cancel()
        log.info("Stopping: saving the runs that are training.")
        await health_service.enter_graceful_shutdown()
        await server.stop(grace=None)
        if announcing.done():
            announcing.result()
        await daemon.stop(max(0, settings.stop_deadline - EXIT_SECONDS))
        if settings.stop_with_stdin and cluster.nodes > 1:
            await _dismiss_nodes(daemon)


async def _dismiss_nodes(daemon: Daemon) -> None:
    """Tells the other nodes to exit when `tunerd train` ends. After an interruption they wait for the next node 0."""
    if not any(daemon.supervisor(run_id).run.state in ACTIVE for run_id in daemon.store.runs_with_work()):
        last = [daemon.supervisor(run_id).run.state for run_id, _ in daemon.store.ended_runs()[:1]]
        await daemon.resources.node_registry.dismiss(exit_code=int(last != [RUN_STATE_SUCCEEDED]))


async def _announce_machine(daemon: Daemon, stop: asyncio.Event) -> None:
    try:
        machine = await daemon.handshake.machine()
    except ProblemError as error:
        stop.set()
        if (cause := error.problems[0]).code == "CUDA_BROKEN":
            raise
        reason = f"The training libraries do not load. {cause.reason}"
        raise refusal("WORKER_BROKEN", reason, "See the error in the log above.") from error
    daemon.resources.metrics.registry.register(GpuCollector(machine.devices))
    log.info("Ready to train on: %s", "; ".join(f"{device.id} ({device.name})" for device in machine.devices))


def _stop_event(with_stdin: bool) -> asyncio.Event:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)

    def on_input() -> None:
        if not os.read(0, 4096):
            loop.remove_reader(0)
            stop.set()

    if with_stdin:
        loop.add_reader(0, on_input)
    return stop


async def _add_services(server: grpc.aio.Server, service: Service) -> health.aio.HealthServicer:
    add_TunerServiceServicer_to_server(service, server)
    health_service = health.aio.HealthServicer()
    await health_service.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable_server_reflection((SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    return health_service
