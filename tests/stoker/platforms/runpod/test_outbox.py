import asyncio
import contextlib

from engine.engines import Engines
from stoker.jobs import Job
from stoker.platforms.runpod.outbox import Outbox
from utils import sse
from utils.settings import Settings


async def test_spacing_holds_back_the_middle_of_a_stream_but_not_its_start_or_end():
    tokens = asyncio.Queue()

    async def handler(_):
        while (token := await tokens.get()) is not None:
            yield sse.frame(token)

    outbox = Outbox(handler, Job({"id": "j", "input": {}}, Engines(Settings())))
    async with contextlib.aclosing(outbox.batches(lambda: 3600)) as batches:
        for token in (1, 2):
            tokens.put_nowait(token)
            assert await anext(batches) == sse.frame(token)
        held = asyncio.ensure_future(anext(batches))
        for token in (3, 4, None):
            tokens.put_nowait(token)
            for _ in range(10):
                await asyncio.sleep(0)
        assert await held == sse.frame(3) + sse.frame(4)
