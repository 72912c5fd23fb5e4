"""Archives that `backup` did not write, or that were damaged since."""

import gzip
import io
import random
import sqlite3
import tarfile
from contextlib import closing

import pytest

from tunerd_proto.internal import RunRecord
from tunerd_proto.v1 import Artifact
from tunerd_server.store.archive import ArchiveWriter
from tunerd_server.store.database import FORMAT_VERSION, Store
from tunerd_server.store.layout import StateFolder
from tunerd_server.store.restoring import restore
from tunerd_trainer.problems import ProblemError


@pytest.fixture
def archive_with(tmp_path_factory):
    """Its checksum is right, so that only the contents can be at fault."""

    def make(*names, run_id="fox", artifact="exports/a", manifest="", sql=""):
        work, writer = tmp_path_factory.mktemp("archive"), ArchiveWriter()
        with closing(Store(work / "db")) as store:
            store.put_run(RunRecord(run={"id": run_id}, recipe={"inherited_manifests": [manifest]}))
            store.put_artifacts(run_id, [Artifact(name=artifact)])
        with closing(sqlite3.connect(work / "db")) as db:
            db.executescript(sql)
        (work / "file").write_bytes(random.Random(0).randbytes(3000))
        pieces = [*writer.begin()]
        pieces += (each for name in ("runs/fox/log.txt", *names) for each in writer.add(name, work / "file"))
        return b"".join([*pieces, *writer.add("tunerd.db", work / "db"), *writer.end()])

    return make


@pytest.fixture
def refused(tmp_path):
    def refused(data, words="cannot be restored"):
        (tmp_path / "backup.tar").write_bytes(data)
        with pytest.raises(ProblemError, match=words):
            restore(tmp_path / "backup.tar", StateFolder(tmp_path / "state"))
        assert [path.name for path in tmp_path.iterdir()] == ["backup.tar"]

    return refused


def test_a_whole_archive_is_restored_but_never_over_anything(archive_with, tmp_path):
    (tmp_path / "backup.tar").write_bytes(archive_with("runs/fox/references/né.png"))
    (tmp_path / "state" / "runs" / "lost+found").mkdir(parents=True)

    assert restore(tmp_path / "backup.tar", StateFolder(tmp_path / "state")) == {"admin": 1}

    assert (tmp_path / "state" / "runs" / "fox" / "references" / "né.png").stat().st_size == 3000
    with pytest.raises(ProblemError, match="is not empty"):
        restore(tmp_path / "backup.tar", StateFolder(tmp_path / "state"))
    assert (tmp_path / "state" / "tunerd.db").exists()


@pytest.mark.parametrize(
    "name",
    [
        "../outside",
        "/tmp/outside",
        "runs/fox/../../../../outside",
        "runs/.node-secret",
        "cache/compiled/code.py",
        "tenants/admin.db",
        "runs/fox/log.txt",
        "runs/fox/log.txt/below",
    ],
)
def test_a_name_that_is_not_a_state_folders_is_refused(name, archive_with, refused):
    refused(archive_with(name))


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.CHRTYPE, tarfile.FIFOTYPE, tarfile.DIRTYPE])
def test_only_regular_files_are_taken(kind, archive_with, refused):
    member, data = tarfile.TarInfo("runs/fox/exports"), archive_with()
    member.type, member.linkname = kind, "../../../.."

    refused(data[:1024] + member.tobuf() + data[1024:], "is not a regular file")


@pytest.mark.parametrize(
    "contents",
    [
        {"run_id": "../../outside"},
        {"artifact": "../../../etc/passwd"},
        {"artifact": "/etc/passwd"},
        {"manifest": "../../../../outside"},
        {"sql": "CREATE TRIGGER t AFTER INSERT ON runs BEGIN DELETE FROM events; END"},
        {"sql": "UPDATE runs SET record = x'ff'"},
        {"sql": "DROP TABLE artifacts"},
    ],
)
def test_a_database_that_would_lead_the_daemon_astray_is_refused(contents, archive_with, refused):
    refused(archive_with(**contents))


def test_a_newer_release_s_backup_is_refused(archive_with, refused):
    refused(archive_with(sql=f"PRAGMA user_version = {FORMAT_VERSION + 1}"), "Upgrade tunerd")
    refused(archive_with().replace(b'"format_version": 1', b'"format_version": 9'), "Upgrade tunerd")


def test_any_cut_and_any_changed_byte_of_a_header_or_a_file_is_noticed(archive_with, refused):
    data, draw = archive_with(), random.Random(1)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        spans = [(each.offset, each.offset_data + each.size) for each in tar]

    for start, end in spans:
        refused(data[:start])
        for place in draw.sample(range(start, end), 15):
            refused(data[:place])
            if not start + 154 <= place <= start + 155:  # The two bytes that end a header's own checksum.
                refused(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :], "restored|Upgrade")
    refused(gzip.compress(data), "compressed")
