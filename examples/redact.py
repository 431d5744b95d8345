"""Takes telephone numbers out of the answer, however the stream cuts them."""

from engine import Engine, rewrite
from utils import JobInput


async def handler(job):
    outputs = Engine().generate(JobInput(job["input"]))
    async for output in rewrite(outputs, r"\d{3}-\d{4}", "[number]"):
        yield output
