import pytest

from tunerd_trainer.handshake.memo import rehearsal_memo


@pytest.fixture(autouse=True)
def shared_rehearsals(shared_folder, monkeypatch):
    """A tiny model takes longer to rehearse than to train, so the tests share this part of their caches."""
    monkeypatch.setattr("tunerd_trainer.library.rehearsal_memo", lambda _, *key: rehearsal_memo(shared_folder, *key))
