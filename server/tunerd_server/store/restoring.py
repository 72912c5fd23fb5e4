"""Turns a backup into a state folder. It trusts nothing in the archive."""

import os
import re
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from tunerd_proto.internal import RunRecord
from tunerd_proto.names import ADMIN, ID
from tunerd_server.store.archive import damaged, extract, stays_within
from tunerd_server.store.database import Store, is_damaged
from tunerd_server.store.layout import StateFolder
from tunerd_server.store.state_folder import own_state
from tunerd_trainer.core.files import scratch_folder
from tunerd_trainer.problems import refusal
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.listing import show_saved

SHA256_OR_NONE = re.compile(r"([0-9a-f]{64})?")


def restore(archive: Path, state: StateFolder) -> dict[str, int]:
    """Returns the number of runs of each tenant. If it raises, the state folder is as it was."""
    existed = state.root.exists()
    _require_empty(state)
    try:
        with own_state(state), scratch_folder(state.root / "restore") as scratch:
            _require_empty(state)  # Again, now that no daemon can start.
            extract(archive, (draft := StateFolder(scratch)).root)
            counts = {tenant: _prepare(archive, draft, tenant) for tenant in (ADMIN, *draft.stored_tenants())}
            _move_contents(draft, state)
            return counts
    finally:
        with suppress(OSError):
            if [*state.root.iterdir()] == [state.lock] and not existed:
                shutil.rmtree(state.root)


def _move_contents(draft: StateFolder, state: StateFolder) -> None:
    """The admin's database goes last. `runs` and `cache` may exist, as the mount points of other disks."""
    with suppress(FileNotFoundError):
        draft.audit.chmod(0o700)
    for path in sorted(draft.root.iterdir(), key=lambda path: path == draft.database(ADMIN)):
        if (target := state.root / path.name).is_dir():
            for entry in sorted(path.iterdir()):
                shutil.move(entry, target)
        else:
            path.rename(target)
    os.sync()


def _require_empty(state: StateFolder) -> None:
    mount_points = [folder for folder in (state.runs(ADMIN), state.cache(ADMIN)) if folder.is_dir()]
    found = {path for folder in (state.root, *mount_points) for path in folder.glob("*")} - {state.lock, *mount_points}
    if taken := sorted(path for path in found if not path.name.startswith((".restore.", "lost+found"))):
        reason = (
            f"{state.root} is not empty: it has {taken[0].relative_to(state.root)}. A restore never replaces anything."
        )
        raise refusal("FOLDER_TAKEN", reason, "Give a new or an empty folder as --state-dir.")


def _prepare(archive: Path, draft: StateFolder, tenant: str) -> int:
    """Checks a tenant's database, and makes its runs look as they do after a clean shutdown."""
    path = draft.database(tenant)
    try:
        if not path.is_file() or is_damaged(path) or not _has_only_tables(path):
            raise damaged(archive, f"its {path.name} is missing or damaged")
        with closing(Store(path)) as store, store.transaction():
            if not store.has_only_names(ID.fullmatch, stays_within):
                raise damaged(archive, f"its {path.name} names a file outside the state folder")
            for record in (records := [record for _, record in store.runs()]):
                if not all(map(SHA256_OR_NONE.fullmatch, _manifest_names(record))):
                    raise damaged(archive, f"run {record.run.id} in it names a file outside the state folder")
                folder = RunFolder(draft.runs(tenant) / record.run.id)
                folder.root.mkdir(parents=True, exist_ok=True)
                folder.log.touch()
                show_saved(record.run, folder)
                record.run.device, record.awaits_model = "", True
                store.put_run(record)
    except (sqlite3.DatabaseError, DecodeError, TypeError) as error:
        raise damaged(archive, f"its {path.name} is damaged") from error
    return len(records)


def _has_only_tables(path: Path) -> bool:
    with closing(sqlite3.connect(path)) as db:
        return not db.execute("SELECT 1 FROM sqlite_master WHERE type NOT IN ('table', 'index')").fetchone()


def _manifest_names(record: RunRecord) -> list[str]:
    """The checksums that become the names of files when a run starts from this one."""
    recipe = record.recipe
    revisions = (
        recipe.held_out,
        *(each.revision for each in (*recipe.journal.changes, *recipe.parent_journal.changes)),
    )
    return [*recipe.inherited_manifests, recipe.parent_held_out, *(each.manifest_sha256 for each in revisions)]
