"""Chooses the addresses that a run's processes use: only loopback, if they share a machine."""

import asyncio
import socket
from contextlib import suppress
from ipaddress import ip_address

import psutil

LOOPBACK = "127.0.0.1"
# A machine that has vanished closes no connection, so send keepalives: after 10 s of silence, 4 probes, 5 s apart.
KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}


def listening_host(address: str) -> str:
    """Where to listen, in order to be reached at `address`. A pod's own name may not resolve until it is ready."""
    with suppress(ValueError):
        return address if ip_address(address).is_loopback else ""
    return LOOPBACK if address == "localhost" else ""


def listener(address: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def own_address(writer: asyncio.StreamWriter) -> str:
    return str(writer.get_extra_info("sockname")[0])


def interface_of(address: str) -> str:
    """Returns the name of the network interface that has `address`, or an empty string."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if address in (each.address for each in entries)), "")


def keep_alive(writer: asyncio.StreamWriter) -> None:
    connection = writer.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
