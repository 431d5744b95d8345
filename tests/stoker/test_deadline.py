"""A worker exits when it is told to, and goes on working when nobody reads its log."""

import asyncio
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.fake_queue import FakeQueue
from tests.support.net import serve, until
from tests.support.worker import FAKE_ENGINE, STOKER, alive, queue_worker

pytestmark = pytest.mark.processes

OWN_ENGINE = {"ENGINE_COMMAND": FAKE_ENGINE, "ENGINE_ARGS": "-m paced", "SHUTDOWN_TIMEOUT": 0}
STUBBORN = {
    "ignores its cancellation": "with contextlib.suppress(BaseException): await asyncio.sleep(600)",
    "blocks the loop": "time.sleep(600)",
    "holds the interpreter": r"re.match(r'(\w+\s?)+$', 'a' * 60 + '!')",
    "leaves a thread": "threading.Thread(target=time.sleep, args=[600]).start(); return",
}
HANDLER = """
import asyncio, contextlib, re, threading, time
async def handler(job):
    print("it has begun", flush=True)
    yield 1
    while True:
        {}
"""
NOISY = """
async def handler(job):
    for _ in range(3000):
        print("x" * 1000)
    yield 1
"""


async def exits_though(source, name):
    Path(name).write_text(HANDLER.format(source))
    async with queue_worker(OWN_ENGINE, command=[*STOKER, "worker", "--handler", name]) as worker:
        worker.queue.put({"prompt": "Hi"})
        await worker.until(lambda: "it has begun" in worker.log())
        children = worker.descendants()
        worker.process.terminate()
        assert await worker.exited(60) == 1, source
        assert "does not stop" in worker.log() or "re.match" in source
        await until(lambda: not alive(children))


@pytest.mark.slow
async def test_the_worker_exits_whatever_the_handler_does():
    await asyncio.gather(*(exits_though(one, f"h{n}.py") for n, one in enumerate(STUBBORN.values())))


async def test_a_log_that_nobody_reads_loses_lines_and_says_so(fake):
    Path("noisy.py").write_text(NOISY)
    queue = FakeQueue()
    async with serve(queue.routes()) as url:
        env = {**os.environ, **queue.worker_env(url), "ENGINE_URL": fake.url}
        command = [*STOKER, "worker", "--handler", "noisy.py"]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as worker:
            try:
                jobs = [queue.put({"prompt": "Hi"}) for _ in range(3)]
                await until(lambda: all(job.results for job in jobs))
            finally:
                worker.terminate()
                log = await asyncio.to_thread(worker.stdout.read)
    assert [job.output for job in jobs] == [[1]] * 3
    assert b"lines were dropped here" in log and len(log) < 3_000_000
