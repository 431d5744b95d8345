"""`stoker serve` for tests: in this process, or as the program that users run."""

import contextlib
import re

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from handler import handler as stock_handler
from stoker.lifecycle import Lifecycle
from stoker.platforms.http import server
from stoker.platforms.http.settings import HttpSettings
from tests.support.worker import STOKER, Child
from utils.settings import ServerSettings, Settings


class Caller:
    def __init__(self, session, url):
        self.session, self.url = session, url

    def open(self, route, body=None, method=None, **options):
        method = method or ("GET" if body is None and "data" not in options else "POST")
        return self.session.request(method, self.url + route, json=body, **options)

    async def call(self, route, body=None, **options):
        """The response, with its body in `said`: parsed if it is JSON, else as text."""
        async with self.open(route, body, **options) as response:
            is_json = response.content_type == "application/json"
            response.said = await (response.json() if is_json else response.text())
            return response

    async def metrics(self):
        page = (await self.call("/metrics")).said
        samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
        return {" ".join((sample.name, *sample.labels.values())): sample.value for sample in samples}


@contextlib.asynccontextmanager
async def calling(url):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield Caller(session, url)


@contextlib.asynccontextmanager
async def served(engine_url, handler=stock_handler, *, wait=True, **env):
    """The server in this process, before an engine that runs. Yields a Caller, with `.life` and `.link`."""
    env = {"ENGINE_URL": engine_url, "PORT": "0", **{name: str(value) for name, value in env.items()}}
    http = HttpSettings.load(env)
    where = server.where(ServerSettings.load(env), http, "127.0.0.1", None)
    life = Lifecycle(Settings.load(env))
    async with (
        life.engines,
        server.serving(handler, life, http, where) as url,
        calling(url) as caller,
    ):
        caller.life, caller.link = life, life.engines.link()
        if wait:
            await life.engines.ready()
        yield caller


@contextlib.asynccontextmanager
async def program(env, command=(*STOKER, "serve")):
    """Yields a Caller, with `.child`, as soon as the program listens."""
    with Child(list(command), {"HOST": "127.0.0.1", "PORT": 0, **env}) as child:
        await child.until(lambda: "Listening at" in child.log())
        async with calling(re.search(r"Listening at (\S+)\. ", child.log())[1]) as caller:
            caller.child = child
            yield caller
