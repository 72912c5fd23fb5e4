import resource
import sqlite3

import pytest

from tunerd_proto.v1.run_pb2 import Event
from tunerd_server.store.database import FORMAT_VERSION, Store
from tunerd_trainer.problems import ProblemError


def test_what_the_disk_refuses_is_seen_meanwhile_and_stored_later(tmp_path):
    store, limits = Store(tmp_path / "db"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        for sequence in (1, 2, 3):
            store.add_event("run", Event(sequence=sequence))
        flushed, seen = store.flush(), len(store.events("run", 0, 9))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert (flushed, seen) == (False, 3)
    assert not Store(tmp_path / "db").events("run", 0, 9)
    assert store.flush()
    assert len(Store(tmp_path / "db").events("run", 0, 9)) == 3


def test_a_newer_format_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "db").execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}").connection.close()

    with pytest.raises(
        ProblemError, match=rf"has format {FORMAT_VERSION + 1}, and this tunerd reads up to {FORMAT_VERSION}\. Upgrade"
    ):
        Store(tmp_path / "db")
