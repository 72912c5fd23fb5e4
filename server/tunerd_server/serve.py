"""Starts the daemon, and shuts it down gracefully."""

import asyncio
import logging
import math
import os
import signal
from collections.abc import Sequence
from contextlib import AsyncExitStack, closing
from functools import partial
from typing import cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tunerd_proto.names import ADMIN
from tunerd_proto.v1 import RUN_STATE_SUCCEEDED
from tunerd_proto.v1.service_pb2_grpc import TunerServiceServicer, add_TunerServiceServicer_to_server
from tunerd_server.api.callers import Tokens
from tunerd_server.api.interceptor import Interceptor
from tunerd_server.api.listening import bind
from tunerd_server.api.monitoring import scraped_registry, serve_monitoring
from tunerd_server.api.service import Service
from tunerd_server.jobs.launcher import Launcher
from tunerd_server.nodes.cluster import Cluster
from tunerd_server.nodes.member import run_member_node
from tunerd_server.nodes.secret import create_secret, read_node_secret
from tunerd_server.runs.cache_manager import CacheManager
from tunerd_server.runs.daemon import Daemon
from tunerd_server.runs.host import Host
from tunerd_server.runs.housekeeping import run_housekeeping
from tunerd_server.runs.states import ACTIVE
from tunerd_server.runs.workspace import Workspace
from tunerd_server.settings import Settings
from tunerd_server.store.layout import StateFolder
from tunerd_server.store.state_folder import open_store, own_state, usable
from tunerd_server.telemetry.audit import AuditTrail
from tunerd_server.telemetry.gpus import GpuCollector
from tunerd_server.telemetry.metrics import Metrics
from tunerd_server.telemetry.redaction import Redactor
from tunerd_server.tenants.file import daemons_own_files, read_tenants, require_apart
from tunerd_server.tenants.tenant import Tenant, read_secret
from tunerd_trainer.problems import ProblemError, refusal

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
    state = StateFolder(settings.state_dir.expanduser().absolute())
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(state.cache(ADMIN) / "compiled"))
    if settings.node_secret_file:
        read_node_secret(settings.node_secret_file)
    if not cluster.node_rank:
        await _run_daemon(settings, state, cluster, stop)
        return 0
    secret_file = settings.node_secret_file or state.node_secret
    return await run_member_node(cluster, secret_file, stop, settings.stop_deadline - EXIT_SECONDS)


async def _run_daemon(settings: Settings, state: StateFolder, cluster: Cluster, stop: asyncio.Event) -> None:
    async with AsyncExitStack() as stack:
        tenants, metrics, started = _tenants(settings, state), Metrics(), asyncio.Event()
        tokens, redactor = Tokens(tenants), _redactor(tenants)
        stack.enter_context(own_state(state))
        stores = {tenant: stack.enter_context(open_store(state, tenant.name)) for tenant in tenants}
        with usable(state):
            audit = stack.enter_context(closing(AuditTrail(state.audit, redactor)))
            if cluster.nodes > 1 and not settings.node_secret_file:
                create_secret(state.node_secret)
        interceptor = Interceptor(metrics.fleet, audit, tokens, redactor, settings.max_streams)
        server = grpc.aio.server(interceptors=[interceptor], options=SERVER_OPTIONS)
        address = bind(server, settings)
        if settings.admits_only_its_user:
            interceptor.admit_only_own_user(address)
        cache_size = math.inf if settings.cache_size is None else settings.cache_size
        metrics.fleet.watch_disk(state.root, cache_size)
        registry_for = partial(scraped_registry, metrics, audit, tokens if settings.tenants else None)
        metrics_url = serve_monitoring(
            settings.metrics_listen, registry_for, lambda: started.is_set() and not stop.is_set()
        )
        launcher = stack.enter_context(closing(Launcher(settings.stall_timeout)))
        host = stack.enter_context(closing(Host(state, launcher, metrics, audit, cluster, settings.node_secret_file)))
        await stack.enter_async_context(host.node_registry.listening())
        daemon = Daemon(host, stores, settings.max_queue, pause_runs=settings.pause_runs)
        cache = CacheManager(daemon, cache_size)
        health_service = await _add_services(server, Service(daemon, cache, settings.max_upload))
        await server.start()
        started.set()
        log.info("Listening on %s; metrics: %s; state: %s", address, metrics_url, state.root)
        _log_notes(daemon, settings)
        announcing = asyncio.create_task(_announce_machine(host, stop))
        upkeep = [asyncio.create_task(run_housekeeping(daemon))]
        if cache.has_limits or metrics_url != "off":
            upkeep.append(asyncio.create_task(cache.keep_within_limits()))
        for task in upkeep:
            task.add_done_callback(_log_failure)
        await stop.wait()
        for task in upkeep:
            task.cancel()
        log.info("Stopping: saving the runs that are training.")
        await health_service.enter_graceful_shutdown()
        await server.stop(grace=None)
        if announcing.done():
            announcing.result()
        await daemon.stop(max(0, settings.stop_deadline - EXIT_SECONDS))
        if settings.stop_with_stdin and cluster.nodes > 1:
            await _dismiss_nodes(daemon.workspaces[ADMIN])


