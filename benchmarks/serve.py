"""What `stoker serve` adds to calling a paced engine directly. Exits 1 if a goal is missed.

    python -m benchmarks.serve

The engine, the server and this client are three processes. Direct and served trials take turns, so that
other load on the machine falls on both.
"""

import asyncio
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from tests.support.worker import STOKER, paced_engine

STREAMS = 64
PREFILL_S = 0.02
GAP_S = 0.02
TOKENS = 100
FIRST_TOKEN_PAIRS = 200
ROUNDS = 3
REQUESTS_PER_STREAM = 2
HANG_UPS = 5
MOST_ADDED_MS = 3
LEAST_THROUGHPUT = 0.98
MOST_HANG_UP_S = 1
ROUTES = {"OpenAI": "/v1/completions", "TGI": "/generate_stream", "legacy vLLM": "/generate"}


@contextlib.contextmanager
def server(engine_url: str) -> Iterator[str]:
    env = {**os.environ, "ENGINE_URL": engine_url, "MAX_CONCURRENCY": str(STREAMS), "LOG_LEVEL": "info"}
    command = [*STOKER, "serve", "--host", "127.0.0.1", "--port", "0"]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        child = subprocess.Popen(command, env={**env, "API_KEY": ""}, cwd=folder, stderr=output)
        try:
            deadline = time.monotonic() + 60
            while not (ready := re.search(r"Ready at (\S+)\. ", log.read_text())):
                if child.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The server did not start.\n{log.read_text()}")
                time.sleep(0.05)
            yield ready[1]
        finally:
            child.terminate()
            child.wait()


def body_for(url: str, tokens: int) -> dict[str, Any]:
    if url.endswith(ROUTES["TGI"]):
        return {"inputs": "Hi", "parameters": {"max_new_tokens": tokens}}
    return {"prompt": "Hi", "max_tokens": tokens, "stream": True}


async def stream(session: aiohttp.ClientSession, url: str, tokens: int) -> float:
    """Read a whole answer, and return the time at which its first token came."""
    async with session.post(url, json=body_for(url, tokens)) as response:
        first = await response.content.readany()
        arrived = time.perf_counter()
        answer = first + await response.content.read()
    if b" w0" not in first or f" w{tokens - 1}".encode() not in answer:
        sys.exit(f"{url} gave a wrong answer: {answer[-300:]!r}")
    return arrived


async def added_ms(session: aiohttp.ClientSession, direct: str, served: str) -> float:
    times_s: dict[str, list[float]] = {direct: [], served: []}
    for _ in range(FIRST_TOKEN_PAIRS):
        for url, taken in times_s.items():
            began = time.perf_counter()
            taken.append(await stream(session, url, 2) - began)
    return (statistics.median(times_s[served]) - statistics.median(times_s[direct])) * 1e3


async def throughput_ratio(session: aiohttp.ClientSession, direct: str, served: str) -> float:
    """Each caller sends request after request. Their starts are spread over one second."""

    async def caller(url: str, delay_s: float) -> float:
        await asyncio.sleep(delay_s)
        began = time.perf_counter()
        for _ in range(REQUESTS_PER_STREAM):
            await stream(session, url, TOKENS)
        return REQUESTS_PER_STREAM * TOKENS / (time.perf_counter() - began)

    async def tokens_per_s(url: str) -> float:
        return sum(await asyncio.gather(*(caller(url, i / STREAMS) for i in range(STREAMS))))

    return statistics.median([await tokens_per_s(served) / await tokens_per_s(direct) for _ in range(ROUNDS)])


async def hang_up_s(session: aiohttp.ClientSession, url: str, streamed: bool) -> float:
    """With every slot taken, from one caller's hang-up to the first token of a request that waited."""

    async def hold() -> None:
        async with session.post(url, json={**body_for(url, 10_000), "stream": streamed}) as response:
            await response.read()

    holders = [asyncio.create_task(hold()) for _ in range(STREAMS)]
    await asyncio.sleep(1)
    waiter = asyncio.create_task(stream(session, url, 2))
    await asyncio.sleep(0.2)
    if waiter.done():
        sys.exit("The request did not wait, so the slots were not full.")
    began = time.perf_counter()
    holders[0].cancel()
    taken_s = await waiter - began
    for holder in holders:
        holder.cancel()
    await asyncio.gather(*holders, return_exceptions=True)
    return taken_s - PREFILL_S - GAP_S


async def measure(engine_url: str, server_url: str) -> bool:
    direct = f"{engine_url}/v1/completions"
    met = True
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        for name, route in ROUTES.items():
            added = await added_ms(session, direct, server_url + route)
            ratio = await throughput_ratio(session, direct, server_url + route)
            report(f"{name}: first token {added:+.2f} ms, throughput {ratio:.3f} of direct")
            met = met and added <= MOST_ADDED_MS and ratio >= LEAST_THROUGHPUT
        for kind, streamed in (("Streamed", True), ("Plain", False)):
            url = server_url + ROUTES["OpenAI"]
            worst_s = max([await hang_up_s(session, url, streamed) for _ in range(HANG_UPS)])
            report(f"{kind} hang-up: the slot is in use again after {worst_s * 1e3:.0f} ms at worst")
            met = met and worst_s <= MOST_HANG_UP_S
    return met


def report(line: str) -> None:
    print(f"{line} (load average {os.getloadavg()[0]:.1f})", flush=True)


def main() -> None:
    print(f"{STREAMS} streams of {TOKENS} tokens, one every {GAP_S * 1e3:g} ms; {os.cpu_count()} cores")
    print(f"Goals: at most +{MOST_ADDED_MS} ms, at least {LEAST_THROUGHPUT}, within {MOST_HANG_UP_S} s")
    with paced_engine(STREAMS, PREFILL_S, GAP_S) as engine_url, server(engine_url) as server_url:
        sys.exit(0 if uvloop.run(measure(engine_url, server_url)) else 1)


if __name__ == "__main__":
    main()
