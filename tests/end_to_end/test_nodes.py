"""Two launchers on loopback, as two machines that share a file system."""

import hmac
import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import psutil
import pytest
from google.protobuf.json_format import MessageToDict

from tests.conftest import DEVICE
from tests.support.daemon import TUNERD, Daemon, cli, events_of, eventually, first_event, is_gone
from tests.support.shards import write_shards
from tunerd import RefusedError
from tunerd_proto.internal.job_pb2 import Hello, Job
from tunerd_proto.version import VERSION
from tunerd_server.jobs.framing import frame, read_frame

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="nodes on one machine would share its GPUs")

LORA = "pytorch_lora_weights.safetensors"


@pytest.fixture
def node_env():
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"PET_NNODES": "2", "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free.getsockname()[1])}
    return lambda rank, each="auto": shared | {"PET_NODE_RANK": str(rank), "PET_NPROC_PER_NODE": each}


@pytest.fixture
def launch(tmp_path):
    with ExitStack() as stack:

        def launch(env, *arguments):
            log = stack.enter_context((tmp_path / f"node-{env['PET_NODE_RANK']}.log").open("a"))
            process = psutil.Popen([*TUNERD, *map(str, arguments)], env=os.environ | env, stdout=log, stderr=log)
            stack.callback(lambda: process.poll() is None and process.kill())
            return process

        yield launch


