"""Loopback servers, and waiting for conditions."""

import asyncio
import collections
import contextlib
import time

from aiohttp import web

from engine.launch import LOOPBACK
from engine.runtime import ports

_reserved = collections.deque()


def free_port():
    """It stays reserved against tests in other processes, until long after this test has ended."""
    if len(_reserved) == 64:
        _reserved.popleft().close()
    _reserved.append(ports.reserve(LOOPBACK))
    return _reserved[-1].getsockname()[1]


@contextlib.asynccontextmanager
async def serve(routes, port=0):
    """Serve aiohttp routes on loopback and yield the base URL."""
    app = web.Application(client_max_size=64 << 20)
    app.add_routes(routes)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def until(condition, timeout=60, explain=str):
    """Return the condition's first true value. `explain()` adds to the failure, say with a log."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s\n{explain()}"
        await asyncio.sleep(0.01)
    return value
