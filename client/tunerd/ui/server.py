"""The HTTP server of the live page."""

import json
import re
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from itertools import chain
from urllib.parse import parse_qs, urlsplit

from tunerd.client.client import Client
from tunerd.errors import NotFoundError, RefusedError, TunerdError, UnreachableError
from tunerd.ui import actions, downloads, pages
from tunerd.ui.access import denial
from tunerd.ui.query import Query

MAX_BODY_BYTES = 2**20
HEADERS = {
    "Content-Security-Policy": f"{pages.POLICY}; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
STATUSES = {NotFoundError: 404, RefusedError: 400, UnreachableError: 502}
ASSETS = {"live.js": "text/javascript", "live.css": "text/css"}


class PageServer(ThreadingHTTPServer):
    request_queue_size = 64  # A page asks for many images at once.

    def __init__(self, client: Client, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), Handler)
        except OSError as error:
            raise RefusedError(f"Port {port} cannot be used: {error.strerror}. Give another --port.") from None
        self.client, self.secret = client, secrets.token_urlsafe(24)
        self.url = f"http://127.0.0.1:{self.server_port}/{self.secret}/"


class Handler(BaseHTTPRequestHandler):
    server: PageServer
    timeout = 60

    def do_GET(self) -> None:
        with suppress(ConnectionError, TimeoutError):  # The browser has moved on.
            self._answer()

    do_POST = do_GET

    def log_message(self, format: str, *arguments: object) -> None:
        """Logs nothing, since every path contains the secret."""

    def _answer(self) -> None:
        url = urlsplit(self.path)
        given, slash, name = url.path.removeprefix("/").partition("/")
        if why := denial(self.connection, self.headers, self.command, given, self.server.secret):
            return self._send_text(HTTPStatus.FORBIDDEN, "text/plain", why)
        if not slash:  # The page's links are relative.
            return self._send(HTTPStatus.FOUND, {"Location": f"/{given}/"}, [])
        try:
            if self.command == "POST":
                return self._act(name)
            return self._show(name, Query(parse_qs(url.query)))
        except TunerdError as error:
            status = next((code for kind, code in STATUSES.items() if isinstance(error, kind)), 500)
            return self._send_text(status, "text/plain", str(error))

    def _show(self, name: str, query: Query) -> None:
        client = self.server.client
        if name in pages.PAGES:
            self._send_text(HTTPStatus.OK, "text/html", pages.PAGES[name](client, query))
        elif name in ASSETS:
            self._send_text(HTTPStatus.OK, ASSETS[name], files("tunerd.ui").joinpath(name).read_text())
        elif name in downloads.FILES:
            headers, chunks = downloads.FILES[name](client, query)
            first = next(chunks, b"")  # Raises while an error can still be sent.
            with suppress(TunerdError):  # Closing the connection short of its length tells the browser.
                if headers["Content-Type"].startswith("video/") and (part := self._wanted_part(len(first))):
                    self._send_part(headers, first, part)  # A clip comes as one chunk.
                else:
                    self._send(HTTPStatus.OK, headers, chain([first], chunks))
        else:
            raise NotFoundError("There is no such page.")

    def _wanted_part(self, size: int) -> range:
        """Safari plays a clip only if it can ask for parts. Empty if the whole is to be sent."""
        match = re.fullmatch(r"bytes=([0-9]{1,18})-([0-9]{0,18})", self.headers.get("Range", ""))
        return range(size)[int(match[1]) : int(match[2] or size) + 1] if match else range(0)

    def _send_part(self, headers: dict[str, str], data: bytes, part: range) -> None:
        place = {"Content-Range": f"bytes {part[0]}-{part[-1]}/{len(data)}", "Content-Length": str(len(part))}
        self._send(HTTPStatus.PARTIAL_CONTENT, headers | place, [data[part.start : part.stop]])

    def _act(self, name: str) -> None:
        length = self.headers.get("Content-Length", "")
        if not (length.isdecimal() and len(length) < 10 and int(length) <= MAX_BODY_BYTES):
            raise RefusedError("The request is larger than 1 MiB, or does not give its length.")
        form = Query(parse_qs(self.rfile.read(int(length)).decode(errors="replace")))
        if name not in actions.ACTIONS:
            raise NotFoundError("There is no such action.")
        answer = actions.ACTIONS[name](self.server.client.run(form.text("run")), form)
        self._send_text(HTTPStatus.OK, "application/json", json.dumps(answer))

    def _send_text(self, status: int, kind: str, text: str) -> None:
        data = text.encode(errors="replace")
        self._send(status, {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(data))}, [data])

    def _send(self, status: int, headers: Mapping[str, str], chunks: Iterable[bytes]) -> None:
        self.send_response(status)
        for name, value in (HEADERS | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(chunk)
