import pytest

from tests.support.scans import scan_dataset, write_files
from tunerd import load_spec
from tunerd_trainer.handshake.result_cache import dry_run_cache_file


@pytest.fixture(autouse=True)
def shared_dry_runs(shared_folder, monkeypatch):
    """A tiny model takes longer in the dry run than in training, so the tests share this part of their caches."""
    monkeypatch.setattr(
        "tunerd_trainer.library.dry_run_cache_file", lambda _, *key: dry_run_cache_file(shared_folder, *key)
    )


@pytest.fixture
def scan(tmp_path):
    """Adds files to the folder `data`, and scans `path` within it."""

    def scan(files, path="", **settings):
        write_files(tmp_path / "data", files)
        spec = load_spec({"datasets": [{"path": tmp_path / "data" / path, **settings}]})
        return scan_dataset(spec.datasets[0], tmp_path / "cache")

    return scan
