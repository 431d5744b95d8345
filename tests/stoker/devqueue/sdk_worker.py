"""Someone else's worker: the stock SDK and nothing of Stoker's."""

import asyncio
import os
import signal
import time
from pathlib import Path

import runpod


async def handler(job):
    asked = job["input"]
    if "die_unless" in asked and not Path(asked["die_unless"]).exists():
        Path(asked["die_unless"]).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if "raise" in asked:
        raise ValueError(asked["raise"])
    if "variables" in asked:
        yield {name: os.environ.get(name) for name in asked["variables"]}
    for item in asked.get("yield", []):
        yield item
    if asked.get("block"):
        time.sleep(600)
    if "hang" in asked:
        try:
            await asyncio.Future()
        finally:
            Path(asked["hang"]).touch()


if __name__ == "__main__":
    runpod.serverless.start(
        {
            "handler": handler,
            "return_aggregate_stream": True,
            "concurrency_modifier": lambda _: 16,
            "refresh_worker": "REFRESH" in os.environ,
        }
    )
