"""State folders that earlier releases wrote must open whole."""

import json
import sqlite3
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.daemon import Daemon
from tests.support.web_uis import metadata_of
from tunerd import load_spec
from tunerd_server.store.database import FORMAT_VERSION

STORED = Path(__file__).parents[1] / "stored"


def rows_of(database):
    with closing(sqlite3.connect(database)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0], list(db.iterdump())


@pytest.mark.skipif(sys.platform != "linux", reason="the stored paths go through /proc")
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_state_folder_opens_and_its_runs_resume(version, tmp_path):
    with tarfile.open(STORED / f"format-{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    stored = rows_of(tmp_path / "state" / "tunerd.db")
    daemon = Daemon(tmp_path)
    client = daemon.client

    def lora_of(run_id):
        return torch.cat(
            [weight.flatten() for weight in load_file(client.run(run_id).download(tmp_path / run_id)[0]).values()]
        )

    try:
        events = json.loads((tmp_path / "events.json").read_text())
        assert {run.id: run.last_sequence for run in client.list()} == events
        assert {run.tenant for run in client.list()} == {"admin"}
        copies = [rows_of(path) for path in daemon.state.glob("tunerd.db.format-*")]
        assert copies == ([(version, stored[1])] if version < FORMAT_VERSION else [])
        assert len(list(client.run("finished").watch())) == events["finished"]
        assert len(client.run("finished").save_images(tmp_path / "images")) == 2
        assert client.run("finished").status().kept_steps == [4, 8]
        assert [each.step for each in client.run("finished").validations()] == [0, 8]
        # One begins at step 0 and one at a checkpoint. Each has the finished run's swap and update still to come.
        for run_id in ("paused", "halfway"):
            client.run(run_id).resume()
            assert client.run(run_id).wait().dataset_revision == 2
            # Not bit for bit, since the archive may be from other hardware.
            assert (lora_of(run_id) - lora_of("finished")).norm() < 0.01 * lora_of("finished").norm()
        assert metadata_of(tmp_path / "finished" / "pytorch_lora_weights.safetensors")["ss_steps"] == "8"
        # Only the rate was written down, so a new run gets the betas of its own optimizer.
        spec = load_spec(client.run("finished").written_spec(4), ["optimizer.name=lion"])
        optimizer = client.start(spec, origin=("finished", 4), paused=True).status().spec.optimizer
        assert (optimizer.learning_rate, list(optimizer.betas)) == (1e-2, [0.9, 0.99])
    finally:
        daemon.close()
