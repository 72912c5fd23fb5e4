"""What bounds the disk: retention, the pruning of extra exports, and a tenant's limit."""

import os
from contextlib import closing

import pytest

from tests.support.daemon import TeamDaemon, eventually
from tests.support.data import write_images
from tunerd import RefusedError
from tunerd_proto.v1 import RUN_STATE_QUEUED

LORA = "pytorch_lora_weights.safetensors"


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_extra_exports_are_pruned_and_made_again_but_no_result_only_copy_or_edited_one(daemon, make_spec, tmp_path):
    run = daemon.client.start(make_spec("steps=1000000", "checkpoint.every=0", "checkpoint.keep=2"), paused=True)
    for step in (1, 2, 3):
        paused = run.pause_at(step)
        run.resume()
        paused.wait()
        run.download(tmp_path / f"step-{step}")
    run.update({"steps": 4}).wait(applied=False)
    run.resume()
    assert run.wait().kept_steps == [3, 4]
    half = run.download(tmp_path / "half", dtype="fp16")[0].read_bytes()
    run.download(tmp_path / "edited", dtype="bf16")
    exports = daemon.state / "runs" / run.id / "exports"
    (next(exports.glob("*bf16*")) / "notes.txt").write_text("mine")

    (part,) = (each for each in daemon.client.cache().parts if each.kind == "exports")
    assert part.size_bytes > 2 * len(half)
    daemon.client.cache(prune=True)

    left = ["step-000001", "step-000002", "step-000004", "step-000004-auto-bf16"]
    assert sorted(path.name for path in exports.iterdir()) == left
    assert sorted({each.name.split("/")[1] for each in run.artifacts("exports/")}) == left
    assert run.download(tmp_path / "step-3")  # The pruned files are still known as this run's, and so replaced.
    assert run.download(tmp_path / "half-again", dtype="fp16")[0].read_bytes() == half


@pytest.mark.slow
def test_retention_goes_by_tenant_and_label_and_spares_a_pinned_run(models, images, make_spec, tmp_path):
    shared = {"allow_paths": [models["sd3"], images]}
    tenants = {"red": shared, "blue": shared | {"keep_runs": 2}}
    with closing(TeamDaemon(tmp_path, tenants, "--keep-runs=1", "--keep-labelled=ci:1s")) as daemon:
        for tenant in ("red", "blue"):
            for run_id, labels in (("chosen", {}), ("a", {}), ("b", {}), ("c", {}), ("ci", {"ci": "7"})):
                run = daemon.of(tenant).start(make_spec(), id=run_id, paused=True, labels=labels)
                if run_id == "chosen":
                    run.pin()
                run.cancel()

        def ids():
            return {run.id for run in daemon.client.list()}

        eventually(lambda: ids() == {"red:chosen", "red:c", "blue:chosen", "blue:b", "blue:c"})
        for arguments in (["chosen"], ["c", "chosen"]):
            assert "tunerd unpin" in daemon.cli("delete", *arguments, tenant="red").stderr
        daemon.cli("unpin", "chosen", tenant="red")
        eventually(lambda: ids() == {"red:c", "blue:chosen", "blue:b", "blue:c"})
        eventually(
            lambda: [each["principal"] for each in daemon.audit() if each["action"] == "delete"] == ["tunerd"] * 6
        )


@pytest.mark.slow
def test_a_tenant_over_its_disk_is_refused_and_stopped_and_goes_on_once_there_is_room(
    hub, models, images, make_spec, tmp_path
):
    hub.repos["all/sized"], env = models["sd3"], {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": hub.url}
    limit = size_of(models["sd3"]) + 5 * 10**6
    tenants = {"red": {"allow_paths": [models["sd3"], images], "max_disk": f"{limit}B"}}
    with closing(TeamDaemon(tmp_path, tenants, env=env)) as daemon:
        red, runs, cache = daemon.of("red"), daemon.state / "runs" / "@red", daemon.state / "cache" / "@red"
        (old := red.start(make_spec("model.path=all/sized"), id="old")).wait()
        usage = daemon.client.cache()
        assert [(each.runs_bytes, each.limit_bytes) for each in usage.tenants] == [(0, 0), (size_of(runs), limit)]
        assert [each.run_id for each in usage.runs] == ["red:old"]
        assert "red:old" in daemon.cli("cache").stdout
        with pytest.raises(RefusedError, match=r"Tenant red takes .* and the run needs"):
            red.start(make_spec("steps=1000000", "checkpoint.every=1", "checkpoint.keep=1000"))
        large = write_images(tmp_path / "large")
        (large / "big.png").write_bytes(os.urandom(6 * 10**6))
        (large / "big.txt").write_text("a fox")
        with pytest.raises(RefusedError, match="the upload needs"):
            red.upload(make_spec(f"datasets[0].path={large}"))

        run = red.start(make_spec("steps=1000000"))
        run.wait(step=1)
        (runs / "old" / "grown").write_bytes(bytes(6 * 10**6))
        daemon.client.start(make_spec(), paused=True)  # Any change of state has the disk measured.
        eventually(lambda: "over its max_disk" in run.status().queue.reason)
        stopped = run.status()
        assert (stopped.state, stopped.checkpoints[-1].step) == (RUN_STATE_QUEUED, stopped.step)
        assert size_of(cache / "models") > size_of(models["sd3"]) / 2  # An ended run still names that model.
        old.delete()
        run.wait(step=stopped.step + 1)

        for path in (cache / "models").rglob("*"):
            os.utime(path, (0, 0))
        red.cache(prune=True)
        assert size_of(cache / "models") < 1000