def _tenants(settings: Settings, state: StateFolder) -> list[Tenant]:
    """The admin, the tenants in the file, and those that only the state folder still knows, whose runs are kept."""
    tenants = [admin := settings.admin]
    if settings.tenants:
        if not settings.token_file or settings.no_auth:
            fix = "Give --token-file, with the admin's token, and leave out --no-auth."
            raise refusal("BAD_TENANTS", "With --tenants, every caller is known by a token.", fix)
        tenants += read_tenants(settings.tenants, admin.retention)
        secrets = [*filter(None, (settings.tls_key, settings.node_secret_file)), *daemons_own_files()]
        secrets += [path for tenant in tenants for path in tenant.secret_files]
        require_apart(tenants[1:], [state.root, state.runs(ADMIN), state.cache(ADMIN)], secrets)
    listed = {tenant.name for tenant in tenants}
    return tenants + [Tenant(name) for name in state.stored_tenants() if name not in listed]


def _redactor(tenants: Sequence[Tenant]) -> Redactor:
    files = (path for tenant in tenants for path in (tenant.hub_token_file, tenant.wandb_key_file) if path)
    return Redactor(os.environ, map(read_secret, files))


def _log_notes(daemon: Daemon, settings: Settings) -> None:
    if settings.tenants and settings.metrics_listen != "off":
        log.info("A scrape gets the series of single runs only with a token from --read-token-file or --token-file.")
    if daemon.host.devices.is_drained:
        log.warning("The daemon is drained, so no run starts until: tunerd drain --undo")
    tenants = [each.tenant for each in daemon.workspaces.values() if not each.tenant.is_admin]
    for tenant in tenants:
        for path in (path for path in tenant.allow_paths if "://" not in path and not os.path.exists(path)):  # noqa: PTH110
            log.warning("Tenant %s is allowed %s, which does not exist.", tenant.name, path)
    for tenant in (tenant for tenant in tenants if tenant.is_removed):
        log.warning(
            "Tenant %s is not in --tenants. Its runs do not train, and only the admin reaches them.", tenant.name
        )


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled():
        log.error(
            "The daemon's upkeep has stopped, so its limits are not enforced. Restart it.", exc_info=task.exception()
        )


async def _dismiss_nodes(runs: Workspace) -> None:
    """Tells the other nodes to exit when `tunerd train` ends. After an interruption they wait for the next node 0."""
    if not any(runs.supervisor(run_id).run.state in ACTIVE for run_id in runs.store.runs_with_work()):
        last = [runs.supervisor(run_id).run.state for run_id, _ in runs.store.ended_runs()[:1]]
        await runs.resources.host.node_registry.dismiss(exit_code=int(last != [RUN_STATE_SUCCEEDED]))


async def _announce_machine(host: Host, stop: asyncio.Event) -> None:
    try:
        machine = await host.machine()
    except ProblemError as error:
        stop.set()
        if (cause := error.problems[0]).code == "CUDA_BROKEN":
            raise
        reason = f"The training libraries do not load. {cause.reason}"
        raise refusal("WORKER_BROKEN", reason, "See the error in the log above.") from error
    host.metrics.registry.register(GpuCollector(machine.devices))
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
    add_TunerServiceServicer_to_server(cast(TunerServiceServicer, service), server)
    health_service = health.aio.HealthServicer()
    await health_service.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable_server_reflection((SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    return health_service
