"""Answers some questions without the model."""

from engine import Engine
from utils import JobInput


async def handler(job):
    job_input = JobInput(job["input"])
    engine = Engine()
    if "refund" in job_input.text.lower():
        outputs = engine.reply(job_input, "Please write to our support team.")
    else:
        outputs = engine.generate(job_input)
    async for output in outputs:
        yield output
