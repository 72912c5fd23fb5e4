"""Turns the exception that ended a job into its result: what to tell the user, and whether to try again."""

import logging
import time
import traceback

from tunerd_proto.internal import Job, Result
from tunerd_trainer.core.files import disk_full, is_disk_full
from tunerd_trainer.engine.ranks import is_group_broken
from tunerd_trainer.hardware.machine import is_out_of_memory
from tunerd_trainer.problems import ProblemError, problem_from

log = logging.getLogger(__name__)

LAUNCHER_WAIT_SECONDS = 2


def failure_of(error: Exception, job: Job) -> Result:
    if is_disk_full(error) and "/dev/shm" in str(error):
        problem = problem_from(error, "SHARED_MEMORY_FULL", "/dev/shm is too small")
        problem.fix = "Give the container 1 GiB for each GPU: --shm-size, or an emptyDir of medium Memory."
        return Result(problems=[problem])
    if is_disk_full(error):
        return Result(problems=[disk_full(f"the {job.WhichOneof('task')} job's files")])
    if isinstance(error, ProblemError):
        return Result(problems=error.problems)
    if is_group_broken(error):
        time.sleep(LAUNCHER_WAIT_SECONDS)  # If another process has died, let its launcher report the cause first.
    log.error("The job failed", exc_info=error)
    if is_group_broken(error):
        problem = problem_from(error, "WORKER_DIED", "The run's processes lost their connection to each other")
        problem.fix = "See the run's log. On GPUs, set NCCL_DEBUG=INFO for more detail."
        return Result(problems=[problem])
    if is_out_of_memory(error):
        problem = problem_from(error, "OUT_OF_MEMORY", f"{job.device or 'The host'} ran out of memory")
        problem.fix = "Free the device and resume. Or start a run with a quantized model or a smaller optimizer."
        return Result(problems=[problem])
    problem = problem_from(error, "INTERNAL", "The worker failed")
    problem.stack = "".join(traceback.format_exception(error))
    return Result(problems=[problem])
