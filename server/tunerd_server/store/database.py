"""The daemon's SQLite database. Rows store protobuf messages, beside the columns that queries need."""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

from google.protobuf.message import DecodeError

from tunerd_proto.internal import OperationRecord, RunRecord
from tunerd_proto.v1 import OPERATION_STATE_SUCCEEDED, Artifact, Event
from tunerd_trainer.core.files import require_known_format, writing
from tunerd_trainer.problems import ProblemError, refusal

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
RETRY_SECONDS = 1

SCHEMA = f"""
BEGIN;
CREATE TABLE runs (number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE NOT NULL, ended INTEGER, record BLOB);
CREATE INDEX runs_by_end ON runs (ended);
CREATE TABLE events (run TEXT, sequence INTEGER, event BLOB, PRIMARY KEY (run, sequence)) WITHOUT ROWID;
CREATE TABLE operations (id TEXT PRIMARY KEY, run TEXT, done INTEGER, record BLOB);
CREATE INDEX operations_of_run ON operations (run, done);
CREATE TABLE artifacts (run TEXT, name TEXT, artifact BLOB, PRIMARY KEY (run, name)) WITHOUT ROWID;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


def daemon_disk_full() -> ProblemError:
    return refusal("DISK_FULL", "The daemon's disk is full.", "Free some disk space, or delete a run.")


def is_damaged(path: Path) -> bool:
    """Detects corruption only. `Store` reports other faults, such as a full disk or a newer format."""
    try:
        with closing(sqlite3.connect(path)) as db:
            if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                return True
            if 0 < db.execute("PRAGMA user_version").fetchone()[0] <= FORMAT_VERSION:
                for (blob,) in db.execute("SELECT record FROM runs"):
                    RunRecord.FromString(blob)
    except sqlite3.Error as error:
        return error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
    except DecodeError:
        return True
    return False


class Store:
    def __init__(self, path: Path) -> None:
        self._path, self._db = path, sqlite3.connect(path, isolation_level=None)
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        self._stored_version = version
        require_known_format(path, version, FORMAT_VERSION)
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA cache_spill = OFF")  # So that only a commit can meet a full disk.
        self._depth, self._retry_at = 0, 0.0
        self._uncommitted: list[tuple[str, Sequence[object]]] = []
        if version == 0:
            self._db.executescript(SCHEMA)

    def migrate(self, upgrade: Callable[[RunRecord, int], None]) -> None:
        """If the database has an earlier format, copies it, and then has `upgrade` change each run from that format."""
        if 0 < self._stored_version < FORMAT_VERSION:
            self._keep_copy()
            records = [record for _, record in self.runs()]
            for record in records:
                upgrade(record, self._stored_version)
            with self.transaction():
                for record in records:
                    self.put_run(record)
                self._write(f"PRAGMA user_version = {FORMAT_VERSION}", ())

    def _keep_copy(self) -> None:
        kept = self._path.with_name(f"{self._path.name}.format-{self._stored_version}")
        with writing(kept) as file, closing(sqlite3.connect(file.name)) as copy:
            self._db.backup(copy)
        log.info("Migrating the database to format %d. It is kept as it was in %s.", FORMAT_VERSION, kept)

    def close(self) -> None:
        self.flush()
        self._db.close()

    @contextmanager
    def transaction(self, *, durable: bool = True) -> Iterator[None]:
        """Joins the open transaction, if any; never await inside it. Without `durable`, a power cut may lose it.

        On a full disk the transaction stays open, visible to reads, and absorbs later ones until `flush` succeeds.
        """
        if self._depth == 0 and not self._db.in_transaction:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._db.execute("BEGIN")
        self._depth += 1
        try:
            yield
        finally:  # The daemon's memory cannot be rolled back, so the transaction is not either.
            self._depth -= 1
            if self._depth == 0 and time.monotonic() >= self._retry_at:
                self.flush()

    def flush(self) -> bool:
        """Commits the pending writes. Returns False if they cannot be committed yet."""
        try:
            if self._db.in_transaction:
                self._db.execute("COMMIT")
        except sqlite3.OperationalError as error:
            log.log(logging.DEBUG if self._retry_at else logging.ERROR, "The database cannot be written: %s", error)
            self._db.rollback()
            self._db.execute("PRAGMA synchronous = FULL")
            self._db.execute("BEGIN")
            for statement, values in self._uncommitted:
                self._db.execute(statement, values)
            self._retry_at = time.monotonic() + RETRY_SECONDS
            return False
        self._uncommitted, self._retry_at = [], 0.0
        return True

    def _write(self, statement: str, values: Sequence[object]) -> int:
        with self.transaction():
            self._uncommitted.append((statement, values))
            return self._db.execute(statement, values).rowcount

    def put_run(self, record: RunRecord) -> None:
        values = (record.run.end_time.ToNanoseconds(), record.SerializeToString(), record.run.id)
        if not self._write("UPDATE runs SET ended = ?, record = ? WHERE id = ?", values):
            # Numbered by the time, so that several tenants' runs can be listed in one order.
            number = "max(?, (SELECT coalesce(max(number), 0) + 1 FROM runs))"
            query = f"INSERT INTO runs (number, ended, record, id) VALUES ({number}, ?, ?, ?)"
            self._write(query, (time.time_ns() // 1000, *values))

    def run(self, run_id: str) -> RunRecord | None:
        row = self._db.execute("SELECT record FROM runs WHERE id = ?", (run_id,)).fetchone()
        return RunRecord.FromString(row[0]) if row else None

    def is_taken(self, run_id: str) -> bool:
        """Ignores letter case, since on some file systems two ids that differ only in case would share a folder."""
        return bool(self._db.execute("SELECT 1 FROM runs WHERE id = ? COLLATE NOCASE", (run_id,)).fetchone())

    def runs(self, before: int = 2**62, limit: int = -1) -> Iterator[tuple[int, RunRecord]]:
        """Newest first, each with the number to pass as `before` to get the next page."""
        query = "SELECT number, record FROM runs WHERE number < ? ORDER BY number DESC LIMIT ?"
        with closing(self._db.execute(query, (before, limit))) as rows:
            yield from ((number, RunRecord.FromString(blob)) for number, blob in rows)

    def run_ids(self) -> list[str]:
        return [run_id for (run_id,) in self._db.execute("SELECT id FROM runs ORDER BY number")]

    def runs_with_work(self) -> list[str]:
        sql = "SELECT id FROM runs WHERE NOT ended OR id IN (SELECT run FROM operations WHERE NOT done) ORDER BY number"
        return [run_id for (run_id,) in self._db.execute(sql)]

    def count_unended(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM runs WHERE ended = 0").fetchone()[0])

    def ended_runs(self) -> list[tuple[str, int]]:
        """Returns the id and end time (ns) of each ended run with no pending operation, the latest to end first."""
        query = (
            "SELECT id, ended FROM runs WHERE ended > 0 "
            "AND id NOT IN (SELECT run FROM operations WHERE NOT done) ORDER BY ended DESC"
        )
        return self._db.execute(query).fetchall()

    def delete_run(self, run_id: str) -> None:
        self._write("DELETE FROM runs WHERE id = ?", (run_id,))
        for table in ("events", "operations", "artifacts"):
            self._write(f"DELETE FROM {table} WHERE run = ?", (run_id,))

    def copy_run(self, source: "Store", run_id: str) -> None:
        """Copies all of a run's rows, as they were committed at one moment."""
        self._db.execute("PRAGMA synchronous = OFF")
        self._db.execute("ATTACH ? AS source", (str(source._path),))
        with self._db:
            self._db.execute("BEGIN")
            self._db.execute("INSERT INTO runs SELECT * FROM source.runs WHERE id = ?", (run_id,))
            for table, order in (("events", "sequence"), ("operations", "rowid"), ("artifacts", "name")):
                query = f"INSERT INTO {table} SELECT * FROM source.{table} WHERE run = ? ORDER BY {order}"
                self._db.execute(query, (run_id,))
        self._db.execute("DETACH source")

    def has_only_names(self, is_id: Callable[[str], object], is_file_name: Callable[[str], object]) -> bool:
        """Whether every id and artifact name is valid, in the columns and in the messages alike."""
        runs, operations = (self._db.execute(f"SELECT id, record FROM {table}") for table in ("runs", "operations"))
        artifacts = self._db.execute("SELECT name, artifact FROM artifacts")
        return (
            all(is_id(name) and name == RunRecord.FromString(blob).run.id for name, blob in runs)
            and all(is_id(name) and name == OperationRecord.FromString(blob).operation.id for name, blob in operations)
            and all(is_file_name(name) and name == Artifact.FromString(blob).name for name, blob in artifacts)
        )

    def add_event(self, run_id: str, event: Event) -> None:
        self._write("INSERT INTO events VALUES (?, ?, ?)", (run_id, event.sequence, event.SerializeToString()))

    def events(self, run_id: str, after: int, limit: int) -> list[Event]:
        query = "SELECT event FROM events WHERE run = ? AND sequence > ? ORDER BY sequence LIMIT ?"
        return [Event.FromString(blob) for (blob,) in self._db.execute(query, (run_id, after, limit))]

    def put_operation(self, record: OperationRecord) -> None:
        operation = record.operation
        self._write(
            "INSERT INTO operations VALUES (?, ?, ?, ?) "
            "ON CONFLICT (id) DO UPDATE SET done = excluded.done, record = excluded.record",
            (operation.id, operation.run_id, operation.state >= OPERATION_STATE_SUCCEEDED, record.SerializeToString()),
        )

    def operation(self, operation_id: str) -> OperationRecord | None:
        row = self._db.execute("SELECT record FROM operations WHERE id = ?", (operation_id,)).fetchone()
        return OperationRecord.FromString(row[0]) if row else None

    def pending_operations(self, run_id: str) -> list[OperationRecord]:
        """In the order that they were accepted."""
        query = "SELECT record FROM operations WHERE run = ? AND NOT done ORDER BY rowid"
        return [OperationRecord.FromString(blob) for (blob,) in self._db.execute(query, (run_id,))]

    def put_artifacts(self, run_id: str, artifacts: Iterable[Artifact]) -> None:
        for artifact in artifacts:
            values = (run_id, artifact.name, artifact.SerializeToString())
            self._write("INSERT OR REPLACE INTO artifacts VALUES (?, ?, ?)", values)

    def delete_artifacts(self, run_id: str, prefix: str) -> None:
        self._write("DELETE FROM artifacts WHERE run = ? AND instr(name, ?) = 1", (run_id, prefix))

    def mark_pruned(self, run_id: str, artifacts: Iterable[Artifact]) -> None:
        """The rows stay, since a client knows a file as the run's own by its checksum."""
        with self.transaction():
            for each in artifacts:
                self.put_artifacts(
                    run_id, [Artifact(name=each.name, size_bytes=each.size_bytes, sha256=each.sha256, pruned=True)]
                )

    def artifacts(
        self, run_id: str, prefix: str, after: str = "", limit: int | None = None, *, with_pruned: bool = False
    ) -> list[Artifact]:
        query = "SELECT artifact FROM artifacts WHERE run = ? AND instr(name, ?) = 1 AND name > ? ORDER BY name"
        with closing(self._db.execute(query, (run_id, prefix, after))) as rows:
            found = (Artifact.FromString(blob) for (blob,) in rows)
            return list(islice((each for each in found if with_pruned or not each.pruned), limit))
