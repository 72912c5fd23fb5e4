"""Keeps the processes of a run on the network that they need: on loopback, if they share a machine."""

import asyncio
import socket
from contextlib import suppress
from ipaddress import ip_address

import psutil

LOOPBACK = "127.0.0.1"
# A machine that has vanished says nothing, so it is asked: after 10 s of silence, 4 times, 5 s apart.
KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


def listening_host(address: str) -> str:
    """Where to listen, in order to be reached at `address`. A pod's own name may not resolve until it is ready."""
    with suppress(ValueError):
        return address if ip_address(address).is_loopback else ""
    return LOOPBACK if address == "localhost" else ""


def listener(address: str, port: int = 0) -> socket.socket:
    host = listening_host(address)
    is_dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, dualstack_ipv6=is_dual, backlog=socket.SOMAXCONN)


def interface_towards(address: str) -> str:
    """Empty if it cannot be told. Gloo would take the host name's, which on many machines is loopback."""
    with suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(listening_host(address) or address, 9, type=socket.SOCK_DGRAM)[
            0
        ]
        with socket.socket(family, kind) as route:
            route.connect(target)  # It sends nothing.
            own = route.getsockname()[0]
        return next(
            (name for name, entries in psutil.net_if_addrs().items() if own in (each.address for each in entries)), ""
        )
    return ""


def keep_alive(writer: asyncio.StreamWriter) -> None:
    connection = writer.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
