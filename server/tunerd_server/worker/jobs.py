"""A job's process: reads its `Job` from the socket on standard input, does it with the trainer, and reports back."""

import faulthandler
import gc
import importlib
import logging
import os
import signal
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NoReturn

import diffusers
import peft
import torch
import transformers

from tunerd_proto.internal.job_pb2 import Command, Job, Report, Result
from tunerd_proto.v1.service_pb2 import ListTableImagesResponse
from tunerd_server.framing import frame, read_frame
from tunerd_server.logs import start_logging
from tunerd_server.redaction import Redactor
from tunerd_trainer.context import RunContext
from tunerd_trainer.data.encoding import encode
from tunerd_trainer.data.inspection import inspect
from tunerd_trainer.data.pruning import prune
from tunerd_trainer.data.scan import scan
from tunerd_trainer.families.catalog import FAMILIES
from tunerd_trainer.files import disk_full, is_disk_full
from tunerd_trainer.handshake.probe import probe
from tunerd_trainer.handshake.rehearsal import rehearse
from tunerd_trainer.handshake.survey import survey
from tunerd_trainer.machine import claim_device, describe_machine, is_out_of_memory
from tunerd_trainer.models.pinning import pin_model
from tunerd_trainer.problems import ProblemError, problem_from
from tunerd_trainer.reporting import Reporter
from tunerd_trainer.run_folder import RunFolder
from tunerd_trainer.sources.listing import name_images
from tunerd_trainer.storage.allowed import AllowedPaths
from tunerd_trainer.storage.paths import Storage
from tunerd_trainer.training.export import export, publish
from tunerd_trainer.training.loop import train
from tunerd_trainer.training.placement import Placement
from tunerd_trainer.training.steering import Steering
from tunerd_trainer.training.validation import validate_saved

log = logging.getLogger(__name__)


def preload() -> None:
    """Does the imports that libraries put off, so that no job pays for them."""
    for family in FAMILIES.values():
        getattr(diffusers, family.pipeline)
        importlib.import_module(family.implementation.partition(":")[0])
    importlib.import_module("torch._dynamo")
    # PEFT looks for its optional backends at the first adapter, and remembers.
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), torch.nn.Sequential(torch.nn.Linear(1, 1)))
    transformers.logging.disable_progress_bar()
    diffusers.utils.logging.disable_progress_bar()


def main() -> NoReturn:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # How the daemon gets the stack of a job that hangs.
    start_logging("plain", redactor := Redactor(os.environ))
    channel, sending = socket.socket(fileno=os.dup(0)), threading.Lock()

    def send(report: Report) -> None:
        redactor.clean([report.event.warning, *report.result.problems, *report.result.survey.problems])
        with sending:
            channel.sendall(frame(report))

    incoming = channel.makefile("rb")
    job = Job.FromString(read_frame(incoming) or os._exit(1))
    with suppress(OSError):
        Path("/proc/self/comm").write_text(f"tunerd-{job.WhichOneof('task')}")  # For ps and top.
    steering = Steering(job.recipe.journal)
    threading.Thread(target=_listen, args=(incoming, steering, send), daemon=True).start()
    try:
        result = _do(job, steering, Reporter(send))
    except Exception as error:
        result = _failure(error, job)
    send(Report(result=result))
    os._exit(0)  # An orderly exit would spend a second taking torch apart.


def _do(job: Job, steering: Steering, reporter: Reporter) -> Result:
    recipe, folder, cache = job.recipe, Path(job.run_folder), Path(job.cache_folder)
    task, allowed = job.WhichOneof("task"), AllowedPaths(job.allowed_paths)
    if task == "describe":
        return Result(machine=describe_machine())
    if task == "pin":
        earlier = recipe.model if recipe.model.files else None
        return Result(model=pin_model(recipe.spec.model, cache, reporter, earlier, allowed))
    if task in ("scan", "survey", "inspect", "prune"):
        gc.set_threshold(50_000)  # They keep millions of small objects, which every collection would go over.
    if task == "scan":
        return Result(scanned=scan(job.scan, recipe, RunFolder(folder), cache, reporter, allowed))
    if task == "survey":
        return Result(survey=survey(recipe.spec, cache, allowed))
    if task == "name_images":
        return Result(names=ListTableImagesResponse(names=name_images(Storage(cache, allowed), job.name_images)))
    if task == "inspect":
        return Result(inspection=inspect(recipe, cache, reporter, allowed, contact_sheet=job.inspect.contact_sheet))
    if task == "prune":
        return Result(cache=prune(job.prune, cache, reporter))
    if task == "publish":
        allowed.require(job.publish.destination)
        publish(job.publish, RunFolder(folder), reporter)
        return Result()
    if task == "rehearse":
        return Result(rehearsal=rehearse(recipe, job.rehearse))
    claim_device(torch.device(job.device), recipe.spec)
    if task == "probe":
        probe(recipe.spec, Placement.of(recipe.spec, job.device))
        return Result()
    context = RunContext.of(recipe, folder, cache, job.device, reporter)
    if task == "train":
        train(context, steering, validate_if_due=job.train.validate_if_due)
        return Result()
    if job.device == "cpu":
        # It may run beside training. Always half, since the thread count is part of what decides an entry's bits.
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    if task == "encode":
        encode(context, job.encode, reserved_bytes=job.reserved_bytes)
        return Result()
    if task == "draw":
        return Result(validation=validate_saved(context, job.draw))
    return Result(export=export(context, job.export))


def _failure(error: Exception, job: Job) -> Result:
    if is_disk_full(error):
        return Result(problems=[disk_full(f"the {job.WhichOneof('task')} job's files")], transient=True)
    if isinstance(error, ProblemError):
        return Result(problems=error.problems, transient=error.transient)
    log.error("The job failed", exc_info=error)
    if is_out_of_memory(error):
        problem = problem_from(error, "OUT_OF_MEMORY", f"{job.device or 'The host'} ran out of memory")
        problem.fix = "Free the device and resume. Or start a run with a quantized model or a smaller optimizer."
        return Result(problems=[problem])
    problem = problem_from(error, "INTERNAL", "The worker failed")
    problem.stack = "".join(traceback.format_exception(error))
    return Result(problems=[problem], transient=True)


def _listen(incoming: BinaryIO, steering: Steering, send: Callable[[Report], None]) -> None:
    try:
        while (data := read_frame(incoming)) is not None:
            command = Command.FromString(data)
            if command.fence:
                send(Report(tag=command.tag, fenced_step=steering.fence()))
            elif command.HasField("journal"):
                steering.follow(command.journal)
            else:
                steering.request(command)
    finally:
        os._exit(1)  # The daemon has gone.
