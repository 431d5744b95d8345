"""A Hugging Face Hub on loopback, which the real `huggingface_hub` talks to through HF_ENDPOINT."""

import contextlib
import hashlib
import json
import mmap
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

_ROUTES = (
    r"/api/models/(?P<repo>[^/]+/[^/]+)(?:/(?P<kind>revision|tree)/(?P<revision>[^/]+))?",
    r"(?P<cdn>/cdn)?/(?P<repo>[^/]+/[^/]+)/(?P<kind>resolve)/(?P<revision>[^/]+)/(?P<file>.+)",
)


@dataclass
class Repo:
    commits: dict = field(default_factory=dict)  # commit -> {path: bytes}
    refs: dict = field(default_factory=dict)
    token: str | None = None
    gated: bool = False  # its listing is public, and its files need the token


class Hub:
    """`with Hub() as hub:` serves at `hub.url`. Files come by a redirect to another origin."""

    def __init__(self):
        self.repos = {}
        self.requests = []  # every path asked for
        self.served = []  # (file, first byte, count) for each body that was sent whole
        self.cdn_tokens = []  # Authorization headers that reached the other origin
        self.status = None  # answer everything with this
        self.refusals = []  # (part of a path, status, headers): each answers one request
        self.ranges = True
        self.bytes_per_s = None  # the cap on each connection
        self.link = 0  # a link that was signed under another number has expired
        self.sending = self.most_sending = 0
        self.corrupt = False
        self.cuts = 0  # so many bodies end halfway
        self.hold_from = None  # a file's bytes from this one on wait for `release`
        self.release = threading.Event()
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
        self.url, self.cdn = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)

    def __enter__(self):
        for server in self._servers:
            server.hub = self
            server.socket.listen(128)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.release.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def add(self, name, files, *, revision="main", token=None, gated=False):
        """Publish files (bytes, or a Path to read) as a new commit, and return that commit."""
        repo = self.repos.setdefault(name.lower(), Repo(token=token, gated=gated))
        commit = hashlib.sha1(f"{name} {len(repo.commits)}".encode()).hexdigest()
        repo.commits[commit] = {name: _content(file) for name, file in files.items()}
        repo.refs[revision] = commit
        return commit

    @property
    def bytes_served(self):
        return sum(count for _, _, count in self.served)

    @property
    def downloaded(self):
        return {file for file, _, _ in self.served}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append(path)
        match = next(filter(None, (re.fullmatch(route, path) for route in _ROUTES)), None)
        if hub.refusals and hub.refusals[0][0] in path:
            _, status, headers = hub.refusals.pop(0)
            return self._send(status, b"{}", headers)
        if hub.status or not match:
            return self._error(hub.status or 404, "")
        asked = {key: unquote(value) for key, value in match.groupdict().items() if value}
        repo, kind = hub.repos.get(asked["repo"].lower()), asked.get("kind")
        token = self.headers.get("Authorization")
        allowed = repo and ("cdn" in asked or not repo.token or token == f"Bearer {repo.token}")
        if not allowed and not (repo and repo.gated):
            return self._error(404 if token else 401, "RepoNotFound")
        if not allowed and kind == "resolve":
            return self._error(403 if token else 401, "GatedRepo")
        revision = asked.get("revision", "main")
        commit = repo.refs.get(revision, revision)
        if commit not in repo.commits:
            return self._error(404, "RevisionNotFound")
        if kind == "resolve":
            return self._file(asked, commit, repo.commits[commit].get(asked["file"]))
        if kind == "tree":
            return self._json([_entry(*item) for item in repo.commits[commit].items()])
        siblings = [{"rfilename": name} for name in repo.commits[commit]]
        return self._json({"id": asked["repo"], "sha": commit, "siblings": siblings})

    do_HEAD = do_GET

    def _file(self, asked, commit, content):
        hub = self.server.hub
        if content is None:
            return self._error(404, "EntryNotFound")
        if "cdn" not in asked:
            about = {"X-Linked-Etag": _digest(content), "X-Linked-Size": len(content)}
            return self._send(
                302,
                b"",
                {"Location": f"{hub.cdn}/cdn{self.path}?{hub.link}", "X-Repo-Commit": commit, **about},
            )
        if urlsplit(self.path).query != str(hub.link):
            return self._send(403, b"", {})
        hub.cdn_tokens += self.headers.get_all("Authorization", [])
        status, headers, start, body = 200, {}, 0, content
        if hub.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            start, last = int(wanted[1]), int(wanted[2] or len(content) - 1)
            status, body = 206, content[start : last + 1]
            headers = {"Content-Range": f"bytes {start}-{last}/{len(content)}"}
        if hub.hold_from is not None and start + len(body) > hub.hold_from:
            early = max(hub.hold_from - start, 0)
            self._send(status, body[:early], {**headers, "Content-Length": len(body)})
            hub.release.wait(120)
            self.wfile.write(body[early:])
            return hub.served.append((asked["file"], start, len(body)))
        if hub.cuts > 0:
            hub.cuts -= 1
            self.close_connection = True
            return self._send(status, body[: len(body) // 2], {**headers, "Content-Length": len(body)})
        hub.served.append((asked["file"], start, len(body)))
        return self._send(status, body[:-1] + b"?" if hub.corrupt else body, headers)

    def _json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _error(self, status, code):
        self._send(status, b"{}", {"X-Error-Code": code, "Content-Type": "application/json"})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self._paced(body) if self.server.hub.bytes_per_s and status == 206 else self.wfile.write(body)

    def _paced(self, body):
        hub, began, step = self.server.hub, time.monotonic(), 1 << 16
        hub.sending += 1
        hub.most_sending = max(hub.most_sending, hub.sending)
        for start in range(0, len(body), step):
            time.sleep(max(0, began + (start + step) / hub.bytes_per_s - time.monotonic()))
            self.wfile.write(body[start : start + step])
        hub.sending -= 1


def _content(file):
    """A sparse file of gigabytes is mapped, and is never meant to be downloaded whole."""
    if not isinstance(file, Path):
        return file
    if file.stat().st_size < 1 << 30:
        return file.read_bytes()
    with file.open("rb") as opened:
        return mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)


def _digest(content):
    return hashlib.sha256(content if isinstance(content, bytes) else content[:4096]).hexdigest()


def _entry(path, content):
    digest = _digest(content)
    entry = {"type": "file", "path": path, "size": len(content), "oid": digest[:40]}
    if path.endswith((".gguf", ".safetensors", ".bin")):
        entry["lfs"] = {"oid": digest, "size": len(content), "pointerSize": 133}
    else:
        entry["oid"] = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    return entry
