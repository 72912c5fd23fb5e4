"""Tells whether a caller on loopback is the user that the daemon runs as."""

import ipaddress
import os
import socket
import struct
import sys
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple
from urllib.parse import unquote

import psutil

# From Linux's sock_diag(7).
NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, TCP_ESTABLISHED, ANY = 4, 20, 1, 1, 2**32 - 1
REPLY = struct.Struct("=4xH10x xB2x 48x 12xI")  # The message's type, the socket's state, and its owner.


class Endpoint(NamedTuple):
    host: IPv4Address | IPv6Address
    port: int


def is_own_user(peer: str, listening: str) -> bool:
    """`peer` is gRPC's name for the caller, such as `ipv4:127.0.0.1:40000`. `listening` is the daemon's HOST:PORT."""
    if peer.startswith("unix:"):  # The socket file's permissions keep other users out.
        return True
    client = _endpoint(unquote(peer).partition(":")[2])
    server = _endpoint(listening.replace("localhost", "127.0.0.1" if client.host.version == 4 else "::1"))
    owner = _owner_of(client, server)
    return _is_in_own_process(client, server) if owner is None else owner == os.geteuid()


def _endpoint(address: str) -> Endpoint:
    text, _, port = address.rpartition(":")
    host = ipaddress.ip_address(text.strip("[]"))
    return Endpoint(getattr(host, "ipv4_mapped", None) or host, int(port))


def _owner_of(client: Endpoint, server: Endpoint) -> int | None:
    """The user id of the client's socket. None where the kernel does not say, as on macOS and under gVisor."""
    if sys.platform != "linux":
        return None
    family = socket.AF_INET if client.host.version == 4 else socket.AF_INET6
    request = struct.pack("=BB2xI", family, socket.IPPROTO_TCP, ANY)
    request += struct.pack("!HH16s16s4xII", client.port, server.port, client.host.packed, server.host.packed, ANY, ANY)
    with (
        suppress(OSError, struct.error),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.send(struct.pack("=IHH8x", 16 + len(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST) + request)
        kind, state, owner = REPLY.unpack_from(kernel.recv(4096))
        if kind == SOCK_DIAG_BY_FAMILY and state == TCP_ESTABLISHED:  # A closed socket is reported as root's.
            return int(owner)
    return None


def _is_in_own_process(client: Endpoint, server: Endpoint) -> bool:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            for each in process.net_connections("tcp") if process.uids().effective == os.geteuid() else ():
                ends = [_endpoint(f"{end.ip}:{end.port}") for end in (each.laddr, each.raddr) if end]
                if ends == [client, server]:
                    return True
    return False
