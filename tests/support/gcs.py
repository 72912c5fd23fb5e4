"""A stand-in on loopback for Google Cloud Storage's JSON API, Google's token service and the metadata server."""

import base64
import hashlib
import itertools
import json
import os
import re
import threading
import uuid
from urllib.parse import parse_qsl, unquote, urlsplit

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.objects import ObjectHandler, ObjectServer, files_of

MACHINE = "machine"  # The account that the metadata server hands out.


class GCSServer(ObjectServer):
    def __init__(self):
        super().__init__(Handler)
        self.buckets, self.readers = {}, {}  # `readers`: the one account that may read a bucket.
        self.accounts, self.metadata_requests = [], []  # Who made each request for data; None is anonymous.
        self.token_status, self.strays = 200, []
        self._generations, host = itertools.count(1), urlsplit(self.url).netloc
        # Every address that Google's libraries know leads here, and so, as their proxy, does any other.
        self.env = {
            "STORAGE_EMULATOR_HOST": self.url,
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), host),
            "GCE_METADATA_MTLS_MODE": "none",
            "NO_GCE_CHECK": "true",
            "CLOUDSDK_CONFIG": os.devnull,
            "GOOGLE_APPLICATION_CREDENTIALS": "",
            "https_proxy": self.url,
            "no_proxy": "127.0.0.1,localhost",
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def bucket(self, folder=None):
        """A new bucket, with the folder's files under data/."""
        self.buckets[name := uuid.uuid4().hex] = {}
        for key, data in files_of(folder, "data/").items() if folder else ():
            self.put(name, key, data)
        return name

    def put(self, bucket, key, data, **details):
        md5 = base64.b64encode(hashlib.md5(data).digest()).decode()
        usual = {"name": key, "size": str(len(data)), "md5Hash": md5, "generation": str(next(self._generations))}
        self.buckets[bucket][key] = (data, usual | details)

    def write_key(self, path, account):
        key = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        fields = {"type": "service_account", "project_id": "test", "client_email": account, "private_key": key.decode()}
        path.write_text(json.dumps(fields | {"token_uri": f"{self.url}/token"}))
        return path


class Handler(ObjectHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        if not (route := re.fullmatch(r"(?:/download)?/storage/v1/b/([^/]+)(/o)?(?:/(.+))?", url.path)):
            return self.send_metadata(url.path)
        bucket, key, query = route[1], unquote(route[3] or ""), dict(parse_qsl(url.query))
        server.accounts.append(account := self.headers.get("Authorization", "").removeprefix("Bearer ya29.") or None)
        if server.down:
            return self.fail(503, "Backend Error")
        if server.readers.get(bucket, account) != account:
            return self.fail(403 if account else 401, f"{account or 'Anonymous caller'} does not have access.")
        if (objects := server.buckets.get(bucket)) is None or (key and key not in objects):
            return self.fail(404, "Not Found")
        if not key:
            return self.send_json(self.listing(objects, query) if route[2] else {"name": bucket})
        data, details = objects[key]
        if query.get("generation", details["generation"]) != details["generation"]:
            return self.fail(404, "Not Found")
        if query.get("alt") != "media":
            return self.send_json(details)
        if "contentEncoding" in details:
            return self.answer(200, data, **{"Content-Encoding": details["contentEncoding"]})
        return self.send_content(key, data)

    def do_POST(self):
        claims = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))["assertion"]
        if (status := self.server.token_status) != 200:
            return self.send_json({"error": "invalid_grant" if status == 400 else "server_error"}, status)
        return self.send_token(json.loads(base64.urlsafe_b64decode(claims.split(".")[1] + "=="))["iss"])

    def do_CONNECT(self):
        self.server.strays.append(self.path)
        self.answer(403)

    def listing(self, objects, query):
        prefix, found = query.get("prefix", ""), {}
        for key in sorted(key for key in objects if key.startswith(prefix)):
            head, slash, _ = key.removeprefix(prefix).partition("/")
            found |= {f"{prefix}{head}/": None} if slash and query.get("delimiter") else {key: objects[key][1]}
        start = int(query.get("pageToken", 0))
        end = start + min(self.server.page_size, int(query.get("maxResults", 1000)))
        page = list(found.items())[start:end]
        return {
            "kind": "storage#objects",
            "items": [details for _, details in page if details],
            "prefixes": [name for name, details in page if not details],
            **({"nextPageToken": str(end)} if end < len(found) else {}),
        }

    def send_metadata(self, path):
        self.server.metadata_requests.append(path)
        if path.endswith("/token"):
            return self.send_token(MACHINE)
        if "service-accounts" in path:
            return self.send_json({"email": MACHINE, "scopes": []})
        text = b"googleapis.com" if "universe" in path else b"test"
        return self.answer(200, text, **{"Metadata-Flavor": "Google", "Content-Type": "text/plain"})

    def send_token(self, account):
        self.send_json({"access_token": f"ya29.{account}", "expires_in": 3600})

    def fail(self, status, message):
        self.send_json({"error": {"code": status, "message": message}}, status)
