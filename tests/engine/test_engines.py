"""A worker's engines, and the supervisor of each."""

import asyncio
import contextlib
import errno
import socket

import psutil
import pytest
from aiohttp import web

from engine import LlamaCPPEngine
from engine.engines import Engines, attached
from engine.supervisor import health
from tests.support import models
from tests.support.fake_engine import FakeEngine, words
from tests.support.fake_queue import text
from tests.support.net import free_port, serve, until
from tests.support.worker import FAKE_ENGINE, Child, alive
from utils import JobInput
from utils.errors import ConfigError
from utils.routes import EMBEDDINGS
from utils.settings import Settings

SHORT = {"prompt": "Hi", "max_tokens": 1}
OWN_ENGINE = {"ENGINE_COMMAND": FAKE_ENGINE, "ENGINE_ARGS": "-m paced"}


@pytest.fixture(autouse=True)
def _checks_often(monkeypatch):
    monkeypatch.setattr(health, "_HEALTH_INTERVAL_S", 0.05)


async def generate(fields):
    return [output async for output in LlamaCPPEngine().generate(JobInput(fields))]


async def test_each_route_has_its_engine_and_that_engines_slots(fake):
    embedder = FakeEngine()
    async with serve(embedder.routes()) as url:
        engines = Engines(
            Settings(engine_url=fake.url, max_concurrency=1, embedding_url=url, embedding_model="e")
        )
        async with engines:
            await engines.ready()
            stuck = asyncio.create_task(generate({"prompt": "Hi", "fake": {"fault": "silent"}}))
            await until(lambda: fake.inside)
            (reply,) = await generate({"route": EMBEDDINGS, "body": {"input": "Hi"}})
            assert (reply["model"], engines.slots, embedder.calls) == ("e", 9, [])
    assert (await stuck)[0]["status"] == 503


@pytest.mark.real
async def test_a_real_engine_stops_and_starts_again_and_jobs_wait_meanwhile():
    async with Engines(Settings(max_model_len=256)) as engines:
        await engines.ready()
        first = psutil.Process(engines.main._process.pid)
        await engines.main.stop()
        assert not alive([first]) and not engines.is_open and not engines.failure
        waiting = asyncio.create_task(generate(SHORT))
        engines.main.start()
        engines.main.start()
        assert (await waiting)[0]["usage"]["completion_tokens"] == 1
        second = psutil.Process(engines.main._process.pid)
        assert [child for child in psutil.Process().children() if "llama" in child.name()].count(second) == 1
    assert not alive([second]) and engines.main.restarts == 0


async def test_a_supervisor_that_gave_up_can_start_again(tmp_path):
    program = tmp_path / "engine"
    async with Engines(Settings.load({**OWN_ENGINE, "ENGINE_COMMAND": str(program)})) as engines:
        assert isinstance(await engines.failed(), ConfigError)
        program.write_text(f'#!/bin/sh\nexec {FAKE_ENGINE} "$@"\n')
        program.chmod(0o755)
        engines.main.start()
        assert (await generate(SHORT))[0]["choices"][0]["text"] == words(1)


async def test_the_port_is_reserved_from_the_plan_until_the_engine_is_stopped():
    async with Engines(Settings.load(OWN_ENGINE)) as engines:
        await engines.ready()
        address = ("127.0.0.1", int(engines.link().client.url.rpartition(":")[2]))
        with socket.socket(type=socket.SOCK_DGRAM) as another, pytest.raises(OSError) as taken:
            another.bind(address)
    assert taken.value.errno == errno.EADDRINUSE
    with socket.socket(type=socket.SOCK_DGRAM) as another:
        another.bind(address)


@pytest.mark.parametrize("fault", ["hang", 503])
async def test_progress_counts_as_health(fake, fault):
    async with Engines(Settings(engine_url=fake.url, stall_timeout=1)) as engines:
        await engines.ready()
        fake.health_fault = fault
        outputs = await generate({"prompt": "Hi", "max_tokens": 150, "stream": True, "fake": {"gap": 0.02}})
        assert (text("".join(outputs)), engines.main.restarts) == (words(150), 0)
        await until(lambda: engines.main.restarts)  # with no progress, the check counts again


@pytest.mark.real
@pytest.mark.parametrize(("before", "after"), [(3, 1), (1, 2)])
async def test_a_server_that_comes_back_is_used_with_its_new_slots(before, after):
    port = free_port()

    @contextlib.contextmanager
    def server(slots):
        flags = ("-m", models.demo_gguf(), "--port", port, "-np", slots, "-c", 256 * slots)
        with Child([str(word) for word in (models.llama_server(), *flags)]) as child:
            yield child

    async with Engines(Settings(engine_url=f"http://127.0.0.1:{port}")) as engines:
        link, most = engines.link(), 0
        with server(before) as child:
            await child.until(lambda: engines.is_open)
            await generate(SHORT)
            assert link.scheduler.slots == before
        with server(after) as child:
            await child.until(lambda: engines.is_open and link.scheduler.slots == after)
            jobs = asyncio.gather(*(generate({**SHORT, "max_tokens": 8}) for _ in range(4)))
            while not jobs.done():
                most = max(most, link.scheduler.running)
                await asyncio.sleep(0.001)
    assert most == after and all("choices" in reply for (reply,) in jobs.result())


@pytest.mark.parametrize("supervised", [True, False])
async def test_slots_stay_as_known_through_bad_replies_and_then_follow_the_server(
    fake, monkeypatch, supervised
):
    state, refused = {"total_slots": 4, "status": 200}, []

    async def report(request):
        if state["status"] != 200:
            refused.append(request.path)
        listing = {"data": [{"id": "m", "owned_by": "llamacpp"}]}
        return web.json_response(state if request.path == "/props" else listing, status=state["status"])

    async def slots_become(count):
        while await generate(SHORT) and link.scheduler.slots != count:
            await asyncio.sleep(0.01)

    monkeypatch.setattr("engine.link._FRESH_S", 0)
    async with serve([web.get("/props", report), web.get("/v1/models", report), *fake.routes()]) as url:
        monkeypatch.setenv("ENGINE_URL", url)
        async with Engines(Settings.load()) if supervised else contextlib.nullcontext() as engines:
            link = engines.link() if supervised else attached(Settings.load()).link()
            await slots_become(4)
            state["status"] = 429
            while len(refused) < 3:
                await generate(SHORT)
            assert (link.scheduler.slots, link.backend.name) == (4, "llama.cpp")
            state.update(status=200, total_slots=2)
            await slots_become(2)
