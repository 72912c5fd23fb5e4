import pytest

from benchmarks.soak import STOPS, VICTIMS, Soak


@pytest.mark.full
def test_a_short_soak(own_daemon, models, tmp_path):
    soak = Soak(own_daemon, models["sd3"], tmp_path, seed=1, streams=False)

    assert soak.one_run([*VICTIMS, *STOPS, "preparer", "worker", "checkpointing worker"])
    assert soak.kills.total() >= 9
    assert soak.kills["pre-emption"] == soak.kills["drain"] == 1
