"""The daemon's SQLite database. Rows hold protobuf messages, beside the columns that queries need."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tunerd_proto.internal.job_pb2 import OperationRecord, RunRecord
from tunerd_proto.v1.operation_pb2 import OPERATION_STATE_SUCCEEDED
from tunerd_proto.v1.run_pb2 import Artifact, Event
from tunerd_trainer.problems import refusal

FORMAT_VERSION = 1

SCHEMA = f"""
BEGIN;
CREATE TABLE runs (number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE NOT NULL, ended INTEGER, record BLOB);
CREATE TABLE events (run TEXT, sequence INTEGER, event BLOB, PRIMARY KEY (run, sequence)) WITHOUT ROWID;
CREATE TABLE operations (id TEXT PRIMARY KEY, run TEXT, done INTEGER, record BLOB);
CREATE INDEX operations_of_run ON operations (run, done);
CREATE TABLE artifacts (run TEXT, name TEXT, artifact BLOB, PRIMARY KEY (run, name)) WITHOUT ROWID;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Store:
    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, isolation_level=None)
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            reason = f"{path} has format {version}, and this tunerd reads up to {FORMAT_VERSION}."
            raise refusal("FORMAT_TOO_NEW", reason, "Upgrade tunerd, or use another --state-dir.")
        self._db.execute("PRAGMA journal_mode = WAL")
        if version == 0:
            self._db.executescript(SCHEMA)

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self, *, durable: bool = True) -> Iterator[None]:
        """Joins the one under way, if any; never await inside it. Without `durable`, a power cut may lose it."""
        if self._db.in_transaction:
            yield
            return
        self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        self._db.execute("BEGIN")
        with self._db:
            yield

    def put_run(self, record: RunRecord) -> None:
        values = (record.run.HasField("end_time"), record.SerializeToString(), record.run.id)
        if not self._db.execute("UPDATE runs SET ended = ?, record = ? WHERE id = ?", values).rowcount:
            self._db.execute("INSERT INTO runs (ended, record, id) VALUES (?, ?, ?)", values)

    def run(self, run_id: str) -> RunRecord | None:
        row = self._db.execute("SELECT record FROM runs WHERE id = ?", (run_id,)).fetchone()
        return RunRecord.FromString(row[0]) if row else None

    def runs(self, before: int, limit: int) -> list[tuple[int, RunRecord]]:
        """Newest first, each with the number to pass as `before` for those after it."""
        query = "SELECT number, record FROM runs WHERE number < ? ORDER BY number DESC LIMIT ?"
        return [(number, RunRecord.FromString(blob)) for number, blob in self._db.execute(query, (before, limit))]

    def runs_with_work(self) -> list[str]:
        query = (
            "SELECT id FROM runs WHERE NOT ended OR id IN (SELECT run FROM operations WHERE NOT done) ORDER BY number"
        )
        return [run_id for (run_id,) in self._db.execute(query)]

    def delete_run(self, run_id: str) -> None:
        self._db.execute("DELETE FROM runs WHERE id = ?", (run_id,))
        for table in ("events", "operations", "artifacts"):
            self._db.execute(f"DELETE FROM {table} WHERE run = ?", (run_id,))

    def add_event(self, run_id: str, event: Event) -> None:
        self._db.execute("INSERT INTO events VALUES (?, ?, ?)", (run_id, event.sequence, event.SerializeToString()))

    def events(self, run_id: str, after: int, limit: int) -> list[Event]:
        query = "SELECT event FROM events WHERE run = ? AND sequence > ? ORDER BY sequence LIMIT ?"
        return [Event.FromString(blob) for (blob,) in self._db.execute(query, (run_id, after, limit))]

    def put_operation(self, record: OperationRecord) -> None:
        operation = record.operation
        self._db.execute(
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
        rows = [(run_id, artifact.name, artifact.SerializeToString()) for artifact in artifacts]
        self._db.executemany("INSERT OR REPLACE INTO artifacts VALUES (?, ?, ?)", rows)

    def artifacts(self, run_id: str, prefix: str, after: str = "", limit: int = -1) -> list[Artifact]:
        query = "SELECT artifact FROM artifacts WHERE run = ? AND instr(name, ?) = 1 AND name > ? ORDER BY name LIMIT ?"
        return [Artifact.FromString(blob) for (blob,) in self._db.execute(query, (run_id, prefix, after, limit))]