@pytest.mark.slow
def test_the_same_command_on_two_nodes_finishes_one_run(daemon, make_spec, spec_file, node_env, launch, tmp_path):
    twin = daemon.client.start(make_spec("processes=2"))
    twin.wait()
    twin.download(tmp_path / "twin")

    # One thread each, as the twin's two processes have on two cores.
    threads = {"OMP_NUM_THREADS": str(max(1, daemon.client.capabilities().machine.threads // 2))}
    nodes = [launch(node_env(rank) | threads, "train", spec_file, "--output", tmp_path / "out") for rank in (1, 0)]

    assert [node.wait(300) for node in nodes] == [0, 0]
    assert (tmp_path / "out" / LORA).read_bytes() == (tmp_path / "twin" / LORA).read_bytes()
    assert "2 processes" in (tmp_path / "node-0.log").read_text()
    assert "Traceback" not in (tmp_path / "node-1.log").read_text()


@pytest.mark.full
def test_when_the_run_fails_every_node_does(spec_file, node_env, launch, tmp_path):
    diverging = ("--set=method=full", "--set=steps=50", "--set=optimizer.learning_rate=1e30")

    nodes = [launch(node_env(rank), "train", spec_file, "--output", tmp_path / "out", *diverging) for rank in (1, 0)]

    assert [node.wait(300) for node in nodes] == [1, 1]
    assert "not finite in 5 steps" in (tmp_path / "node-0.log").read_text()


@pytest.mark.full
def test_a_run_waits_for_its_nodes_and_outlives_their_loss(make_spec, node_env, launch, tmp_path):
    spec = make_spec("method=full", "sharding=always", "steps=40", "batch_size=5", "checkpoint.every=0")

    def start_node():
        return launch(node_env(1, "2"), "serve", "--state-dir", tmp_path / "state")

    with closing(Daemon(tmp_path, env=node_env(0, "2"))) as daemon:
        with pytest.raises(RefusedError, match="only 2 can run on cpu on each of 2 nodes"):
            daemon.client.check(make_spec("processes=3"))
        first = daemon.client.start(spec)
        assert first_event(first, "waiting_for").waiting_for.code == "NODES_ABSENT"
        node = start_node()
        undisturbed = daemon.weights(first)

        run = daemon.client.start(spec)
        run.wait(step=3)
        family = node.children(recursive=True)
        node.kill()
        eventually(lambda: all(map(is_gone, family)))
        node = start_node()
        run.wait(step=11)
        node.terminate()
        assert first_event(run, "checkpoint").step >= 11
        node.kill()
        node = start_node()
        run.wait(step=25)
        node.terminate()  # As when all the pods are told to stop.
        assert daemon.stop() == 0
        assert node.wait(60) == 143
        daemon.start()
        saved = run.status().checkpoints[-1].step
        start_node()

        assert daemon.weights(run) == undisturbed
        assert run.status().spec.processes == 4
        assert saved >= 25
        assert [event.warning.reason for event in events_of(run, "warning")] == ["Node 1 was lost."] * 2


@pytest.mark.slow
def test_a_node_is_told_nothing_until_it_proves_the_secret_and_has_the_same_version(make_spec, node_env, tmp_path):
    def call(secret, version=VERSION, replayed=None):
        with socket.create_connection(("127.0.0.1", int(node_env(0)["PET_MASTER_PORT"]))) as node:
            challenge = node.recv(32, socket.MSG_WAITALL)
            proof = replayed or hmac.digest(secret, b"1:" + challenge + bytes(32), "sha256")
            node.sendall(frame(Hello(node_rank=1, version=version, challenge=bytes(32), proof=proof)))
            return proof, node.recv(32, socket.MSG_WAITALL)

    with closing(Daemon(tmp_path, env=node_env(0))) as daemon:
        file, run = daemon.state / "runs" / ".node-secret", daemon.client.start(make_spec())
        first_event(run, "waiting_for")

        assert call(b"a guess at the secret")[1] == b""
        eventually(lambda: "Node 1 did not prove the secret" in run.status().waiting_for.fix)
        proof, answer = call(file.read_bytes(), "0.0.1")
        assert answer == call(b"", replayed=proof)[1] == b""
        call(file.read_bytes(), "0.0.1")
        eventually(lambda: run.status().waiting_for.fix.startswith("Node 1 has tunerd 0.0.1; install "))
        assert len(call(file.read_bytes())[1]) == 32
        assert file.stat().st_mode & 0o077 == 0


def test_a_node_takes_no_job_from_a_node_0_that_does_not_prove_the_secret(node_env, launch, tmp_path):
    (tmp_path / "secret").write_text("the secret of the real nodes")
    with socket.create_server(("127.0.0.1", int(node_env(0)["PET_MASTER_PORT"]))) as impostor:
        node = launch(node_env(1), "serve", "--node-secret-file", tmp_path / "secret")
        with impostor.accept()[0] as connection:
            connection.sendall(bytes(32))
            hello = read_frame(connection)
            connection.sendall(Hello.FromString(hello).proof + frame(Job(leave=0)))
        impostor.accept()[0].close()  # It calls again, and so has not obeyed.

    assert node.poll() is None
    assert b"real nodes" not in hello
    assert "Node 0 did not prove the secret" in (tmp_path / "node-1.log").read_text()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"PET_NNODES": "1:4"}, "PET_NNODES is '1:4'. Give one number"),
        ({"PET_NODE_RANK": "2"}, "from 0 to 1"),
        ({"PET_MASTER_ADDR": ""}, "PET_MASTER_ADDR is not set"),
    ],
)
def test_variables_that_describe_no_cluster_are_refused(changes, words, node_env, tmp_path):
    result = cli("serve", "--state-dir", tmp_path, env=node_env(0) | changes)

    assert result.returncode == 2
    assert words in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, True], ids=["a folder", "two windows of shards"])
def test_the_library_trains_under_torchrun(streams, daemon, make_spec, tmp_path):
    shards = (f"datasets[0].path={write_shards(tmp_path / 'data', [20] * 4)}", "datasets[0].stream=true")
    spec = make_spec("processes=2", *(*shards, "batch_size=64", "steps=6") * streams)
    (twin := daemon.client.start(spec)).wait()
    twin.download(tmp_path / "twin")
    (tmp_path / "spec.json").write_text(json.dumps(MessageToDict(spec, preserving_proto_field_name=True)))
    program = "import tunerd, tunerd_trainer.library as library; library.train(tunerd.load_spec('spec.json'), 'run')"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--no-python"]
    threads = {"OMP_NUM_THREADS": str(max(1, daemon.client.capabilities().machine.threads // 2))}

    subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", sys.executable, "-c", program],
        cwd=tmp_path,
        env=os.environ | threads,
        check=True,
    )

    assert next(tmp_path.glob(f"run/exports/*/{LORA}")).read_bytes() == (tmp_path / "twin" / LORA).read_bytes()
