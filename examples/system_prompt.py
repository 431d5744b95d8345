"""Adds a system prompt, and keeps e-mail addresses from the model."""

import re

from engine import Engine
from utils import JobInput


async def handler(job):
    job_input = JobInput(job["input"])
    job_input.rewrite_user(lambda text: re.sub(r"[\w.+-]{1,64}@[\w.-]+\w", "[e-mail]", text))
    job_input.add_system("Your name is Ada. Answer in one sentence.")
    async for output in Engine().generate(job_input):
        yield output
