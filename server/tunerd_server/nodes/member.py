"""The main loop of nodes above 0. They serve no API and store nothing."""

import asyncio
import hmac
import logging
from contextlib import closing, suppress
from pathlib import Path

from tunerd_proto.internal import Hello, Job, Report, Result
from tunerd_proto.version import VERSION
from tunerd_server.jobs.framing import frame, receive_frame
from tunerd_server.jobs.launcher import Launcher, first_of
from tunerd_server.jobs.network import keep_alive, own_address
from tunerd_server.nodes.cluster import Cluster
from tunerd_server.nodes.secret import CHALLENGE_BYTES, new_challenge, proof, read_node_secret
from tunerd_trainer.problems import ProblemError

log = logging.getLogger(__name__)

STOPPED_EXIT_CODE = 143
RETRY_SECONDS, ANSWER_SECONDS = 0.25, 30
NO_STALL_TIMEOUT = 10**9  # Only rank 0 reports progress, and node 0 watches it for stalls.


async def run_member_node(cluster: Cluster, secret_file: Path, stop: asyncio.Event, stop_deadline: float) -> int:
    """Returns the exit code."""
    node_0 = f"{cluster.address}:{cluster.port}"
    log.info("Node %d of %d: looking for node 0 at %s.", cluster.node_rank, cluster.nodes, node_0)
    with closing(Launcher(NO_STALL_TIMEOUT)) as launcher:
        while offer := await first_of(_next_job(cluster, secret_file), _stopped(stop)):
            job, reader, writer = offer
            with closing(writer):
                if not job.HasField("train"):
                    log.info("Node 0 has failed; see its log." if job.leave else "Node 0 has finished.")
                    return job.leave
                log.info("Training in %s.", job.run_folder)
                job.launch.own_address = own_address(writer)
                await first_of(_train(launcher, job, writer), _hung_up(reader), _leave(stop, stop_deadline, writer))
            if stop.is_set():
                break
    return STOPPED_EXIT_CODE


async def _next_job(
    cluster: Cluster, secret_file: Path
) -> tuple[Job, asyncio.StreamReader, asyncio.StreamWriter] | None:
    last_warning = ""
    while True:
        with suppress(OSError):
            reader, writer = await asyncio.open_connection(cluster.address, cluster.port)
            keep_alive(writer)
            if warning := await _authenticate(cluster.node_rank, secret_file, reader, writer):
                if warning != last_warning:
                    log.warning("%s Trying again.", last_warning := warning)
            elif (data := await receive_frame(reader)) is not None:
                return Job.FromString(data), reader, writer
            writer.close()
        await asyncio.sleep(RETRY_SECONDS)


async def _authenticate(
    rank: int, secret_file: Path, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> str:
    """Returns what went wrong, or an empty string. A job names files to read and write, so node 0 proves itself too."""
    hello = Hello(node_rank=rank, version=VERSION, challenge=new_challenge())
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            challenges = await reader.readexactly(CHALLENGE_BYTES) + hello.challenge
            secret = read_node_secret(secret_file)  # Only now, since node 0 makes the file when it starts.
            hello.proof = proof(secret, rank, challenges)
            writer.write(frame(hello))
            answer = await reader.readexactly(len(hello.proof))
    except ProblemError as error:
        return f"{error.problems[0].reason} Every node needs node 0's --state-dir, or the same --node-secret-file."
    except (TimeoutError, asyncio.IncompleteReadError):
        return (
            f"Node 0 did not accept this node. It needs the same version, the same {secret_file} and a rank of its own."
        )
    return "" if hmac.compare_digest(answer, proof(secret, 0, challenges)) else "Node 0 did not prove the secret."


async def _train(launcher: Launcher, job: Job, writer: asyncio.StreamWriter) -> None:
    async with launcher.launch(None) as process:
        process.send(job)
        try:
            await process.result(lambda event: writer.write(frame(Report(event=event))))
        except ProblemError as error:
            log.warning("%s", error)
            writer.write(frame(Report(result=Result(problems=error.problems))))
        await asyncio.Event().wait()  # To end the processes now would raise a second, misleading error on node 0.


async def _hung_up(reader: asyncio.StreamReader) -> None:
    await receive_frame(reader)


async def _stopped(stop: asyncio.Event) -> None:
    await stop.wait()


async def _leave(stop: asyncio.Event, deadline: float, writer: asyncio.StreamWriter) -> None:
    """Tells node 0 that this node is stopping, then waits: node 0 may need this node in order to save the run."""
    await stop.wait()
    writer.write(frame(Report()))
    await asyncio.sleep(deadline)
