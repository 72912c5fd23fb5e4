"""Decides whether a request comes from the page itself, in a browser of the user who started `tunerd ui`."""

import hmac
import os
import socket
from email.message import Message

from tunerd_proto.socket_owner import endpoint, owner_of

LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")


def denial(connection: socket.socket, headers: Message, method: str, given: str, secret: str) -> str:
    """Why the request is refused, or "". `given` is the first part of its path.

    The secret is in the path and not in a cookie, which a browser would also send to other ports of this machine.
    """
    host = headers.get("Host", "")
    if host.rpartition(":")[0] not in LOOPBACK_NAMES:  # Another site's name can be made to resolve to loopback.
        return "This page is served only under the address that `tunerd ui` printed."
    if not hmac.compare_digest(given.encode(errors="replace"), secret.encode()):
        return "Open the whole address that `tunerd ui` printed. It changes each time that the command starts."
    if not _is_own_user(connection):  # Others can read the address in the list of processes, as a browser's argument.
        return "This page serves only the user who started it."
    if method != "GET" and headers.get("Origin") != f"http://{host}":
        return "Another site cannot send requests to this page."
    if headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") and headers.get("Sec-Fetch-Dest") != "document":
        return "Another site cannot embed this page."
    return ""


def _is_own_user(connection: socket.socket) -> bool:
    """Root may be a relay, as under WSL. Where the kernel does not name the user, the secret alone decides."""
    ends = (endpoint(f"{host}:{port}") for host, port in (connection.getpeername(), connection.getsockname()))
    return owner_of(*ends) in (None, 0, os.geteuid())
