"""A job's process: reads its `Job` from the socket on standard input, runs it with the trainer, and reports back."""

import faulthandler
import gc
import importlib
import os
import select
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import NoReturn

import diffusers
import peft
import torch
import transformers

from tunerd_proto.internal import Command, Job, Report, Result
from tunerd_proto.v1 import ListTableImagesResponse
from tunerd_server.jobs.framing import frame, read_frame
from tunerd_server.telemetry.logs import start_logging
from tunerd_server.telemetry.redaction import Redactor
from tunerd_server.worker.accounts import use_accounts
from tunerd_server.worker.failures import failure_of
from tunerd_server.worker.launch import join, run_processes, shared_lock
from tunerd_trainer.core.files import key_of
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.inspection import inspect
from tunerd_trainer.data.sources.listing import name_images
from tunerd_trainer.engine.ranks import SINGLE_PROCESS, Ranks
from tunerd_trainer.handshake.dry_run import dry_run
from tunerd_trainer.handshake.probe import probe
from tunerd_trainer.handshake.storage_checks import list_datasets
from tunerd_trainer.hardware.machine import claim_device, describe_machine
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.models.family import family_class
from tunerd_trainer.models.scorer import check_scorer
from tunerd_trainer.models.vae_check import require_matching_vae
from tunerd_trainer.run import stages
from tunerd_trainer.run.control import IDLE_REPORT_SECONDS, ControlChannel
from tunerd_trainer.run.pruning import prune
from tunerd_trainer.run.trackers import Trackers
from tunerd_trainer.run.training import follow
from tunerd_trainer.run.window_planning import missing_entries
from tunerd_trainer.storage.allowed import AllowedPaths
from tunerd_trainer.storage.paths import Storage


def preload() -> None:
    """Does the imports that libraries defer, so that no job pays for them."""
    for family in FAMILIES.values():
        getattr(diffusers, family.pipeline, None)
        family_class(family)
    importlib.import_module("torch._dynamo")
    # PEFT looks for its optional backends at the first adapter, and caches the result.
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), torch.nn.Sequential(torch.nn.Linear(1, 1)))
    transformers.logging.disable_progress_bar()
    diffusers.utils.logging.disable_progress_bar()


def main() -> NoReturn:
    channel = socket.socket(fileno=os.dup(0))
    job = Job.FromString(read_frame(channel) or os._exit(1))
    if not job.HasField("launch"):
        _work(job, channel, threading.Lock())
    _set_up_process("launch")
    try:
        run_processes(job.launch, _work, job, channel, shared_lock())
    except Exception as error:
        _sender(channel, threading.Lock())(Report(result=failure_of(error, job)))  # No rank is left to send.
    os._exit(1)


