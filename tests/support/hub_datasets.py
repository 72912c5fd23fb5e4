"""The routes of the Hub's stand-in that serve dataset repositories."""

import hashlib
import re
import uuid
from urllib.parse import parse_qsl, unquote, urlsplit

API = re.compile(r"/api/datasets/([^/]+/[^/]+)/(auth-check|revision|tree|paths-info)(?:/([^/]+))?(?:/([^/]+))?")
CONTENT = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")
LFS_SUFFIXES = (".png", ".parquet", ".tar", ".zip", ".bin")


class DatasetRepo:
    def __init__(self):
        self.commits, self.branches = {}, {}

    def commit(self, files, branch="main"):
        """`files` are all that the commit has, as bytes by name."""
        self.branches[branch] = commit = hashlib.sha1(uuid.uuid4().bytes).hexdigest()
        self.commits[commit] = dict(files)
        return commit


def answer_dataset(handler, form=""):
    """Returns whether the request was about a dataset."""
    url = urlsplit(handler.path)
    if route := API.fullmatch(url.path) or CONTENT.fullmatch(url.path):
        _answer(handler, *map(unquote, route.groups("")), dict(parse_qsl(form or url.query)))
    return bool(route)


def _answer(handler, name, action, revision, path, query):
    hub, authorization = handler.server, handler.headers.get("Authorization")
    hub.authorizations.append(authorization)
    is_reader = name in hub.readers and authorization == f"Bearer {hub.readers[name]}"
    if hub.down:
        return handler.answer(503)
    if name not in hub.datasets or (name in hub.readers and name not in hub.gated and not is_reader):
        return _refuse(handler, 404, "RepoNotFound") if authorization else handler.answer(401)
    if action in ("auth-check", "resolve") and name in hub.gated and not is_reader:
        return _refuse(handler, 403 if authorization else 401, "GatedRepo")
    if action == "auth-check":
        return handler.answer(200)
    commit = hub.datasets[name].branches.get(revision, revision)
    if (files := hub.datasets[name].commits.get(commit)) is None:
        return _refuse(handler, 404, "RevisionNotFound")
    if action == "revision":
        return handler.send_json({"id": name, "sha": commit})
    if action == "resolve":
        return handler.send_content(path, files[path]) if path in files else _refuse(handler, 404, "EntryNotFound")
    folders = {each[: match.start()] for each in files for match in re.finditer("/", each)}
    if action == "paths-info":
        return handler.send_json([_entry(files, each) for each in {query["paths"]} & {*files, *folders}])
    if path and path not in folders:
        return _refuse(handler, 404, "EntryNotFound")
    prefix, start = path and f"{path}/", int(query.get("cursor", 0))
    below = sorted(each for each in (*files, *folders) if each.startswith(prefix))
    below = [each for each in below if query["recursive"] == "true" or "/" not in each.removeprefix(prefix)]
    end = start + hub.page_size
    link = f'<{hub.url}{urlsplit(handler.path).path}?recursive={query["recursive"]}&cursor={end}>; rel="next"'
    page = [_entry(files, each) for each in below[start:end]]
    return handler.send_json(page, **{"Link": link} if end < len(below) else {})


def _entry(files, path):
    if (data := files.get(path)) is None:
        return {"type": "directory", "path": path, "size": 0, "oid": "0" * 40}
    blob = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    lfs = {"lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data)}} if path.endswith(LFS_SUFFIXES) else {}
    return {"type": "file", "path": path, "size": len(data), "oid": blob, **lfs}


def _refuse(handler, status, code):
    handler.answer(status, **{"X-Error-Code": code})
