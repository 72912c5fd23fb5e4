"""Imports the training libraries once, touches no device, and forks a fresh process for each job.

A request on standard input carries three descriptors: the job's channel, its log and its lifeline. When the daemon
closes the lifeline, the job is killed; when it sends a byte, the job prints its stack. When the job and all its child
processes have exited, its exit code is written to the lifeline.
"""

import gc
import os
import selectors
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from tunerd_server.worker.system import JOB_FLAG, adopt_orphans, die_with_parent
from tunerd_trainer.core.imports import hidden, no_warnings
from tunerd_trainer.hardware.cgroup import cpu_limit


def main() -> None:
    die_with_parent()
    run_job = _import_libraries()
    if JOB_FLAG in sys.argv:
        run_job()
    adopt_orphans()  # A killed job's processes keep their devices until they too have exited.
    requests = socket.socket(fileno=0)
    exits, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    lifelines: dict[int, int] = {}
    exit_codes: dict[int, int] = {}
    with selectors.PollSelector() as selector:
        selector.register(requests, selectors.EVENT_READ)
        selector.register(exits, selectors.EVENT_READ)
        while True:
            key, _ = selector.select()[0]
            if key.fileobj is requests:
                _, descriptors, _, _ = socket.recv_fds(requests, 1, 3)
                if not descriptors:
                    break
                channel, log, lifeline = descriptors
                if (pid := os.fork()) == 0:
                    _become_job(channel, log, close=[lifeline, *lifelines.values(), exits.detach(), wake.detach()])
                with suppress(OSError):
                    os.setpgid(pid, pid)  # The job does so too, but may not have run yet.
                os.close(channel)
                os.close(log)
                lifelines[pid] = lifeline
                selector.register(lifeline, selectors.EVENT_READ, pid)
            elif key.fileobj is exits:
                exits.recv(4096)
                _reap(lifelines, exit_codes, selector)
            elif _has_a_byte(key.fd):
                _signal(key.data, signal.SIGUSR1)
                _signal(key.data, signal.SIGCONT)
            else:
                selector.unregister(key.fileobj)
                _signal(key.data, signal.SIGKILL)
    for pid in lifelines:
        _signal(pid, signal.SIGKILL)


def _import_libraries() -> Callable[[], NoReturn]:
    # Otherwise `torch.cuda.is_available()`, which libraries call on import, starts CUDA, and a fork cannot use it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    if (cores := cpu_limit()) < (os.cpu_count() or 1):  # torch would take every core.
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, int(cores))))
    # Huge pages for large host tensors. Each is mapped anew, and page faults can cost more than the work on it.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    gc.disable()  # The imports leave little garbage, and each collection would slow them.
    # These two start CUDA when they are imported, and diffusers and PEFT import them if they can. Jobs that need them
    # import them later, and call them directly.
    with hidden("torchao", "bitsandbytes"), no_warnings():
        from tunerd_server.worker import jobs

        jobs.preload()
    gc.freeze()  # A collection in a job would otherwise copy every shared page.
    gc.enable()
    return jobs.main


def _become_job(channel: int, log: int, close: list[int]) -> NoReturn:
    try:
        import torch

        from tunerd_server.worker import jobs

        os.setpgid(0, 0)
        die_with_parent()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for source, target in ((channel, 0), (log, 1), (log, 2)):
            os.dup2(source, target)
        for descriptor in (channel, log, *close):
            os.close(descriptor)
        # Neither Metal nor a started CUDA survives a fork. With no driver, an attempt to start CUDA counts as a start.
        if sys.platform == "darwin" or (torch.cuda._is_in_bad_fork() and torch.cuda.device_count()):
            os.execv(sys.executable, [sys.executable, "-P", "-m", "tunerd_server.worker.zygote", JOB_FLAG])
        jobs.main()
    finally:
        os._exit(1)


def _reap(lifelines: dict[int, int], exit_codes: dict[int, int], selector: selectors.BaseSelector) -> None:
    for pid in list(lifelines):
        try:
            while (exited := os.waitpid(-pid, os.WNOHANG))[0]:
                if exited[0] == pid:
                    exit_codes[pid] = os.waitstatus_to_exitcode(exited[1])
                    _signal(pid, signal.SIGKILL)  # Ends the job's child processes.
        except ChildProcessError:
            lifeline = lifelines.pop(pid)
            with suppress(OSError):
                os.write(lifeline, str(exit_codes.pop(pid, "")).encode())
            with suppress(KeyError):
                selector.unregister(lifeline)
            os.close(lifeline)


def _has_a_byte(lifeline: int) -> bool:
    with suppress(ConnectionError):
        return bool(os.read(lifeline, 1))
    return False


def _signal(job: int, number: signal.Signals) -> None:
    with suppress(OSError):
        os.killpg(job, number)


if __name__ == "__main__":
    main()
