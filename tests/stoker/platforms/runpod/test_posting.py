"""What aiohttp's session would do for a post, and the short way must do as well."""

import asyncio
import contextlib

import aiohttp
import pytest
from aiohttp import web

from stoker.platforms.runpod.posting import Poster
from tests.support.net import serve


async def test_a_post_keeps_its_connection_follows_a_redirect_and_keeps_an_odd_id_as_text():
    seen = []

    async def take(request):
        seen.append((request.match_info["id"], request.query["a"], await request.read(), request.transport))
        assert request.headers["Authorization"] == "key" and "Evil" not in request.headers
        return web.Response(text="a" * 300_000, headers={"Retry-After": "3"})

    async def moved(request):
        raise web.HTTPTemporaryRedirect(request.path_qs.replace("/old/", "/new/"))

    routes = [web.post("/new/{id}", take), web.post("/old/{id}", moved)]
    async with serve(routes) as url, aiohttp.ClientSession(headers={"Authorization": "key"}) as session:
        for place, job_id in (("new", "j-1"), ("new", "é ?#\r\nEvil: 1"), ("old", "j-2")):
            reply = await Poster(session, f"{url}/{place}/$ID?a=b c").post(job_id, body := b"x" * 2_000_000)
            assert (reply.status, reply.headers["retry-after"]) == (200, "3")
            assert seen[-1] == (job_id, "b c", body, seen[0][3])


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n", 204),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{", 200),
        (b"HTTP/1.0 503 Busy\r\n\r\nlater", 503),
        (b"nonsense\r\n\r\n", None),
        (b"", None),
    ],
)
async def test_an_odd_reply_gives_its_status_or_a_client_error(answer, status):
    async def reply(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(answer)
        writer.close()

    async with (
        await asyncio.start_server(reply, "127.0.0.1", 0) as server,
        aiohttp.ClientSession() as session,
    ):
        poster = Poster(session, f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/$ID")
        with contextlib.nullcontext() if status else pytest.raises(aiohttp.ClientError):
            assert (await poster.post("j", b"{}")).status == status
