import pytest

from tunerd_trainer.handshake.result_cache import dry_run_cache_file


@pytest.fixture(autouse=True)
def shared_dry_runs(shared_folder, monkeypatch):
    """A tiny model takes longer in the dry run than in training, so the tests share this part of their caches."""
    monkeypatch.setattr(
        "tunerd_trainer.library.dry_run_cache_file", lambda _, *key: dry_run_cache_file(shared_folder, *key)
    )
