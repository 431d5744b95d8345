"""What the servers share in stoker/web/, beyond what the queue's own tests reach."""

import asyncio

import pytest
from aiohttp import web

from stoker.devqueue.replies import refusals
from stoker.web.bodies import read_json
from stoker.web.listening import listening
from utils.errors import ConfigError
from utils.settings import ServerSettings


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
async def test_every_interface_needs_a_key_or_a_waiver(host):
    with pytest.raises(ConfigError, match="Set API_KEY, or ALLOW_NO_KEY"):
        async with listening(web.Application(), host, 0, ServerSettings()):
            pass


@pytest.mark.parametrize("env", [{"API_KEY": "k"}, {"ALLOW_NO_KEY": "yes"}])
async def test_a_key_or_a_waiver_opens_every_interface(env, monkeypatch):
    asked, site = [], web.TCPSite

    def on_loopback(runner, host, port, **options):
        asked.append(host)
        return site(runner, "127.0.0.1", port, **options)

    monkeypatch.setattr(web, "TCPSite", on_loopback)
    async with listening(web.Application(), "0.0.0.0", 0, ServerSettings.load(env)):
        assert asked == ["0.0.0.0"]


async def test_a_busy_or_impossible_port_is_explained():
    async with listening(web.Application(), "127.0.0.1", 0, ServerSettings()) as url:
        port = int(url.rpartition(":")[2])
        for wrong, words in ((port, f"Port {port} is in use"), (70_000, "70000 is not a port")):
            with pytest.raises(ConfigError, match=words):
                async with listening(web.Application(), "127.0.0.1", wrong, ServerSettings()):
                    pass


@pytest.mark.parametrize(("length", "status"), [(50, b"408"), (101, b"413")])
async def test_a_body_that_never_comes_is_not_waited_for(length, status):
    async def handle(request):
        return web.json_response(await read_json(request, 100, timeout_s=0.05))

    app = web.Application(middlewares=[refusals])
    app.router.add_post("/", handle)
    async with listening(app, "127.0.0.1", 0, ServerSettings(), shutdown_timeout_s=0.05) as url:
        reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
        writer.write(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % length)
        assert status in await reader.readline()
        writer.close()
