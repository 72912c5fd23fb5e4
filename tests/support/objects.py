"""What the stand-ins for remote stores share: ranges, a count of the bytes served, and faults."""

import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ObjectServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.down = False  # While it is set, every request gets a 503.
        # Gives how a read of the named file fails: with a status, "cut" halfway, "whole" despite a range, or "silent".
        self.fault = lambda name: None
        self.served, self.counting = Counter(), threading.Lock()  # Bytes of content, by the file's name.
        self.page_size = 1000


class ObjectHandler(BaseHTTPRequestHandler):
    def send_content(self, name, data, **headers):
        fault, status = self.server.fault(name), 200
        if isinstance(fault, int):
            return self.answer(fault)
        if fault == "silent":
            return self.rfile.read()  # Until the client gives up.
        if fault != "whole" and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            data, status = data[int(span[1]) : int(span[2]) + 1], 206
        sent = data[: len(data) // 2] if fault == "cut" else data
        with self.server.counting:
            self.server.served[name] += len(sent)
        return self.answer(status, sent, **{"Content-Length": len(data), **headers})

    def send_json(self, value, status=200, **headers):
        self.answer(status, json.dumps(value).encode(), **{"Content-Type": "application/json", **headers})

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        """Keeps the test output clean."""


def files_of(folder, prefix=""):
    return {f"{prefix}{path.relative_to(folder)}": path.read_bytes() for path in folder.rglob("*") if path.is_file()}
