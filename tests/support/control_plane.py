"""RunPod's REST API on loopback. An endpoint's jobs go to a `stoker dev` that has its variables."""

import contextlib
import http.client
import itertools
import json
import os
import re
import shlex
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.support.worker import HANDLER, STOKER, Child

KEY = "rpa_loopback0123456789"

_CHANGEABLE = {
    "name": str,
    "image": str,
    "registry": str,
    "disk": int,
    "env": dict,
    "flashboot": str,
    "timeout": int,
    "gpu": {
        "pools": list,
        "excludedTypes": list,
        "count": int,
        "minCudaVersion": str,
        "allowedCudaVersions": list,
    },
    "workers": {"min": int, "max": int, "idleTimeout": int},
    "scaling": {"type": str, "requestCount": int, "queueDelay": float},
}
_JOB_URLS = {"runSync": "runsync", "purgeQueue": "purge-queue"}
_JOB_URLS |= {name: name for name in ("run", "status", "stream", "cancel", "retry", "health")}


def card(name, pool, memory, price, *, cuda=("12.8", "13.0"), stock="HIGH", maker="NVIDIA", most=8):
    return {
        "id": f"{maker} {name}",
        "name": name,
        "pool": pool,
        "manufacturer": maker,
        "memory": memory,
        "secure": True,
        "community": False,
        "price": {"secure": 0.1, "community": 0.1, **({"serverless": price} if price else {})},
        "maxCount": {"secure": most, "community": 0},
        "availability": stock,
        "cudaVersions": [{"version": version, "available": stock != "NONE"} for version in cuda],
    }


def usual_cards():
    return [
        card("A100", "AMPERE_80", 80, 2.7),
        card("A4500", "AMPERE_16", 20, 0.6),
        card("A4000", "AMPERE_16", 16, 0.6),
        card("L4", "AMPERE_24", 24, 0.7),
        card("RTX A5000", "AMPERE_24", 24, 0.7),
        card("RTX 4090", "ADA_24", 24, 1.1),
        card("A40", "AMPERE_48", 48, 1.2),
        card("V100", None, 16, None),
    ]


@dataclass
class Fault:
    """What becomes of the next `times` requests whose "METHOD path" matches."""

    pattern: str
    status: int | None  # None cuts the connection
    took_effect: bool
    lands_after: int | None  # so many more requests are answered before this one takes effect
    headers: dict
    times: float


class Refusal(Exception):
    def __init__(self, status, detail, errors=()):
        self.reply = status, {"title": "Refused", "status": status, "detail": detail, "errors": list(errors)}


