"""Opens the daemon's state folder: locks it, migrates an older database, and sets a damaged one aside."""

import fcntl
import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from tunerd_proto.internal import RunRecord
from tunerd_server.store.database import Store, is_damaged
from tunerd_trainer.core.journal import spec_at
from tunerd_trainer.problems import refusal
from tunerd_trainer.run.divergence import Divergence, note_divergence
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.listing import show_saved
from tunerd_trainer.run.migration import migrate_recipe, migrate_revision

log = logging.getLogger(__name__)

DATABASE = "tunerd.db"
FORMAT_1_MAX_SKIPS = 5  # In format 1, a run failed after this many skipped steps in a row.


@contextmanager
def own_state(state_dir: Path) -> Iterator[Store]:
    with ExitStack() as stack:
        try:
            state_dir.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((state_dir / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            if is_damaged(state_dir / DATABASE):
                _set_aside_database(state_dir)
            store = stack.enter_context(closing(Store(state_dir / DATABASE)))
            store.migrate(partial(_upgrade, state_dir / "runs"))
        except BlockingIOError as error:
            fix = "Stop that daemon, or use another --state-dir."
            raise refusal("STATE_IN_USE", f"Another daemon is using {state_dir}.", fix) from error
        except (OSError, sqlite3.Error) as error:
            reason, fix = f"{state_dir} cannot be used: {error}.", "Fix that, or use another --state-dir."
            raise refusal("STATE_UNUSABLE", reason, fix) from error
        yield store


def _set_aside_database(state_dir: Path) -> None:
    aside = f"{DATABASE}.damaged-{time.time_ns()}"
    for ending in ("-wal", "-shm", ""):
        if (file := state_dir / f"{DATABASE}{ending}").exists():
            file.rename(state_dir / f"{aside}{ending}")
    log.error("The database is damaged. It is kept as %s, and the runs are rebuilt from their checkpoints.", aside)


def _upgrade(runs_dir: Path, record: RunRecord, version: int) -> None:
    """Format 3 added a run's kept steps, its best step and its place in the queue."""
    folder = RunFolder(runs_dir / record.run.id)
    if version == 1:
        _upgrade_from_1(record, folder)
    show_saved(record.run, folder)
    record.run.queue_time.FromNanoseconds(record.ticket)


def _upgrade_from_1(record: RunRecord, folder: RunFolder) -> None:
    run = record.run
    migrate_recipe(record.recipe, folder)
    for revision in run.revisions:
        migrate_revision(revision, folder)
    run.spec.CopyFrom(spec_at(record.recipe, record.furthest_step))
    if any(problem.code == "NOT_FINITE" and not problem.field for problem in run.problems):
        note_divergence(folder, Divergence(run.step, last_applied_step=run.step - FORMAT_1_MAX_SKIPS))
    record.outdated_exports.extend(folder.export_folders())
