"""RunPod's REST API on loopback. An endpoint's jobs go to the workers of containers.py."""

import contextlib
import http.client
import itertools
import json
import os
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.support import containers

KEY = "rpa_loopback0123456789"

_CHANGEABLE = {
    "name": str,
    "image": str,
    "registry": (str, type(None)),
    "entrypoint": list,
    "cmd": list,
    "ports": list,
    "dataCenterIds": list,
    "mounts": {"network": list, "global": list},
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
    "scaling": {"type": str, "requestCount": int, "queueDelay": (int, float)},
}
_PLACEHOLDER = re.compile(r"\{\{ RUNPOD_SECRET_(\S+) \}\}")
_JOB_URLS = {"runSync": "runsync", "purgeQueue": "purge-queue"}
_JOB_URLS |= {name: name for name in ("run", "status", "stream", "cancel", "retry", "health")}


def card(
    name,
    pool,
    memory,
    price,
    *,
    cuda=("12.8", "13.0"),
    stock="HIGH",
    maker="NVIDIA",
    most=8,
    places=("EU-RO-1",),
):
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
        "dataCenters": [{"id": place, "name": place, "availability": stock} for place in places],
        "cudaVersions": [{"version": version, "available": stock != "NONE"} for version in cuda],
    }


def usual_cards():
    return [
        card("A100", "AMPERE_80", 80, 2.7),
        card("A4500", "AMPERE_16", 20, 0.6),
        card("A4000", "AMPERE_16", 16, 0.6),
        card("L4", "AMPERE_24", 24, 0.7),
        card("RTX A5000", "AMPERE_24", 24, 0.7),
        card("RTX 4090", "ADA_24", 24, 1.1, places=("EU-RO-1", "US-TX-3")),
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
        self.secrets = {}  # by name
        self.volumes = {"network": [], "global": []}
        self.container = containers.in_a_folder
        self.holds_logs_open = False  # as RunPod does. Otherwise the stream breaks after each burst
        self.keeps_old_workers = False  # an earlier release's worker is still listed
        self.jobs_for_old_workers = 0  # and takes so many of the next jobs
        self.closed = threading.Event()
        self._folder, self._image_env = folder, {**os.environ, **image_env}
        self._faults, self._late, self._releases, self._jobs = [], [], {}, {}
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
        return "".join(releases[-1].dev.log() for releases in list(self._releases.values())[-1:])

    def create(self, body):
        _check(body, _CHANGEABLE | {"type": str}, required=("name", "type", "scaling", "image", "gpu"))
        id = f"ep{next(self._ids)}"
        endpoint = {"id": id, "createdAt": "2026-01-01T00:00:00Z", "dataCenterIds": [], "entrypoint": []}
        endpoint["mounts"] = {"network": [], "global": []}
        endpoint |= {"env": {}, "flashboot": "OFF", "timeout": 300_000, "workers": {"min": 0, "max": 3}}
        endpoint["gpu"] = {"count": 1, "allowedCudaVersions": [], "minCudaVersion": None}
        endpoint["requestUrls"] = {name: f"{self.url}/v2/{id}/{path}" for name, path in _JOB_URLS.items()}
        if body["type"] == "LOAD_BALANCER":
            endpoint["requestUrls"] = {"base": f"{self.url}/lb/{id}", "health": f"{self.url}/lb/{id}/ping"}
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
        headers = fault.headers if fault else {}
        if status == 200 and path.startswith("/lb/"):
            headers = {"X-Runpod-Worker-Id": self._releases[path.split("/")[2]][-1].worker}
        return status, reply, headers

    def _route(self, method, url, body):
        path, query = urlsplit(url).path, parse_qs(urlsplit(url).query)
        match method, path.split("/")[1:]:
            case "GET", ["v2", "catalog", "gpus"]:
                if (query.get("include"), query.get("product")) != (["AVAILABILITY"], ["SERVERLESS"]):
                    raise Refusal(400, "Stock is told only for a product.")
                return 200, {"gpus": self.cards}
            case "GET", ["v2", "serverless"]:
                return 200, _page("endpoints", list(self.endpoints.values()), query)
            case "POST", ["v2", "serverless"]:
                return 201, self.create(body)
            case "PATCH", ["v2", "serverless", id] if id in self.endpoints:
                _check(body, _CHANGEABLE)
                return 200, self._store(self.endpoints[id], body)
            case "DELETE", ["v2", "serverless", id] if id in self.endpoints:
                del self.endpoints[id]
                return 204, None
            case "GET", ["v2", "serverless", id, "workers"] if id in self.endpoints:
                now = containers.container_of(self.endpoints[id])
                return 200, {
                    "workers": [one.as_worker(is_stale=one.container != now) for one in self._listed(id)]
                }
            case "GET", ["v2", "serverless", id, "workers", worker, "logs"] if id in self.endpoints:
                for release in (one for one in self._listed(id) if one.worker == worker):
                    return 200, self._log_stream(release, query)
            case "GET", ["v2", "billing", "serverless"] if query["serverlessId"][0] in self.endpoints:
                return 200, {"records": [{"totalAmount": 0.25}] * int(query["lastN"][0])}
            case "GET", ["v2", "network-volumes" | "global-volumes" as kinds]:
                kind = kinds.removesuffix("-volumes")
                return 200, _page(f"{kind}Volumes", self.volumes[kind], query)
            case "POST", ["v2", "network-volumes"]:
                _check(body, {"name": str, "size": int, "dataCenter": str}, ("name", "size", "dataCenter"))
                self.volumes["network"].append({"id": f"vol{len(self.volumes['network'])}", **body})
                return 201, self.volumes["network"][-1]
            case "GET", ["v2", "account", "secrets"]:
                return 200, {"secrets": [{"id": f"id-{name}", "name": name} for name in list(self.secrets)]}
            case "POST", ["v2", "account", "secrets"]:
                _check(body, {"name": str, "value": str}, ("name", "value"))
                if body["name"] in self.secrets:
                    raise Refusal(409, "That name is taken.")
                self.secrets[body["name"]] = body["value"]
                return 201, {"id": f"id-{body['name']}", "name": body["name"]}
            case "DELETE", ["v2", "account", "secrets", id] if id.removeprefix("id-") in self.secrets:
                del self.secrets[id.removeprefix("id-")]
                return 204, None
            case _, ["v2", id, *_] if id in self.endpoints:
                return self._to_the_queue(self.endpoints[id], method, url, body)
            case _, ["lb", id, *_] if id in self.endpoints:
                address = self._current(self.endpoints[id]).http_address
                with contextlib.suppress(ConnectionRefusedError):
                    return _forward(address, method, url.removeprefix(f"/lb/{id}"), body)
                return 400, {"error": "no workers available"}
        raise Refusal(404, "There is no such thing.")

    def _store(self, endpoint, body):
        parts = ("gpu", "workers", "mounts")
        new = endpoint | body | {part: endpoint[part] | body.get(part, {}) for part in parts}
        if "pools" in body.get("gpu", {}) and "excludedTypes" not in body["gpu"]:
            new["gpu"].pop("excludedTypes", None)
        if new["gpu"]["allowedCudaVersions"] and new["gpu"]["minCudaVersion"]:
            raise Refusal(400, "A list of CUDA versions cannot stand beside a floor.")
        if new["type"] == "LOAD_BALANCER" and new["scaling"]["type"] != "REQUEST_COUNT":
            raise Refusal(422, "A load balancer scales by its requests.")
        if new["type"] == "QUEUE" and new["scaling"]["type"] == "REQUEST_COUNT":
            if "idleTimeout" in body.get("workers", {}):
                raise Refusal(400, "This scaler takes no idleTimeout.")
            new["workers"].pop("idleTimeout", None)
        for kind, mounts in new["mounts"].items():
            if not {one["volumeId"] for one in mounts} <= {one["id"] for one in self.volumes[kind]}:
                raise Refusal(400, "There is no such volume.")
        for release in () if new["workers"]["max"] else self._releases.get(new["id"], ()):
            release.container = None  # its worker is gone, even if the same release comes back
        self.endpoints[new["id"]] = new
        return new

    def _listed(self, id):
        """A stopped endpoint's workers are gone, and their logs with them."""
        endpoint = self.endpoints[id]
        now = containers.container_of(endpoint)
        releases = self._releases.get(id, []) if endpoint["workers"]["max"] else []
        return [one for one in releases if one.container == now or self.keeps_old_workers]

    def _log_stream(self, release, query):
        events = list(release.events())
        sent = max(len(events) - int(query["tail"][0]), 0) if "tail" in query else 0
        since = query.get("since", [""])[0]
        while True:
            yield "".join(f"data: {json.dumps(one)}\n\n" for one in events[sent:] if one["ts"] >= since)
            sent = len(events)
            if not self.holds_logs_open or self.closed.wait(0.05):
                return
            events = list(release.events())

    def _to_the_queue(self, endpoint, method, url, body):
        is_new = url.endswith("/run")
        if is_new and not endpoint["workers"]["max"]:
            raise Refusal(409, "ENDPOINT_PAUSED")
        latest = self._releases.get(endpoint["id"], [None])[-1]  # whose queue stands for the endpoint's
        release = self._jobs.get(url.rpartition("/")[2], latest)
        release = self._current(endpoint) if is_new or not release else release
        if is_new and self.jobs_for_old_workers:
            self.jobs_for_old_workers -= 1
            release = self._releases[endpoint["id"]][0]
        status, reply = _forward(release.queue_address, method, url, body)
        if is_new:
            self._jobs[reply.get("id")] = release
        return status, reply

    def _current(self, endpoint):
        """The endpoint's release, whose worker starts with the first request."""
        with self._lock:
            releases = self._releases.setdefault(endpoint["id"], [])
            for release in (one for one in releases if one.container == containers.container_of(endpoint)):
                return release
            env = {name: _PLACEHOLDER.sub(self._secret, text) for name, text in endpoint["env"].items()}
            folder = containers.new_folder(self._folder)
            releases.append(containers.Release(endpoint, env, folder, self.container, self._image_env))
            self._stack.callback(releases[-1].close)
            return releases[-1]

    def _secret(self, placeholder):
        return self.secrets.get(placeholder[1], placeholder[0])


def _forward(address, method, url, body):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=240)) as connection:
        content = None if body is None else json.dumps(body)
        connection.request(method, url, content, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, json.load(response)


def _page(key, items, query):
    """Two at a time."""
    start = int(query.get("cursor", [0])[0])
    cursor = str(start + 2) if items[start + 2 :] else None
    return {key: items[start : start + 2], "pagination": {"nextCursor": cursor, "hasNextPage": bool(cursor)}}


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
        if isinstance(reply, dict | None):
            content = json.dumps(reply) if reply is not None else ""
            kind = "application/problem+json" if status >= 400 else "application/json"
            headers = {"Content-Type": kind, "Content-Length": len(content), **headers}
            reply = [content]
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in ({"Content-Type": "text/event-stream"} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            for piece in reply:
                self.wfile.write(piece.encode())

    do_POST = do_PATCH = do_DELETE = do_GET