class ControlPlane:
    """`with ControlPlane(folder, env) as plane:` serves at `plane.url`. `env` is what the image sets."""

    def __init__(self, folder, image_env):
        self.cards = usual_cards()
        self.endpoints = {}
        self.exchanges = []  # (method, path, body, status, reply)
        self.worker_command = HANDLER
        self.holds_logs_open = False  # as RunPod does, at the cost of the reader's wait for silence
        self.closed = threading.Event()
        self._folder, self._image_env = folder, {**os.environ, **image_env}
        self._faults, self._late, self._queues = [], [], {}
        self._ids, self._lock, self._stack = itertools.count(1), threading.RLock(), contextlib.ExitStack()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.plane = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()
        self._stack.close()

    def fail(self, pattern, status=None, *, took_effect=False, lands_after=None, headers=None, times=1):
        self._faults.append(Fault(pattern, status, took_effect, lands_after, headers or {}, times))

    def sent(self, pattern):
        """The bodies of the requests whose "METHOD path" matches."""
        return [body for method, path, body, *_ in self.exchanges if re.search(pattern, f"{method} {path}")]

    @property
    def writes(self):
        return self.sent("^(POST|PATCH|DELETE) ")

    @property
    def endpoint(self):
        [only] = self.endpoints.values()
        return only

    def log(self):
        """Of the newest worker."""
        return "".join(dev.log() for _, dev, _ in list(self._queues.values())[-1:])

    def create(self, body):
        _check(body, _CHANGEABLE | {"type": str}, required=("name", "type", "scaling", "image", "gpu"))
        id = f"ep{next(self._ids)}"
        endpoint = {"id": id, "createdAt": "2026-01-01T00:00:00Z", "dataCenterIds": [], "networkVolumes": []}
        endpoint |= {"env": {}, "flashboot": "OFF", "timeout": 300_000, "workers": {"min": 0, "max": 3}}
        endpoint["gpu"] = {"count": 1, "allowedCudaVersions": [], "minCudaVersion": None}
        endpoint["requestUrls"] = {name: f"{self.url}/v2/{id}/{path}" for name, path in _JOB_URLS.items()}
        return self._store(endpoint, body)

    def answer(self, method, path, body, authorization):
        """The status, reply and headers. A status of None cuts the connection."""
        with self._lock:
            fault = next(
                (f for f in self._faults if f.times and re.search(f.pattern, f"{method} {path}")), None
            )
            late, self._late = self._late, [(n - 1, request) for n, request in self._late if n]
            for request in (request for remaining, request in late if not remaining):
                self._route(*request)
            if fault:
                fault.times -= 1
                self._late += [] if fault.lands_after is None else [(fault.lands_after, (method, path, body))]
        try:
            if authorization != f"Bearer {KEY}":
                raise Refusal(401, f"{authorization} is not valid")
            if not fault or fault.took_effect:
                status, reply = self._route(method, path, body)
            if fault:
                raise Refusal(fault.status, "This was asked for.", [f"the body was {json.dumps(body)}"])
        except Refusal as refusal:
            status, reply = refusal.reply
        self.exchanges.append((method, path, body, status, reply))
        return status, reply, fault.headers if fault else {}

    def _route(self, method, url, body):
        path, query = urlsplit(url).path, parse_qs(urlsplit(url).query)
        match method, path.split("/")[1:]:
            case "GET", ["v2", "catalog", "gpus"]:
                if (query.get("include"), query.get("product")) != (["AVAILABILITY"], ["SERVERLESS"]):
                    raise Refusal(400, "Stock is told only for a product.")
                return 200, {"gpus": self.cards}
            case "GET", ["v2", "serverless"]:
                return 200, {"endpoints": list(self.endpoints.values())}
            case "POST", ["v2", "serverless"]:
                return 201, self.create(body)
            case "PATCH", ["v2", "serverless", id] if id in self.endpoints:
                _check(body, _CHANGEABLE)
                return 200, self._store(self.endpoints[id], body)
            case "DELETE", ["v2", "serverless", id] if id in self.endpoints:
                del self.endpoints[id]
                return 204, None
            case "GET", ["v2", "serverless", id, "workers"] if id in self.endpoints:
                workers = [
                    {"id": one, "status": "IDLE", "gpuCount": 1, "isStale": False}
                    for one in self._workers(id)[-1:]
                ]
                summary = dict.fromkeys(("running", "initializing", "throttled", "unhealthy"), 0)
                return 200, {
                    "workers": workers,
                    "summary": summary | dict.fromkeys(("idle", "total"), len(workers)),
                }
            case "GET", ["v2", "serverless", id, "workers", worker, "logs"] if worker in self._workers(id):
                lines = self._queues[id][1].log().split("\n")[-int(query["tail"][0]) :]
                events = (
                    {"source": "container", "line": line, "ts": "2026-01-01T00:00:00Z"} for line in lines
                )
                return 200, "".join(f"id: {event['ts']}\ndata: {json.dumps(event)}\n\n" for event in events)
            case _, ["v2", id, *_] if id in self.endpoints:
                return self._forward(self.endpoints[id], method, url, body)
        raise Refusal(404, "There is no such thing.")

    def _store(self, endpoint, body):
        new = endpoint | body | {part: endpoint[part] | body.get(part, {}) for part in ("gpu", "workers")}
        if "pools" in body.get("gpu", {}) and "excludedTypes" not in body["gpu"]:
            new["gpu"].pop("excludedTypes", None)
        if new["gpu"]["allowedCudaVersions"] and new["gpu"]["minCudaVersion"]:
            raise Refusal(400, "A list of CUDA versions cannot stand beside a floor.")
        if new["scaling"]["type"] == "REQUEST_COUNT" and "idleTimeout" in body.get("workers", {}):
            raise Refusal(400, "This scaler takes no idleTimeout.")
        self.endpoints[new["id"]] = new
        return new

    def _workers(self, id):
        """A stopped endpoint's workers are gone, and their logs with them."""
        runs = id in self._queues and self.endpoints[id]["workers"]["max"]
        return re.findall(r"Worker (\S+) started", self._queues[id][1].log()) if runs else []

    def _forward(self, endpoint, method, url, body):
        if url.endswith("/run") and not endpoint["workers"]["max"]:
            raise Refusal(400, "The endpoint may have no workers.")
        with contextlib.closing(http.client.HTTPConnection(self._queue(endpoint), timeout=240)) as connection:
            connection.request(method, url, None if body is None else json.dumps(body))
            response = connection.getresponse()
            return response.status, json.load(response)

    def _queue(self, endpoint):
        """The address of the endpoint's `stoker dev`, which is started anew when its variables change."""
        with self._lock:
            env, dev, address = self._queues.get(endpoint["id"], (None, None, None))
            if env != endpoint["env"]:
                command = [*STOKER, "dev", "--port", "0", "--command", shlex.join(self.worker_command)]
                # A worker inherits nothing that a test has since set for the user.
                given = dict.fromkeys(os.environ) | self._image_env | endpoint["env"]
                dev = self._stack.enter_context(Child(command, given, self._folder))
                deadline = time.monotonic() + 120
                while not (
                    opened := re.search(r"open at http://(\S+)\. .*Worker \S+ started", dev.log(), re.S)
                ):
                    assert dev.process.poll() is None and time.monotonic() < deadline, dev.log()
                    time.sleep(0.01)
                self._queues[endpoint["id"]] = endpoint["env"], dev, (address := opened[1])
            return address


def _check(body, fields, required=()):
    faults = [f"{name} is missing" for name in required if name not in body]
    for name, value in body.items():
        if isinstance(kind := fields.get(name), dict):
            _check(value, kind)
        elif not (kind and isinstance(value, kind)):
            faults.append(f"{name} is unknown, or of another type")
    if faults:
        raise Refusal(422, "The request is not valid.", faults)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        plane, raw = self.server.plane, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(raw) if raw else None
        status, reply, headers = plane.answer(self.command, self.path, body, self.headers["Authorization"])
        if status is None:
            return
        is_stream = isinstance(reply, str)
        content = (reply if is_stream else json.dumps(reply) if reply else "").encode()
        kind = "application/problem+json" if status >= 400 else "application/json"
        about = (
            {"Content-Type": "text/event-stream"}
            if is_stream
            else {"Content-Type": kind, "Content-Length": len(content)}
        )
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in (about | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)
        if is_stream and plane.holds_logs_open:
            plane.closed.wait()

    do_POST = do_PATCH = do_DELETE = do_GET
