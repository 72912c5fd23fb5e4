"""A stand-in for the Hugging Face Hub on loopback, which serves folders and records what is fetched or pushed."""

import base64
import hashlib
import json
import re
import threading
import uuid
from urllib.parse import unquote, urlsplit

from tests.support.hub_datasets import DatasetRepo, answer_dataset
from tests.support.objects import ObjectHandler, ObjectServer

COMMIT = "c0ffee" + "0" * 34


class Hub(ObjectServer):
    def __init__(self):
        super().__init__(Handler)
        self.repos, self.datasets, self.gated, self.fetched = {}, {}, set(), []
        self.serves_weights = threading.Event()  # While it is clear, a download of weights hangs.
        self.serves_weights.set()
        self.private, self.pushed, self.denied = {}, {}, set()
        self.account, self.readers, self.authorizations = {}, {}, []  # `readers`: the one token for a private repo.
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def dataset(self, files, owner="acme"):
        """The name of a new dataset repository, whose first commit has these bytes by name."""
        self.datasets[name := f"{owner}/{uuid.uuid4().hex[:12]}"] = DatasetRepo()
        self.datasets[name].commit(files)
        return name


class Handler(ObjectHandler):
    def do_GET(self):
        if answer_dataset(self):
            return
        hub, path = self.server, unquote(urlsplit(self.path).path)
        info = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(?:revision|tree)/(.+))?", path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        repo, revision = (info or file).groups()[:2] if info or file else (None, None)
        authorization = self.headers.get("Authorization")
        hub.authorizations += [] if path == "/api/agent-harnesses" else [authorization]  # The client's own lookup.
        if hub.down:
            self.answer(503)
        elif path == "/api/whoami-v2":
            self.answer(200, json.dumps(hub.account).encode())
        elif check := re.fullmatch(r"/api/models/(.+)/auth-check/write", path):
            is_there = check[1] in hub.repos or check[1] in hub.private
            status = 403 if check[1] in hub.denied else 200 if is_there else 404
            self.answer(status, **{"X-Error-Code": "RepoNotFound"} if status == 404 else {})
        elif repo not in hub.repos or (repo in hub.readers and authorization != f"Bearer {hub.readers[repo]}"):
            self.answer(404, **{"X-Error-Code": "RepoNotFound"})
        elif revision not in (None, "main", COMMIT):
            self.answer(404, **{"X-Error-Code": "RevisionNotFound"})
        elif info:
            files = [each for each in hub.repos[repo].rglob("*") if each.is_file()]
            siblings = [
                {"rfilename": str(each.relative_to(hub.repos[repo])), "size": each.stat().st_size} for each in files
            ]
            tree = [{"type": "file", "path": each["rfilename"], "size": each["size"], "oid": ""} for each in siblings]
            answer = tree if "/tree/" in path else {"id": repo, "sha": COMMIT, "siblings": siblings}
            self.answer(200, json.dumps(answer).encode())
        elif repo in hub.gated:
            self.answer(401, **{"X-Error-Code": "GatedRepo"})
        else:
            data = (hub.repos[repo] / file[3]).read_bytes()
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                self.answer(206, data[int(span[1]) : int(span[2]) + 1])
                return
            if file[3].endswith(".safetensors"):
                hub.serves_weights.wait()
            hub.fetched.append((repo, file[3]))
            self.answer(200, data, **{"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'})

    do_HEAD = do_GET

    def do_POST(self):
        hub, body, answer = self.server, self.rfile.read(int(self.headers["Content-Length"])), {}
        if self.path.startswith("/api/datasets/"):
            return answer_dataset(self, body.decode())
        action = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(preupload|commit)/main", urlsplit(self.path).path)
        if self.path == "/api/repos/create":
            request = json.loads(body)
            if (repo := f"{request['organization']}/{request['name']}") in hub.denied:
                return self.answer(403)
            hub.private[repo], answer = request["visibility"] == "private", {"url": f"{hub.url}/{repo}"}
        elif action and action[2] == "preupload":
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [{"path": each["path"], **regular} for each in json.loads(body)["files"]]}
        elif action:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.pushed[action[1]] = {each["path"]: base64.b64decode(each["content"]) for each in files}
            answer = {"commitUrl": f"{hub.url}/{action[1]}/commit/{COMMIT}", "commitOid": COMMIT}
        return self.answer(200, json.dumps(answer).encode())
