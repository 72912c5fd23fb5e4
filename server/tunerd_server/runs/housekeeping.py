"""Background upkeep: retries the writes that a full disk delayed, and applies --keep-runs and --keep-runs-for."""

import asyncio
import logging
import time

from tunerd_server.runs.daemon import Daemon
from tunerd_trainer.problems import ProblemError

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 1


async def run_housekeeping(daemon: Daemon, max_runs: int | None, max_seconds: float | None) -> None:
    """Keeps at most `max_runs` ended runs, each for at most `max_seconds`. None means no limit."""
    while True:
        await asyncio.sleep(INTERVAL_SECONDS)
        daemon.store.flush()
        if max_runs is None and max_seconds is None:
            continue
        for index, (run_id, ended) in enumerate(daemon.store.ended_runs()):
            too_many = max_runs is not None and index >= max_runs
            if too_many or (max_seconds is not None and time.time() - ended / 1e9 > max_seconds):
                try:
                    if daemon.supervisor(run_id).run.HasField("end_time"):  # It may have been resumed since the query.
                        await daemon.once("delete", run_id, "", daemon.delete)
                        log.info("Deleted run %s, as the retention settings ask.", run_id)
                except (ProblemError, OSError) as error:
                    log.warning("Run %s could not be deleted: %s", run_id, error)
