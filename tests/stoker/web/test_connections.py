"""Idle, slow, heavy and malformed connections."""

import asyncio
import contextlib
import io
import json
import resource
import socket
from urllib.parse import urlsplit

import pytest

from stoker.web import connections
from tests.support import entry_points
from tests.support.net import until
from tests.support.serving import served
from tests.support.vast import CHAT, QUICK, vast_worker
from tests.support.worker import FAKE_ENGINE, STOKER, Child

OWN_ENGINE = {"ENGINE_COMMAND": FAKE_ENGINE, "ENGINE_ARGS": "-m paced"}
QUESTION = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
FEW_DESCRIPTORS = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"]


def address(url):
    return urlsplit(url).hostname, urlsplit(url).port


@contextlib.asynccontextmanager
async def entry_point(name):
    """Yields the process, its URL, and a call that returns `entry_points.OK` once a job has been answered."""
    command = [*FEW_DESCRIPTORS, *STOKER, name]
    if name == "vast":
        async with vast_worker({**OWN_ENGINE, **QUICK}, command=command) as vast:
            url = vast.scaler.worker_url
            envelope = lambda: {"auth_data": vast.scaler.auth_data(), "payload": QUESTION}  # noqa: E731
            yield vast.child, url, lambda: entry_points.post(url + CHAT, json.dumps(envelope()).encode())
        return
    route, body = (CHAT, QUESTION) if name == "serve" else ("/v2/e/runsync", {"input": QUESTION})
    with Child(command, {**OWN_ENGINE, "HOST": "127.0.0.1", "PORT": 0}) as child:
        await child.until(lambda: "Ready at " in child.log())
        url = "http://{}:{}".format(*address(child.log().split("Ready at ")[1].split()[0].rstrip(".")))
        yield child, url, lambda: entry_points.post(url + route, json.dumps(body).encode())
        child.process.terminate()
        await child.exited()


@pytest.mark.parametrize("name", ["serve", "dev", "vast"])
async def test_a_server_outlasts_more_silent_connections_than_it_has_descriptors_and_logs_no_bad_request(
    name,
):
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 600
    async with entry_point(name) as (child, url, ask):
        with contextlib.ExitStack() as silent:
            for _ in range(400):
                _, writer = await asyncio.open_connection(*address(url))
                silent.callback(writer.close)
            assert await ask() == entry_points.OK
        for malformed in (b"a-private-prompt\x00 / HTTP/1.1", b"GET / HTTP/1.1\r\nKey a-private-key"):
            reader, writer = await asyncio.open_connection(*address(url))
            writer.write(malformed + b"\r\n\r\n")
            assert b" 400 " in await reader.readline()
            writer.close()
        assert await ask() == entry_points.OK
        log = child.log()
    assert "a-private" not in log and "Traceback" not in log and log.count("Starting the engine") == 1


async def test_headers_have_a_deadline_that_a_slow_answer_does_not_meet(fake, monkeypatch):
    monkeypatch.setattr(connections, "HEADERS_TIMEOUT_S", 0.3)
    async with served(fake.url) as server:
        reader, writer = await asyncio.open_connection(*address(server.url))
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: loc")
        assert (await server.call(CHAT, {**QUESTION, "fake": {"gap": 1}})).status == 200
        with contextlib.suppress(ConnectionError):
            assert await asyncio.wait_for(reader.read(), 10) == b""
        writer.close()


async def test_a_request_that_stops_after_its_headers_gives_way_at_the_cap(fake, monkeypatch):
    monkeypatch.setattr(connections, "MOST_CONNECTIONS", 4)
    async with served(fake.url) as server:
        with contextlib.ExitStack() as slow:
            for count in range(1, 5):
                caller = slow.enter_context(socket.create_connection(address(server.url)))
                caller.send(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
                await until(lambda: len(server.life.running) == count)  # noqa: B023
            assert (await server.call("/ping")).status == 200


async def test_waiting_bodies_share_a_budget_that_comes_back_when_callers_leave(fake):
    heavy = json.dumps({"prompt": "x" * 900_000, "max_tokens": 1}).encode()
    async with served(fake.url, MAX_CONCURRENCY=1, MAX_BODY_MB=1) as server:

        def send():
            return asyncio.create_task(server.call("/v1/completions", data=io.BytesIO(heavy)))

        async with server.open(
            CHAT, {**QUESTION, "max_tokens": 9, "stream": True, "fake": {"fault": "stall"}}
        ):
            waiting = []
            for count in range(1, 5):
                waiting.append(send())
                await until(lambda: server.link.scheduler.waiting == count)  # noqa: B023
            refused = await send()
            assert refused.status == 429 and "4,000,000 bytes" in refused.said["error"]["message"]
            waiting.pop().cancel()
            await until(lambda: server.link.scheduler.waiting == 3)
            waiting.append(send())
            await until(lambda: server.link.scheduler.waiting == 4)
        assert [reply.status for reply in await asyncio.gather(*waiting)] == [200] * 4
