"""Starts one machine's training processes with torch's elastic launcher."""

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.synchronize import Lock

import torch
from torch._C._distributed_c10d import TCPStore
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from tunerd_proto.internal import Launch
from tunerd_server.jobs.launcher import death
from tunerd_server.jobs.network import interface_of, listener
from tunerd_server.worker.system import JOB_FLAG, die_with_parent
from tunerd_trainer.engine.ranks import Ranks
from tunerd_trainer.problems import ProblemError


def shared_lock() -> Lock:
    return multiprocessing.get_context(_start_method()).Lock()


def run_processes(launch: Launch, process: Callable[..., None], *arguments: object) -> None:
    """Raises when one of the processes dies. The daemon restarts them, since it alone knows the journal."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.CRITICAL)
    if interface := interface_of(launch.own_address):  # Otherwise Gloo would choose one by the host name.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if interface and launch.nodes == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    host = f"[{launch.address}]" if ":" in launch.address else launch.address
    config = LaunchConfig(
        min_nodes=launch.nodes,
        max_nodes=launch.nodes,
        nproc_per_node=len(launch.devices),
        run_id="tunerd",
        rdzv_backend="static",
        rdzv_endpoint=f"{host}:{launch.port}",
        rdzv_configs={"rank": launch.node_rank},
        max_restarts=0,
        start_method=_start_method(),
        logs_specs=DefaultLogsSpecs(os.devnull),
    )
    # The launcher reuses this store. One that it created itself would listen on every interface.
    store = None if launch.node_rank else _store(launch)
    try:
        elastic_launch(config, process)(*arguments)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        raise ProblemError([death(failure.exitcode, f"Process {rank}")]) from None
    finally:
        del store


def join(launch: Launch) -> tuple[Ranks, str]:
    """Joins the process group; every rank calls this first. Returns the ranks and this rank's device."""
    die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The launcher's handler raises an exception.
    torch.set_num_threads(max(1, torch.get_num_threads() // len(launch.devices)))
    device = launch.devices[int(os.environ["LOCAL_RANK"])]
    return Ranks.join(torch.device(device), timedelta(seconds=launch.timeout_seconds)), device


def _store(launch: Launch) -> TCPStore:
    descriptor = listener(launch.address, launch.port).detach()
    return TCPStore(launch.address, launch.port, is_master=True, multi_tenant=True, master_listen_fd=descriptor)


def _start_method() -> str:
    """Where the zygote could not fork this job, the job cannot fork either."""
    return "spawn" if JOB_FLAG in sys.argv else "fork"
