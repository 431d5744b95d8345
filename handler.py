"""The worker's entry point, and the file to edit: every job passes through `handler`, whatever its way in."""

from collections.abc import AsyncIterator
from typing import Any

from engine import Engine
from utils import JobInput


async def handler(job: dict[str, Any]) -> AsyncIterator[Any]:
    job_input = JobInput(job["input"])
    engine = Engine()
    async for output in engine.generate(job_input):
        yield output


if __name__ == "__main__":
    from stoker.entry import main

    main(handler)
