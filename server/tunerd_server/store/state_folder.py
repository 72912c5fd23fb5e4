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
from tunerd_server.store.layout import StateFolder
from tunerd_trainer.core.files import remove_partials
from tunerd_trainer.core.journal import spec_at
from tunerd_trainer.problems import refusal
from tunerd_trainer.run.divergence import Divergence, note_divergence
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.listing import show_saved
from tunerd_trainer.run.migration import migrate_recipe, migrate_revision

log = logging.getLogger(__name__)

FORMAT_1_MAX_SKIPS = 5  # In format 1, a run failed after this many skipped steps in a row.


@contextmanager
def own_state(state: StateFolder) -> Iterator[None]:
    with ExitStack() as stack:
        with usable(state):
            state.root.mkdir(parents=True, exist_ok=True)
            try:
                fcntl.flock(stack.enter_context(state.lock.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                fix = "Stop that daemon, or use another --state-dir."
                raise refusal("STATE_IN_USE", f"Another daemon is using {state.root}.", fix) from error
            remove_partials(state.root)
        yield


@contextmanager
def open_store(state: StateFolder, tenant: str) -> Iterator[Store]:
    """The caller must own the state folder."""
    with ExitStack() as stack:
        with usable(state):
            (path := state.database(tenant)).parent.mkdir(exist_ok=True)
            if is_damaged(path):
                _set_aside(path)
            store = stack.enter_context(closing(Store(path)))
            store.migrate(partial(_upgrade, state.runs(tenant)))
        yield store


@contextmanager
def usable(state: StateFolder) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        reason, fix = f"{state.root} cannot be used: {error}.", "Fix that, or use another --state-dir."
        raise refusal("STATE_UNUSABLE", reason, fix) from error


def _set_aside(database: Path) -> None:
    aside = f"{database.name}.damaged-{time.time_ns()}"
    for ending in ("-wal", "-shm", ""):
        if (file := Path(f"{database}{ending}")).exists():
            file.rename(database.with_name(f"{aside}{ending}"))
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
