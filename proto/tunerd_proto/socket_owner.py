"""Finds which user is at the other end of a connection on loopback, for the daemon and for `tunerd ui`."""

import ipaddress
import socket
import struct
import sys
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

# From Linux's sock_diag(7).
NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, TCP_ESTABLISHED, ANY = 4, 20, 1, 1, 2**32 - 1
REPLY = struct.Struct("=4xH10x xB2x 48x 12xI")  # The message's type, the socket's state, and its owner.


class Endpoint(NamedTuple):
    host: IPv4Address | IPv6Address
    port: int


def endpoint(address: str) -> Endpoint:
    text, _, port = address.rpartition(":")
    host = ipaddress.ip_address(text.strip("[]"))
    return Endpoint(getattr(host, "ipv4_mapped", None) or host, int(port))


def owner_of(client: Endpoint, server: Endpoint) -> int | None:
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
