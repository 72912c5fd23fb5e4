"""A backup of a daemon at work, restored at another path."""

import shutil
import tarfile
from contextlib import closing

import pytest

from tests.support.daemon import TeamDaemon, cli, events_of
from tests.support.data import write_images
from tunerd_proto.v1 import RUN_STATE_PAUSED


@pytest.mark.slow
def test_runs_that_trained_during_the_backup_end_on_the_same_bits_elsewhere(
    hub, models, make_spec, other_images, tmp_path
):
    hub.repos["all/backed-up"] = models["sd3"]
    old, new, sent = tmp_path / "old", tmp_path / "new", write_images(tmp_path / "sent", seed=77)
    tenants, env = {"red": {"allow_paths": [other_images]}}, {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": hub.url}
    for folder in (old, new):
        folder.mkdir()
    with closing(TeamDaemon(old, tenants, env=env)) as daemon:
        red, settings = daemon.of("red"), ("model.path=all/backed-up", f"datasets[0].path={sent}")
        done = red.start(red.upload(make_spec(*settings, "validation.prompts=a fox", "checkpoint.every=2")), id="done")
        done.wait()
        result, extra = (done.download(tmp_path / name, step=step)[0] for name, step in (("result", 4), ("extra", 2)))
        daemon.client.start(make_spec(), id="paused", paused=True).pin()
        halfway = red.start(red.upload(make_spec(*settings)), id="halfway", paused=True)
        pausing = halfway.pause_at(2)
        halfway.resume()
        pausing.wait()
        busy = red.start(
            red.upload(make_spec(*settings, "steps=400", "checkpoint.every=1", "checkpoint.keep=1")), id="busy"
        )
        busy.swap([{"path": other_images}], at_step=390).wait(applied=False)
        busy.wait(step=5)
        assert daemon.cli("backup", tmp_path / "refused.tar", tenant="red").returncode == 4
        (daemon.state / "audit" / "changes.jsonl.1.gz").write_bytes(b"what logrotate leaves")
        for _ in range(5):  # Each meets the run's checkpoints at another moment.
            daemon.client.backup(tmp_path / "backup.tar", force=True)
        assert daemon.cli("backup", "-", cwd=tmp_path).returncode == 2
        again = daemon.cli("backup", tmp_path / "backup.tar")
        weights, events = daemon.weights(busy), list(done.watch())
        assert not list(daemon.state.rglob(".backup*"))
    shutil.rmtree(old)
    shutil.rmtree(sent)

    restored = cli("restore", tmp_path / "backup.tar", "--state-dir", new / "state")

    assert (again.returncode, "--force" in again.stderr, (tmp_path / "refused.tar").exists()) == (2, True, False)
    assert (restored.returncode, restored.stdout[:16]) == (0, "Restored 4 runs.")
    assert (tmp_path / "backup.tar").stat().st_mode & 0o077 == 0
    with tarfile.open(tmp_path / "backup.tar") as tar:
        names = tar.getnames()
    assert {name.split("/")[2] for name in names if name.startswith("cache/")} == {"uploads"}
    assert {name.split("/")[4] for name in names if "/done/exports/" in name} == {"step-000004"}
    assert not [name for name in names if "busy/checkpoints/step-000400" in name]
    with closing(TeamDaemon(new, tenants, env=env)) as daemon:
        done, busy, paused = daemon.of("red").run("done"), daemon.of("red").run("busy"), daemon.client.run("paused")
        assert not daemon.client.cache().warnings
        assert list(done.watch()) == events
        assert done.download(tmp_path / "result-2")[0].read_bytes() == result.read_bytes()
        assert done.download(tmp_path / "extra-2", step=2)[0].read_bytes() == extra.read_bytes()
        assert len(done.save_images(tmp_path / "images")) == 2
        assert daemon.weights(busy) == weights
        assert not events_of(busy, "warning")
        assert (paused.status().state, paused.status().pinned) == (RUN_STATE_PAUSED, True)
        assert "backup" in [each["action"] for each in daemon.audit()]
