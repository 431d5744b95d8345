"""What aiohttp's session would do for a post, and the short way must do as well."""

import asyncio
import contextlib
import socket

import aiohttp
import pytest
from aiohttp import web

from stoker.platforms.runpod.posting import NotSent, Poster, Unanswered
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
            body = b"x" * 2_000_000
            reply = await Poster(session, f"{url}/{place}/$ID?a=b c").post(job_id, body, 60)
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
async def test_an_odd_reply_gives_its_status_or_leaves_the_post_in_doubt(answer, status):
    async def reply(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(answer)
        writer.close()

    async with (
        await asyncio.start_server(reply, "127.0.0.1", 0) as server,
        aiohttp.ClientSession() as session,
    ):
        poster = Poster(session, f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/$ID")
        with contextlib.nullcontext() if status else pytest.raises(Unanswered):
            assert (await poster.post("j", b"{}", 60)).status == status


async def test_a_post_is_known_to_be_unsent_if_its_connection_was_closed_or_refused():
    loop = asyncio.get_running_loop()
    async with aiohttp.ClientSession() as session:
        with socket.create_server(("127.0.0.1", 0)) as server:
            server.setblocking(False)
            poster = Poster(session, f"http://127.0.0.1:{server.getsockname()[1]}/$ID")
            first = asyncio.create_task(poster.post("j", b"{}", 60))
            kept, _ = await loop.sock_accept(server)
            await loop.sock_recv(kept, 10_000)
            kept.send(b"HTTP/1.1 204 No Content\r\n\r\n")
            assert (await first).status == 204
            kept.close()  # the event loop gets no turn in which to notice
            with pytest.raises(NotSent, match="Disconnected"):
                await poster.post("j", b"{}", 60)
            server.shutdown(socket.SHUT_RD)  # it no longer listens, and keeps its port
            with pytest.raises(NotSent, match="Connector"):
                await poster.post("j", b"{}", 60)


async def test_a_redirect_to_another_host_goes_without_the_key():
    keys = []

    async def take(request):
        keys.append(request.headers.get("Authorization"))
        return web.Response()

    async def moved(request):
        raise web.HTTPTemporaryRedirect(f"{elsewhere}/j")

    async with (
        serve([web.post("/j", take)]) as elsewhere,
        serve([web.post("/j", moved)]) as url,
        aiohttp.ClientSession(headers={"Authorization": "key"}) as session,
    ):
        await Poster(session, f"{url}/$ID").post("j", b"{}", 60)
    assert keys == [None]
