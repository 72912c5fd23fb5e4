import json
import os
import shutil
from contextlib import closing

import pytest

from tests.support.daemon import Daemon, eventually
from tests.support.data import write_images
from tunerd import FailedError


def files_of(daemon, kind):
    return set((daemon.state / "cache" / kind).glob("*/*"))


def prepared(daemon, spec):
    """A run that has saved a step, and is paused."""
    run = daemon.client.start(spec)
    run.wait(step=1)
    run.pause()
    return run


def end_soon(run):
    run.update({"steps": run.status().step + 20}).wait(applied=False)
    run.resume()
    return run.wait()


@pytest.mark.slow
def test_pruning_leaves_what_a_run_needs_and_nothing_else(own_daemon, make_spec, tmp_path):
    daemon = own_daemon
    kept, spent, sent = (write_images(tmp_path / str(seed), seed=seed) for seed in range(3))
    ended = daemon.client.start(make_spec(f"datasets[0].path={spent}", "validation.split=2", "steps=8"))
    loss, spent_latents = ended.wait().last_validation.loss, files_of(daemon, "latents")
    paused = prepared(daemon, make_spec(f"datasets[0].path={kept}", "datasets[0].flip=yes", "steps=100000"))
    waiting = daemon.client.start(daemon.client.upload(make_spec(f"datasets[0].path={sent}")), paused=True)
    needed, uploads = files_of(daemon, "latents") - spent_latents, files_of(daemon, "uploads")
    daemon.client.upload(make_spec(f"datasets[0].path={spent}"))
    for path in files_of(daemon, "uploads"):
        os.utime(path, (0, 0))
    daemon.client.upload(make_spec(f"datasets[0].path={kept}"))
    recent = {path for path in files_of(daemon, "uploads") if path.stat().st_mtime}
    shutil.rmtree(kept)

    before = {part["kind"]: part for part in json.loads(daemon.cli("cache", "--json").stdout)["parts"]}
    pruned = daemon.cli("cache", "--prune")

    assert (len(needed), int(before["latents"]["files"])) == (14, 21)
    assert int(before["latents"]["needed_bytes"]) == sum(path.stat().st_size for path in needed)
    assert (files_of(daemon, "latents"), files_of(daemon, "uploads")) == (needed, uploads | recent)
    assert pruned.stdout.startswith("Removed ")
    assert not end_soon(paused).problems
    waiting.resume()
    assert waiting.wait().revisions[0].images == 7
    assert ended.validate().loss == pytest.approx(loss, rel=1e-5)


@pytest.mark.slow
def test_a_size_cap_prunes_a_runs_entries_once_it_has_ended_and_not_before(make_spec, tmp_path):
    with closing(Daemon(tmp_path)) as daemon:
        data = write_images(tmp_path / "data")
        run_id = prepared(daemon, make_spec(f"datasets[0].path={data}", "steps=100000")).id
    shutil.rmtree(data)
    max(files_of(daemon, "texts")).unlink()  # The run has to encode, but must not turn to windows without its files.
    daemon = Daemon(tmp_path, "--cache-size=1kB")
    try:
        run = daemon.client.run(run_id)
        eventually(lambda: "everything in it is in use" in daemon.log() and not files_of(daemon, "scans"))
        assert (len(files_of(daemon, "latents")), daemon.client.cache().limit_bytes) == (7, 1000)

        end_soon(run)

        eventually(lambda: not files_of(daemon, "latents") and not files_of(daemon, "texts"))
    finally:
        daemon.close()


def test_a_fork_that_keeps_images_which_have_changed_and_been_pruned_fails_and_a_swap_solves_it(
    daemon, make_spec, tmp_path
):
    data = write_images(tmp_path / "data", seed=400)
    (parent := daemon.client.start(make_spec(f"datasets[0].path={data}"))).wait()
    daemon.client.cache(prune=True)
    write_images(data, seed=401)

    spec = make_spec(f"datasets[0].path={data}", "steps=8")
    fork = daemon.client.start(spec, origin=(parent.id, 4), keep_data=True)

    with pytest.raises(FailedError, match="swap the run"):
        fork.wait(timeout=120)
    fork.swap([{"path": data}]).wait(applied=False)
    fork.resume()
    assert fork.wait().dataset_revision == 2
