"""Vast on loopback: an autoscaler that signs for real, and a worker that reports to it."""

import base64
import contextlib
import datetime
import functools
import itertools
import json

import aiohttp
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from tests.support.net import free_port, serve
from tests.support.worker import STOKER, Child

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MASTER_TOKEN, CALLER_KEY = "master-token-of-the-worker", "api-key-of-the-caller"
QUICK = {
    "VAST_BENCHMARK_WORDS": 5,
    "VAST_BENCHMARK_TOKENS": 4,
    "VAST_BENCHMARK_CONCURRENCY": 2,
    "VAST_BENCHMARK_RUNS": 1,
}


@functools.cache
def private_key(owner):
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


class Autoscaler:
    def __init__(self):
        self.port, self.second_port = free_port(), free_port()
        self.worker_url = f"http://127.0.0.1:{self.port}"
        self.reports, self.routed = [], 0
        self.has_key = self.takes_reports = True
        self._numbers = itertools.count(1)

    def routes(self):
        return [
            web.get("/pubkey/", self._public_key),
            web.get("/root.cer", self._certificate),
            web.post("/route/", self._route),
            web.post("/worker_status/", self._status),
            web.post("/delete_requests/", self._accept),
        ]

    def worker_env(self, url):
        return {
            "REPORT_ADDR": url,
            "CONTAINER_ID": 7,
            "MASTER_TOKEN": MASTER_TOKEN,
            "HOST": "127.0.0.1",
            "PUBLIC_IPADDR": "127.0.0.1",
            "WORKER_PORT": self.port,
            "WORKER_HTTP_PORT": self.second_port,
            f"VAST_TCP_PORT_{self.port}": self.port,
            "USE_SSL": "false",
            "UNSECURED": None,
        }

    def auth_data(self, signer="vast"):
        where, number = {"url": self.worker_url}, next(self._numbers)
        signed = private_key(signer).sign(
            json.dumps(where, indent=4).encode(), padding.PKCS1v15(), hashes.SHA256()
        )
        ticket = {"endpoint": "tests", "cost": 100, "reqnum": number, "request_idx": number}
        return {**where, **ticket, "signature": base64.b64encode(signed).decode()}

    def latest(self, field):
        return self.reports[-1][field] if self.reports else None

    async def _public_key(self, _):
        if not self.has_key:
            raise web.HTTPServiceUnavailable()
        form = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        return web.Response(body=private_key("vast").public_key().public_bytes(*form))

    async def _certificate(self, _):
        """The official client wants a root certificate even for plain HTTP."""
        name, key = x509.Name.from_rfc4514_string("CN=tests"), private_key("vast")
        years = [datetime.datetime(year, 1, 1, tzinfo=datetime.timezone.utc) for year in (2020, 2049)]
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *years)
        return web.Response(body=builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))

    async def _route(self, _):
        self.routed += 1
        return web.json_response(self.auth_data())

    async def _status(self, request):
        if not self.takes_reports:
            raise web.HTTPServiceUnavailable()
        self.reports.append(await request.json())
        return await self._accept(request)

    async def _accept(self, _):
        return web.json_response({})


class Vast:
    """A worker (`child`), its autoscaler (`scaler`), and two ways to call it."""

    def __init__(self, child, scaler, http, endpoint):
        self.child, self.scaler, self.http, self._endpoint = child, scaler, http, endpoint

    async def ready(self):
        await self.child.until(lambda: self.scaler.latest("max_perf"))

    async def failure(self, status=1):
        """The cause that Vast was given, once the worker has exited with it."""
        assert await self.child.exited() == status, self.child.log()
        cause = self.scaler.latest("error_msg")
        assert cause and f"Error: {cause}" in self.child.log(), self.child.log()
        assert "Traceback" not in self.child.log()
        return cause

    async def ask(self, route, payload, **options):
        """By the official client, with its retries. A stream comes back as a list."""
        result = await self._endpoint.request(route, payload, timeout=90, **options)
        if options.get("stream") and result["ok"]:
            result["response"] = [event async for event in result["response"]]
        return result

    def post(self, route, payload, **envelope):
        """One attempt, signed unless `auth_data` is given."""
        body = {"auth_data": self.scaler.auth_data(), "payload": payload, **envelope}
        return self.http.post(self.scaler.worker_url + route, json=body)

    async def status(self, route, payload, **envelope):
        async with self.post(route, payload, **envelope) as response:
            await response.read()
            return response.status


@contextlib.asynccontextmanager
async def vast_worker(env, *, command=(*STOKER, "vast"), cwd=None, wait=True, scaler=None):
    from vastai import CoroutineServerless, Endpoint

    scaler = scaler or Autoscaler()
    async with serve(scaler.routes()) as url:
        client = CoroutineServerless(CALLER_KEY, autoscaler_url=url, webserver_url=url, max_poll_interval=0.1)
        client.SSL_CERT_URL = f"{url}/root.cer"
        async with client, aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            with Child(list(command), {**scaler.worker_env(url), **env}, cwd) as child:
                vast = Vast(child, scaler, http, Endpoint(client, "tests", 1, CALLER_KEY))
                if wait:
                    await vast.ready()
                yield vast