def _work(job: Job, channel: socket.socket, sending: AbstractContextManager[object]) -> NoReturn:
    _set_up_process(job.WhichOneof("task") or "")
    if not job.describe and not job.device.startswith("cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Optimizers, the compiler and accelerate would start CUDA on card 0.
    send, control = _sender(channel, sending), ControlChannel(job.recipe.journal)
    try:
        if job.HasField("accounts"):
            use_accounts(job.accounts)
            start_logging("plain", Redactor(os.environ))  # Now with the tenant's secrets.
            send = _sender(channel, sending)
        ranks, job.device = join(job.launch) if job.HasField("launch") else (SINGLE_PROCESS, job.device)
        if job.HasField("track"):
            _track(job, channel, send)
        elif ranks.is_main:
            threading.Thread(target=_listen, args=(channel, control, send), daemon=True).start()
        else:
            follow(ranks.receive_command().load, ranks, job.device, Reporter(send))
        result = Result() if job.HasField("track") else _run_task(job, control, Reporter(send), ranks)
    except Exception as error:
        result = failure_of(error, job)
    send(Report(result=result))
    if job.HasField("launch"):  # The daemon ends all ranks. If one exited, the rest would report that as an error.
        threading.Event().wait()
    os._exit(0)  # An orderly exit would spend a second tearing down torch.


def _set_up_process(name: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # How the daemon gets the stack of a job that hangs.
    start_logging("plain", Redactor(os.environ))
    with suppress(OSError):
        Path("/proc/self/comm").write_text(f"tunerd-{name}")  # For ps and top.


def _sender(channel: socket.socket, sending: AbstractContextManager[object]) -> Callable[[Report], None]:
    redactor = Redactor(os.environ)

    def send(report: Report) -> None:
        redactor.clean([report.event.warning, *report.result.problems, *report.result.listing.problems])
        try:
            with sending:
                channel.sendall(frame(report))
        except ConnectionError:
            os._exit(1)  # The daemon has gone, or has ended this job.

    return send


def _run_task(job: Job, control: ControlChannel, reporter: Reporter, ranks: Ranks) -> Result:
    recipe, cache, allowed = job.recipe, Path(job.cache_folder), AllowedPaths(job.allowed_paths)
    task = job.WhichOneof("task")
    if task in ("scan", "compare", "list_datasets", "inspect", "prune", "plan_window"):
        gc.set_threshold(50_000)  # These tasks keep millions of small objects, which every collection would visit.
    if job.device:
        claim_device(torch.device(job.device), recipe.spec)
    if job.device == "cpu" and task in ("encode", "generate", "export"):
        # These may run beside training. Always use half, since the thread count affects a cache entry's bits.
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    match task:
        case "describe":
            return Result(machine=describe_machine())
        case "list_datasets":
            return Result(listing=list_datasets(recipe.spec, cache, allowed))
        case "check_vae":
            require_matching_vae(recipe.spec, allowed, may_download=False)
        case "check_scorer":
            check_scorer(recipe.spec.validation.scorer, allowed)
        case "probe":
            probe(recipe.spec, Placement.of(recipe.spec, job.device))
        case "dry_run":
            return Result(dry_run=dry_run(recipe, job.dry_run))
        case "pin":
            return Result(model=stages.pin(job, reporter))
        case "scan":
            return Result(scanned=stages.scan(job, job.scan, reporter))
        case "compare":
            return Result(data_changes=stages.compare(job, job.compare, reporter))
        case "plan_window":
            return Result(planned_window=stages.plan_window(job, job.plan_window, reporter))
        case "count_missing":
            return Result(missing=missing_entries(job, job.count_missing, reporter))
        case "encode":
            stages.encode(job, job.encode, reporter)
        case "train":
            return Result(has_handed_over=stages.train(job, control, reporter, ranks) is None)
        case "generate":
            return Result(validation=stages.validate(job, job.generate, reporter))
        case "export":
            return Result(export=stages.export(job, job.export.step, job.export.export, reporter))
        case "publish":
            stages.publish(job, job.publish, reporter)
        case "name_images":
            return Result(names=ListTableImagesResponse(names=name_images(Storage(cache, allowed), job.name_images)))
        case "inspect":
            return Result(inspection=inspect(recipe, cache, reporter, allowed, contact_sheet=job.inspect.contact_sheet))
        case "prune":
            return Result(pruned=prune(job.prune, reporter))
    return Result()


def _track(job: Job, channel: socket.socket, send: Callable[[Report], None]) -> None:
    reporter, key = Reporter(send), key_of(job.track.id, job.track.create_time.ToNanoseconds())[:16]
    with closing(Trackers(job.recipe.spec, Path(job.run_folder), key, reporter)) as trackers:
        while True:
            while not select.select([channel], [], [], IDLE_REPORT_SECONDS)[0]:
                reporter.idle()
            command = Command.FromString(read_frame(channel) or b"")
            if not command.events.events:
                return
            for event in command.events.events:
                trackers.log(event)
            send(Report(tag=command.tag))


def _listen(channel: socket.socket, control: ControlChannel, send: Callable[[Report], None]) -> None:
    try:
        while (data := read_frame(channel)) is not None:
            command = Command.FromString(data)
            if command.fence:
                send(Report(tag=command.tag, fenced_step=control.fence()))
            elif command.HasField("journal"):
                control.follow(command.journal)
            else:
                control.request(command)
    finally:
        os._exit(1)  # The daemon has gone.
