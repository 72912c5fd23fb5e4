"""Tells whether a caller on loopback is the user that the daemon runs as."""

import os
from contextlib import suppress
from urllib.parse import unquote

import psutil

from tunerd_proto.socket_owner import Endpoint, endpoint, owner_of


def is_own_user(peer: str, listening: str) -> bool:
    """`peer` is gRPC's name for the caller, such as `ipv4:127.0.0.1:40000`. `listening` is the daemon's HOST:PORT."""
    if peer.startswith("unix:"):  # The socket file's permissions keep other users out.
        return True
    client = endpoint(unquote(peer).partition(":")[2])
    server = endpoint(listening.replace("localhost", "127.0.0.1" if client.host.version == 4 else "::1"))
    owner = owner_of(client, server)
    return _is_in_own_process(client, server) if owner is None else owner == os.geteuid()


def _is_in_own_process(client: Endpoint, server: Endpoint) -> bool:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            for each in process.net_connections("tcp") if process.uids().effective == os.geteuid() else ():
                ends = [endpoint(f"{end.ip}:{end.port}") for end in (each.laddr, each.raddr) if end]
                if ends == [client, server]:
                    return True
    return False
