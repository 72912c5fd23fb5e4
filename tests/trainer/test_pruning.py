import os
import shutil
import time

import pytest

from tests.support.steps import prepare_run
from tunerd_proto.internal.job_pb2 import CacheOwner, Prune
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.cache_use import mark_used
from tunerd_trainer.run import pruning


def owner_of(cache, **fields):
    return CacheOwner(cache_folder=str(cache), runs_folder=str(cache / "no-runs"), **fields)


def prune(cache, target_bytes=0, **fields):
    return pruning.prune(Prune(owners=[owner_of(cache, **fields)], target_bytes=target_bytes), Reporter()).usages[0]


@pytest.fixture
def entries(tmp_path):
    """Five of 100 bytes, the least recently used first."""
    (tmp_path / "latents" / "00").mkdir(parents=True)
    paths = [tmp_path / "latents" / "00" / f"00{62 * name}" for name in "caebd"]
    for second, path in enumerate(paths, 1):
        path.write_bytes(bytes(100))
        os.utime(path, (second, second))
    return paths


@pytest.mark.parametrize(("target", "spare_after", "removed"), [(500, 9, 0), (250, 9, 3), (0, 9, 5), (0, 3, 2)])
def test_the_least_recently_used_go_first_and_no_more_than_need_to(target, spare_after, removed, entries, tmp_path):
    usage = prune(tmp_path, target_bytes=target, spare_after=spare_after * 10**9)

    assert [path for path in entries if not path.exists()] == entries[:removed]
    assert usage.removed_bytes == 100 * removed


def test_an_entry_that_is_wanted_while_pruning_is_under_way_stays(entries, tmp_path, monkeypatch):
    listed = list(pruning._cached_files(tmp_path, Reporter()))
    monkeypatch.setattr(pruning, "_cached_files", lambda *arguments: listed)
    started = time.time_ns()
    mark_used(entries[2])

    prune(tmp_path, spare_after=started)

    assert [path for path in entries if path.exists()] == [entries[2]]


def test_no_entry_goes_while_a_runs_needs_are_in_doubt(entries, make_spec, tmp_path):
    prepared = prepare_run(make_spec(), tmp_path / "fox", cache=tmp_path)
    shutil.rmtree(tmp_path / "fox" / "revisions")
    user = {"recipe": prepared.recipe, "run_folder": str(tmp_path / "fox"), "full_id": "fox"}

    (warning,) = prune(tmp_path, spare_after=time.time_ns(), users=[user]).warnings

    assert "tunerd delete fox" in warning.fix
    assert all(path.exists() for path in entries)


@pytest.mark.parametrize(("hours_ago", "stays"), [(0, False), (2, True)])
def test_the_grace_of_an_uploaded_file_does_not_run_out_while_an_upload_is_under_way(hours_ago, stays, tmp_path):
    (path := tmp_path / "uploads" / "00" / (64 * "0")).parent.mkdir(parents=True)
    path.write_bytes(b"x")
    now, hour = time.time_ns(), 3600 * 10**9
    os.utime(path, ns=(now - 2 * hour,) * 2)

    prune(tmp_path, target_bytes=0, spare_after=now, uploading_since=now - hours_ago * hour)

    assert path.exists() == stays


def test_a_file_that_is_not_an_entry_is_never_removed(entries, tmp_path):
    theirs = [tmp_path / name for name in ("latents/fox.pt", "latents/00/fox.npz", f"texts/11/{64 * '0'}", "scans/x")]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")

    prune(tmp_path, target_bytes=0, spare_after=2**62, uploading_since=2**62)

    assert [path.exists() for path in (*entries, *theirs)] == [False] * 5 + [True] * 4


def test_the_oldest_of_all_tenants_go_first_and_a_tenant_over_its_own_limit_loses_more(tmp_path):
    owners = [owner_of(tmp_path, spare_after=2**62), owner_of(tmp_path / "@a", spare_after=2**62, max_bytes=150)]
    paths = [
        tmp_path / folder / "latents" / "00" / f"{second:064}"
        for second, folder in enumerate(["@a", ".", ".", "@a", "@a"])
    ]
    for second, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(100))
        os.utime(path, (second, second))

    usages = pruning.prune(Prune(owners=owners, target_bytes=300), Reporter()).usages

    assert [path.exists() for path in paths] == [False, False, True, False, True]
    assert [sum(part.size_bytes for part in usage.parts) for usage in usages] == [100, 100]
