import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import grpc
import pytest

from tunerd import Client, TimedOutError
from tunerd_proto.v1 import OPERATION_STATE_SUCCEEDED, Operation

HEADERS, RST_STREAM, SETTINGS, PREFACE = 1, 3, 4, 24


def frame(kind, flags=0, stream=0, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def reset_every_stream(listener, resets):
    """As a proxy does to a call that has been silent for too long."""
    with suppress(OSError), listener.accept()[0] as connection, connection.makefile("rb") as incoming:
        incoming.read(PREFACE)
        connection.sendall(frame(SETTINGS) + frame(SETTINGS, flags=1))
        while head := incoming.read(9):
            incoming.read(int.from_bytes(head[:3]))
            if head[3] == HEADERS:
                resets.append(stream := int.from_bytes(head[5:]))
                connection.sendall(frame(RST_STREAM, stream=stream, payload=bytes(4)))


def test_a_wait_that_a_proxy_resets_is_sent_again():
    with closing(socket.create_server(("127.0.0.1", 0))) as listener:
        threading.Thread(target=reset_every_stream, args=(listener, resets := []), daemon=True).start()
        with Client(f"127.0.0.1:{listener.getsockname()[1]}") as client:
            client._connection._has_answered = True

            with pytest.raises(TimedOutError):
                client.operation("any").wait(timeout=2)

    assert len(resets) > 1


def test_a_wait_without_a_timeout_outlasts_a_proxys_deadline():
    calls = []

    def wait_operation(request, context):
        calls.append(request)
        if len(calls) == 1:
            context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "upstream request timeout")
        return Operation(id="any", state=OPERATION_STATE_SUCCEEDED).SerializeToString()

    server = grpc.server(ThreadPoolExecutor(1))
    methods = {"WaitOperation": grpc.unary_unary_rpc_method_handler(wait_operation)}
    server.add_registered_method_handlers("tunerd.v1.TunerService", methods)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with Client(f"127.0.0.1:{port}") as client:
            client._connection._has_answered = True
            assert client.operation("any").wait().id == "any"
    finally:
        server.stop(None)

    assert len(calls) == 2
