"""A run of several processes encodes in several too."""

import pytest

from tests.conftest import DEVICE
from tests.support.daemon import events_of, eventually, is_gone
from tests.support.data import write_images
from tunerd_trainer.data.cache_use import cache_lock

pytestmark = [pytest.mark.slow, pytest.mark.skipif(DEVICE != "cpu", reason="its processes share the CPU")]

COUNT = 40


@pytest.fixture
def spec_for(make_spec, tmp_path):
    """With images that no other test has put in the cache."""
    data = write_images(tmp_path / "data", [(32, 32)] * COUNT, seed=int.from_bytes(str(tmp_path).encode()))
    settings = (f"datasets=[{{path: {data}, resolution: 32}}]", "steps=1", f"batch_size={COUNT}")
    return lambda processes: make_spec(*settings, f"processes={processes}")


def both_encoders(daemon):
    """They cannot finish while the test has the cache's lock."""
    return eventually(lambda: len(jobs := daemon.jobs("encode")) == 2 and jobs)


def latents_of(daemon):
    return {path: path.read_bytes() for path in (daemon.state / "cache" / "latents").glob("*/*")}


def test_two_processes_encode_the_bits_of_one_though_one_is_killed(daemon, spec_for):
    others = latents_of(daemon)
    daemon.client.start(spec_for(1)).wait()
    expected = latents_of(daemon)
    for path in expected.keys() - others.keys():
        path.unlink()

    with cache_lock(daemon.state / "cache", to_remove=True):
        run = daemon.client.start(spec_for(2))
        killed, other = both_encoders(daemon)
        killed.kill()
        eventually(lambda: is_gone(other))

    assert (run.wait().attempt, len(expected) - len(others)) == (1, COUNT)
    assert latents_of(daemon) == expected
    assert [event.warning.code for event in events_of(run, "warning")] == ["WORKER_DIED"]
    progress = [event.progress for event in events_of(run, "progress") if event.progress.phase == "encode images"]
    assert (progress[0].done, progress[-1].done, {each.total for each in progress}) == (0, COUNT, {COUNT})


def test_a_cancel_ends_every_process_that_encodes(daemon, spec_for):
    with cache_lock(daemon.state / "cache", to_remove=True):
        run = daemon.client.start(spec_for(2))
        encoders = both_encoders(daemon)

        run.cancel()

        eventually(lambda: all(map(is_gone, encoders)))
    assert not events_of(run, "warning")
