"""Every way into a worker, each as a real process under a data limit, and bodies to try them with."""

import contextlib
import io
import json
import re
import resource
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from aiohttp import web

from tests.support.fake_queue import FakeQueue
from tests.support.net import until
from tests.support.vast import CHAT, QUICK, vast_worker
from tests.support.worker import HANDLER, STOKER, Child, queue_worker

MB = 1_000_000
CAP_MB = 1500
MESSAGE = b'{"role":"user","content":"Hi"}'
ESCAPES = rb"[{\"\\\n,"
CODE = rb"\tprint(rows[0], \"{name}\\n\")\n"
OK = "accepted"

Env = dict[str, Any]


def chat(messages: bytes) -> bytes:
    return b'{"max_tokens":1,"messages":[%b]}' % messages


def repeated(piece: bytes, size: int) -> bytes:
    return piece * (size // len(piece))


def said_over(piece: bytes, size: int) -> bytes:
    return b'{"role":"user","content":"%b"}' % repeated(piece, size)


def nested(size: int) -> bytes:
    return b"[" * (size // 2) + b"]" * (size // 2)


# Requests of about the size given. Where size is not their fault, it is a last message that is no object.
WRONG: dict[str, Callable[[int], bytes]] = {
    "deep": lambda size: chat(nested(size)),
    "deep, after escapes": lambda size: chat(said_over(ESCAPES, size) + b"," + nested(4000)),
    "tiny arrays": lambda size: chat(repeated(b"[],", size) + b"0"),
    "tiny arrays, a million": lambda size: chat(repeated(b"[],", min(size, 2_990_000)) + b"0"),
    "numbers": lambda size: chat(repeated(b"0,", size) + b"0"),
    "messages": lambda size: chat(repeated(MESSAGE + b",", size) + b"0"),
    "brackets in strings": lambda size: chat(repeated(b'"[\\"",', size) + b"0"),
}
VALID: dict[str, Callable[[int], bytes]] = {
    "messages": lambda size: chat(repeated(MESSAGE + b",", size) + MESSAGE),
    "source code": lambda size: chat(said_over(CODE, size)),
}


@dataclass
class EntryPoint:
    send: Callable[[bytes], Awaitable[str]]  # takes a chat request, and returns OK or why it was refused
    cpu_s: Callable[[], float]
    peak_mb: Callable[[], float]  # since it was last asked
    limit_bytes: int
    has_own_limit: bool = True


def capped(*command: str) -> list[str]:
    return ["sh", "-c", f'ulimit -d {CAP_MB * MB // 1024} && exec "$@"', "sh", *command]


def peak_mb(pid: int) -> float:
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024 / MB
    return 0


def cpu_s(pid: int) -> float:
    """Read from the clock that clock_getcpuclockid(3) names: /proc counts only in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def server_entry_point(child: Child, send: Callable[[bytes], Awaitable[str]], limit_bytes: int) -> EntryPoint:
    processes = [psutil.Process(child.pid), *child.descendants()]

    def peak() -> float:
        highest = max(peak_mb(process.pid) for process in processes)
        for process in processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        return highest

    return EntryPoint(send, lambda: sum(cpu_s(process.pid) for process in processes), peak, limit_bytes)


def verdict(status: int, reply: Any) -> str:
    """Only a 4xx counts as a refusal."""
    if not (error := reply.get("error")):
        return OK
    error = json.loads(error) if isinstance(error, str) else error
    assert 400 <= error.get("status", status) < 500, error
    return str(error["message"])


async def post(url: str, body: bytes) -> str:
    async with aiohttp.request("POST", url, data=io.BytesIO(body)) as response:
        return verdict(response.status, await response.json())


@contextlib.asynccontextmanager
async def run_entry_point(env: Env, folder: Path) -> AsyncIterator[EntryPoint]:
    """A process for each job, so its figures include starting up."""
    peaks: list[float] = []

    def has_ended(child: Child) -> bool:
        peaks.append(peak_mb(child.pid))
        return child.process.poll() is not None

    async def send(body: bytes) -> str:
        (folder / "job.json").write_bytes(b'{"input":%b}' % body)
        peaks.clear()
        with Child(capped(*STOKER, "run", "job.json"), env, folder) as child:
            await until(lambda: has_ended(child))
            log = child.log()
        if child.process.returncode == 0:
            return OK
        said = re.search(r"^Error: (.*)", log, re.MULTILINE)
        assert said and "Traceback" not in log and "MemoryError" not in log, log
        return said[1]

    yield EntryPoint(
        send, lambda: sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), lambda: max(peaks), 20 * MB
    )


class RawQueue(FakeQueue):
    """Hands over an input as the bytes that it is, which no JSON encoder would write."""

    async def _take(self, request: web.Request) -> web.Response:
        self.polls += 1
        if not (job := await self._next(self.waiting)):
            return web.Response(status=204)
        one = b'{"input":%b,"id":"%b"}' % (job.input, job.id.encode())
        job.input = None
        body = b"[%b]" % one if "batch_size" in request.query else one
        return web.Response(body=body, content_type="application/json")


@contextlib.asynccontextmanager
async def queue_entry_point(env: Env, folder: Path) -> AsyncIterator[EntryPoint]:
    """RunPod's queue refuses what is over 20 MB, as `stoker dev` does, so none reaches a worker."""
    queue = RawQueue()
    async with queue_worker(env, command=capped(*HANDLER), queue=queue) as child:

        async def send(body: bytes) -> str:
            return verdict(200, (await child.run(body)).results[0])

        entry_point = server_entry_point(child, send, 20 * MB)
        entry_point.has_own_limit = False
        yield entry_point


@contextlib.asynccontextmanager
async def listening(name: str, env: Env, folder: Path) -> AsyncIterator[tuple[Child, str]]:
    with Child(capped(*STOKER, name), {**env, "HOST": "127.0.0.1", "PORT": 0}, folder) as child:
        ready = await until(lambda: re.search(r"Ready at (http://[\d.]+:\d+)", child.log()), 120, child.log)
        try:
            yield child, ready[1]
        finally:
            child.process.terminate()  # so that it ends its own children
            await child.exited()


@contextlib.asynccontextmanager
async def serve_entry_point(env: Env, folder: Path) -> AsyncIterator[EntryPoint]:
    async with listening("serve", env, folder) as (child, url):
        yield server_entry_point(child, lambda body: post(url + CHAT, body), 30 * MB)


@contextlib.asynccontextmanager
async def dev_entry_point(env: Env, folder: Path) -> AsyncIterator[EntryPoint]:
    async with listening("dev", env, folder) as (child, url):
        yield server_entry_point(
            child, lambda body: post(f"{url}/v2/e/runsync", b'{"input":%b}' % body), 20 * MB
        )


@contextlib.asynccontextmanager
async def vast_entry_point(env: Env, folder: Path) -> AsyncIterator[EntryPoint]:
    async with vast_worker({**env, **QUICK}, command=capped(*STOKER, "vast"), cwd=folder) as vast:

        async def send(body: bytes) -> str:
            signed = json.dumps(vast.scaler.auth_data()).encode()
            return await post(
                vast.scaler.worker_url + CHAT, b'{"auth_data":%b,"payload":%b}' % (signed, body)
            )

        yield server_entry_point(vast.child, send, 30 * MB)


ENTRY_POINTS = {
    "run": run_entry_point,
    "queue": queue_entry_point,
    "serve": serve_entry_point,
    "dev": dev_entry_point,
    "vast": vast_entry_point,
}
