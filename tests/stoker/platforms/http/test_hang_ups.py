"""A caller who leaves gives its slot back. benchmarks/serve.py measures how soon."""

import asyncio

import pytest
from aiohttp import web

from engine.engines import Engines
from handler import handler
from stoker.web.respond import job_for, respond
from tests.support.net import until
from tests.support.serving import calling, served
from utils.scope import HUNG_UP
from utils.settings import Settings

COMPLETIONS = "/v1/completions"
STALLS = {"prompt": "Hi", "max_tokens": 9, "fake": {"fault": "stall", "gap": 0}}
SILENT = {"prompt": "Hi", "fake": {"fault": "silent"}}
LONG = {"prompt": "Once", "max_tokens": 200, "ignore_eos": True}
CASES = [SILENT, {**SILENT, "stream": True}, {**STALLS, "stream": True}]


@pytest.mark.parametrize("body", CASES)
async def test_leaving_stops_a_running_request_and_drops_a_waiting_one(fake, body):
    async with served(fake.url, MAX_CONCURRENCY=1) as server:
        running = asyncio.create_task(server.call(COMPLETIONS, body))
        await until(lambda: fake.inside)
        waiting = asyncio.create_task(server.call(COMPLETIONS, body))
        await until(lambda: server.link.scheduler.waiting)
        waiting.cancel()
        await until(lambda: not server.link.scheduler.waiting)
        running.cancel()
        await until(lambda: fake.calls[0].cut)
        assert (await server.call(COMPLETIONS, {"prompt": "Hi", "max_tokens": 1})).status == 200
        assert len(fake.calls) == 2
        assert (await server.metrics())[f"stoker_requests_total {COMPLETIONS} {HUNG_UP}"] == 2


@pytest.mark.parametrize("body", CASES)
async def test_respond_notices_by_itself_on_a_server_that_cancels_no_handler(fake, body):
    async def route(request):
        return await respond(request, handler, job_for(COMPLETIONS, await request.json(), engines))

    runner = web.ServerRunner(web.Server(route, handler_cancellation=False), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    async with Engines(Settings(engine_url=fake.url)) as engines, calling(url) as server:
        running = asyncio.create_task(server.call(COMPLETIONS, body))
        await until(lambda: fake.inside)
        running.cancel()
        await until(lambda: fake.calls[0].cut)
    await runner.cleanup()


FLOOD = {"prompt": "Hi", "max_tokens": 500, "stream": True, "fake": {"token": "x" * 50_000}}


async def test_callers_who_stop_reading_hold_no_slot(fake):
    async with (
        served(fake.url, MAX_CONCURRENCY=2) as server,
        server.open(COMPLETIONS, FLOOD),
        server.open(COMPLETIONS, FLOOD),
    ):
        assert (await server.call(COMPLETIONS, {"prompt": "Hi"})).status == 200
        assert len(server.life.running) == 2


async def test_a_caller_who_stops_reading_is_dropped_in_the_end(fake):
    async with served(fake.url, STALL_TIMEOUT=1) as server, server.open(COMPLETIONS, FLOOD):
        await until(lambda: not server.life.running)


@pytest.mark.parametrize(
    ("route", "asked"),
    [
        (COMPLETIONS, LONG),
        (COMPLETIONS, {**LONG, "stream": True}),
        ("/v1/chat/completions", {**LONG, "messages": [{"role": "user", "content": "Hi"}]}),
        ("/generate", {**LONG, "stop": ["never said"]}),
        ("/generate", {"inputs": "1, 2, 3, 4,", "parameters": {"max_new_tokens": 200, "details": True}}),
    ],
)
async def test_llama_cpp_stops_generating(llama_url, route, asked):
    async def decoded(engine):
        """The tokens made so far, or None if no slot works."""
        busy = [slot for slot in (await engine.call("/slots")).said if slot["is_processing"]]
        progress = busy and busy[0]["next_token"]
        return (progress[0] if isinstance(progress, list) else progress)["n_decoded"] if busy else None

    async with served(llama_url) as server, calling(llama_url) as engine:
        running = asyncio.create_task(server.call(route, asked))
        while not (most := await decoded(engine)):
            assert not running.done(), running.result().said
            await asyncio.sleep(0.02)
        running.cancel()
        while (now := await decoded(engine)) is not None:
            most = now
            await asyncio.sleep(0.02)
    assert most < 150
