"""What the daemon does unasked: stores what a full disk held up, and removes old runs if it is told to."""

import asyncio
import logging
import time

from tunerd_server.runs.daemon import Daemon
from tunerd_trainer.problems import ProblemError

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 1


async def run_housekeeping(daemon: Daemon, max_runs: int | None, longest_seconds: float | None) -> None:
    """Of the runs that have ended, keeps at most `max_runs`, for at most `longest_seconds`. None is no limit."""
    while True:
        await asyncio.sleep(INTERVAL_SECONDS)
        daemon.store.flush()
        if max_runs is None and longest_seconds is None:
            continue
        for place, (run_id, ended) in enumerate(daemon.store.ended_runs()):
            too_many = max_runs is not None and place >= max_runs
            if too_many or (longest_seconds is not None and time.time() - ended / 1e9 > longest_seconds):
                try:
                    if daemon.supervisor(run_id).run.HasField("end_time"):  # It may have been resumed since the query.
                        await daemon.once("delete", run_id, "", daemon.delete)
                        log.info("Deleted run %s, as the retention settings ask.", run_id)
                except (ProblemError, OSError) as error:
                    log.warning("Run %s could not be deleted: %s", run_id, error)
