"""The campaign's worker: the stock handler, a job that reports on the process, and faults to plant.

SABOTAGE names one guarantee to break on purpose, to show that the campaign notices.
"""

import asyncio
import contextlib
import gc
import itertools
import logging
import os
import socket
import subprocess

import psutil

from engine import engines
from engine.calls.request import Request
from engine.scheduler.sequence import Part
from handler import handler as stock_handler
from stoker.entry import main

SABOTAGE = os.environ.get("SABOTAGE")
_numbers = itertools.count(1)
_kept = []


def vitals():
    gc.collect()
    process = psutil.Process()
    return {"tasks": len(asyncio.all_tasks()), "fds": process.num_fds(), "rss": process.memory_info().rss}


async def endless(run):
    yield await asyncio.Event().wait()


async def sabotage(job):
    from stoker.platforms.runpod.queue import QueueClient

    if SABOTAGE == "end-twice":
        async with contextlib.aclosing(QueueClient()) as queue:
            await queue.post_result(job["id"], b'{"output":[]}')
    elif SABOTAGE == "post-twice":
        async with contextlib.aclosing(QueueClient()) as queue:
            for _ in range(2):
                await queue.post_output(job["id"], b'": a chunk with no text\\n\\n"')
    elif SABOTAGE == "never-end":
        await asyncio.Event().wait()
    elif SABOTAGE == "slot" and not _kept:
        _kept.append(engines.started().link().scheduler.scheduled([Part(Request("/leak", {}), endless)]))
        await _kept[0].__aenter__()
    elif SABOTAGE == "socket":
        _kept.append(socket.socket())
    elif SABOTAGE == "task":
        _kept.append(asyncio.create_task(asyncio.Event().wait()))
    elif SABOTAGE == "child" and not _kept:
        _kept.append(subprocess.Popen(["sleep", "600"], start_new_session=True))
    elif SABOTAGE == "memory":
        _kept.append(b"x" * 2_000_000)
    elif SABOTAGE == "log":
        logging.getLogger("stoker").info("%s", job["input"])


async def handler(job):
    if job.get("input") == {"vitals": True}:
        yield vitals()
        return
    number = next(_numbers)
    if SABOTAGE and number % (100 if SABOTAGE == "never-end" else 10) == 0:
        await sabotage(job)
    outputs = stock_handler(job)
    if SABOTAGE == "lose-text" and number % 10 == 0 and isinstance(first := await anext(outputs), dict):
        yield first
    async for output in outputs:
        yield output


if __name__ == "__main__":
    main(handler)
