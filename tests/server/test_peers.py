import os
import socket
import sys
from contextlib import closing

import pytest

from tunerd_server.api import peers


@pytest.fixture(params=["127.0.0.1", "::1"])
def connection(request):
    host, family = request.param, socket.AF_INET6 if ":" in request.param else socket.AF_INET
    try:
        server = socket.create_server((host, 0), family=family)
    except OSError:
        pytest.skip("this machine has no such address")
    with server, socket.create_connection(server.getsockname()[:2]) as client, closing(server.accept()[0]):
        name = f"ipv6:%5B{host}%5D" if ":" in host else f"ipv4:{host}"
        yield client, f"{name}:{client.getsockname()[1]}", f"localhost:{server.getsockname()[1]}"


@pytest.mark.parametrize("platform", [sys.platform, "darwin"])
def test_a_caller_is_known_by_its_open_socket(platform, connection, monkeypatch):
    client, peer, listening = connection
    own = os.geteuid()
    monkeypatch.setattr(sys, "platform", platform)

    assert peers.is_own_user(peer, listening)
    monkeypatch.setattr(os, "geteuid", lambda: own + 1)
    assert not peers.is_own_user(peer, listening)
    client.close()
    for uid in (own, 0):  # The kernel says that a closed socket is root's.
        monkeypatch.setattr(os, "geteuid", lambda uid=uid: uid)
        assert not peers.is_own_user(peer, listening)
