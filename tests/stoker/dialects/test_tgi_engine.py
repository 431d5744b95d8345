"""TGI as the engine, by its stand-in: its own routes pass through untranslated."""

import pytest
from aiohttp import web

from handler import handler
from tests.support.fake_queue import events
from tests.support.net import serve
from tests.support.serving import calling, served
from tests.support.tgi import StandIn

BODY = {"inputs": "Hi", "parameters": {"details": True, "watermark": True, "stop": ["France"]}}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/generate", BODY),
        ("/generate_stream", BODY),
        ("/", BODY),
        ("/", {**BODY, "stream": True}),
        ("/info", None),
    ],
)
async def test_the_reply_is_tgis_own_and_still_passes_the_handler_and_a_slot(route, body):
    tgi, seen = StandIn(), []

    def watching(job):
        seen.append(job["input"]["openai_route"])
        return handler(job)

    async with (
        serve(tgi.routes()) as url,
        served(url, watching, wait=False) as server,
        calling(url) as engine,
    ):
        through = (await server.call(route, body)).said
        assert (await server.metrics())["stoker_wait_seconds_count"] == 1
        assert [path for path, _ in tgi.calls if path != "/tokenize"] == ([route] if body else [])
        direct = (await engine.call(route, body)).said
    assert seen == [route]
    assert (events(through) == events(direct) != []) if isinstance(direct, str) else through == direct


@pytest.mark.parametrize("route", ["/generate", "/generate_stream"])
async def test_its_refusals_keep_their_kind(route):
    async with serve(StandIn().routes()) as url, served(url) as server:
        response = await server.call(route, {"inputs": "Hi", "parameters": {"temperature": 0}})
    assert (response.status, response.said["error_type"]) == (422, "validation")
    assert "`temperature` must be strictly positive" in response.said["error"]


async def test_a_stream_that_stops_short_ends_with_an_error():
    async def cut(_):
        return web.Response(text='data: {"token": {"text": "a"}, "generated_text": null}\n\n')

    routes = [route for route in StandIn().routes() if route.path != "/generate_stream"]
    async with serve([*routes, web.post("/generate_stream", cut)]) as url, served(url) as server:
        first, last = events((await server.call("/generate_stream", BODY)).said)
    assert (first["token"]["text"], last["error_type"]) == ("a", "incomplete_generation")


async def test_legacy_vllm_is_translated_for_it():
    async with serve(StandIn().routes()) as url, served(url) as server:
        response = await server.call("/generate", {"prompt": "Q:", "n": 2, "max_tokens": 9, "stop": " of"})
    assert response.said == {"text": ["Q:The capital"] * 2}
