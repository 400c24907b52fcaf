"""A mock of the Hugging Face Hub on loopback, with model and dataset repositories that have commits."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

_API = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/(?:(dataset)s/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_WRITE = re.compile(r"/api/models/([^/]+/[^/]+)/(preupload|commit)/main")


class Hub:
    """Serves what was pushed. With `lists` off it serves files only, and answers 404 to `/api/`, as some mirrors do."""

    def __init__(self, home):
        self.home, self.lists = home, True
        self.requests = []  # Each one's method and path.
        self.downloads = []  # The name of each file whose bytes were asked for.
        self._repositories = {}  # By kind and name: the commit of each revision.
        self._commits = {}  # The files of each.
        self.tokens = {}  # The role of each token of the user `me`.
        self.private = set()  # The names of the private repositories.
        self.refuses_commits = False
        self._large_files = {}  # By SHA-256.
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def push(self, name, files, kind="model", branch="main"):
        """Commits a folder, or a mapping of names to text or bytes, as the whole repository. Returns the commit."""
        if isinstance(files, Path):
            files = {x.relative_to(files).as_posix(): x.read_bytes() for x in files.rglob("*") if x.is_file()}
        commit = hashlib.sha1(f"{name} {len(self._commits)}".encode()).hexdigest()
        self._commits[commit] = {path: x.encode() if isinstance(x, str) else x for path, x in files.items()}
        self._repositories.setdefault((kind, name), {}).update({branch: commit, commit: commit})
        return commit

    def files(self, name):
        """The files of a model's newest commit."""
        return self._commits[self._repositories["model", name]["main"]]

    @property
    def environment(self):
        """The variables that point a new process at this Hub and at its own caches."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(self.home),
            "HF_HUB_CACHE": str(self.home / "hub"),
            "HF_DATASETS_CACHE": str(self.home / "datasets"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }

    def _take(self, path, content, token):
        """Returns the status and the JSON for a request that is part of an upload, or None for any other."""
        if path == "/api/whoami-v2":
            account = {"name": "me", "orgs": [], "auth": {"accessToken": {"role": self.tokens.get(token)}}}
            return (200, account) if token in self.tokens else (401, {"error": "Invalid credentials"})
        if path == "/api/validate-yaml":
            return 200, {}
        if path.startswith("/lfs/"):
            self._large_files[hashlib.sha256(content).hexdigest()] = content
            return 200, {}
        found = _WRITE.fullmatch(path)
        if not (found or path.endswith(("/repos/create", "/lfs/objects/batch"))):
            return None
        if self.tokens.get(token) != "write":
            return 403, {"error": "Forbidden"}
        head, *lines = map(json.loads, content.splitlines())
        if path.endswith("/batch"):
            actions = {"upload": {"href": f"{self.url}/lfs/new"}}
            return 200, {"objects": [each | {"actions": actions} for each in head["objects"]]}
        if found and found[2] == "preupload":
            modes = {x["path"]: "lfs" if x["path"].endswith(".safetensors") else "regular" for x in head["files"]}
            return 200, {"files": [{"path": x, "uploadMode": y, "shouldIgnore": False} for x, y in modes.items()]}
        if found:
            return self._commit(found[1], lines)
        name = f"{head['organization']}/{head['name']}"
        if is_new := ("model", name) not in self._repositories:
            self.push(name, {".gitattributes": "*.safetensors filter=lfs"})
            self.private |= {name} if head.get("visibility") == "private" else set()
        return 200 if is_new else 409, {"url": f"{self.url}/{name}"}

    def _commit(self, name, operations):
        if self.refuses_commits:
            return 403, {"error": "Your storage is full"}
        files = dict(self.files(name))
        for kind, file in ((x["key"], x["value"]) for x in operations):
            if kind == "deletedFile":
                del files[file["path"]]
            else:
                is_large = kind == "lfsFile"
                files[file["path"]] = self._large_files[file["oid"]] if is_large else base64.b64decode(file["content"])
        commit = self.push(name, files)
        return 200, {"commitOid": commit, "commitUrl": f"{self.url}/{name}/commit/{commit}"}

    def answer(self, method, target, content, token):
        """Returns the status, the headers and the body for a request."""
        path, query = urlsplit(target)[2:4]
        self.requests.append((method, unquote(path)))
        if taken := self._take(path, content, token):
            return taken[0], {"Content-Type": "application/json"}, json.dumps(taken[1]).encode()
        if found := _FILE.fullmatch(path):
            kind, name, revision, inner, action = found[1] or "model", *found.groups()[1:], "resolve"
        elif self.lists and (found := _API.fullmatch(path)):
            kind, name, action, revision, inner = found.groups()
        else:
            return 404, {}, b"Not found"
        if (revisions := self._repositories.get((kind, name))) is None:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if (commit := revisions.get(unquote(revision or "main"))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files, inner, headers = self._commits[commit], unquote(inner or ""), {"X-Repo-Commit": commit}
        if action == "resolve" and inner in files:
            self.downloads += [inner] * (method == "GET")
            return 200, headers | {"ETag": f'"{_blob_id(files[inner])}"'}, files[inner]
        if action == "paths-info":
            body = [entry for entry in _entries(files) if entry["path"] in parse_qs(content.decode())["paths"]]
        elif action == "tree":
            body = _entries(files, inner, "recursive=true" in query.lower())
        elif action != "resolve":
            siblings = [{"rfilename": x} for x in files]
            body = {"id": name, "sha": commit, "private": name in self.private, "siblings": siblings}
        if action == "resolve" or (action == "tree" and not body):
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {"Content-Type": "application/json"}, json.dumps(body).encode()


def _blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _entries(files, folder="", recursive=True):
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents[:-1]}
    entries = [{"type": "directory", "path": name, "oid": "0" * 40, "size": 0} for name in sorted(folders)]
    entries += [{"type": "file", "path": name, "oid": _blob_id(x), "size": len(x)} for name, x in files.items()]
    depth = None if recursive else 1
    return [x for x in entries if PurePosixPath(folder) in PurePosixPath(x["path"]).parents[:depth]]


class _Handler(BaseHTTPRequestHandler):
    def _reply(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, headers, body = self.server.hub.answer(self.command, self.path, content, token)
        if status == 200 and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            status, body = 206, body[int(span[1]) : int(span[2]) + 1 if span[2] else None]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = _reply

    def log_message(self, *_):
        """Keeps the requests out of the test's output."""


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """An empty Hub with empty caches, at which this process and those that it starts are pointed."""
    import datasets.config
    import transformers.utils.hub
    from huggingface_hub import HfFileSystem, constants, hf_api

    mock = Hub(tmp_path_factory.mktemp("hub"))
    for name, value in mock.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    # The libraries have read those variables on import.
    for owner, name, value in [
        (constants, "ENDPOINT", mock.url),
        (constants, "HUGGINGFACE_CO_URL_TEMPLATE", mock.url + "/{repo_id}/resolve/{revision}/{filename}"),
        (constants, "HF_HUB_CACHE", str(mock.home / "hub")),
        (constants, "HF_TOKEN_PATH", str(mock.home / "token")),
        (constants, "HF_HUB_OFFLINE", False),
        (constants, "HF_HUB_DISABLE_XET", True),
        (hf_api.api, "endpoint", mock.url),
        (transformers.utils.hub, "_hf_api", None),  # Its client keeps the address of the first Hub that it used.
        (datasets.config, "HF_ENDPOINT", mock.url),
        (datasets.config, "HUB_DATASETS_URL", mock.url + "/datasets/{repo_id}/resolve/{revision}/{path}"),
        (datasets.config, "HF_DATASETS_CACHE", mock.home / "datasets"),
        (datasets.config, "DOWNLOADED_DATASETS_PATH", mock.home / "datasets/downloads"),
        (datasets.config, "HF_HUB_OFFLINE", False),
        # Each of these two asks another host than the Hub.
        (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        (datasets.config, "USE_PARQUET_EXPORT", False),
    ]:
        monkeypatch.setattr(owner, name, value)
    HfFileSystem.clear_instance_cache()
    yield mock
    mock.close()
    HfFileSystem.clear_instance_cache()
