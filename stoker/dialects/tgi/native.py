"""TGI's routes when TGI is the engine: bodies and replies pass as they are."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from stoker.dialects import completions
from stoker.jobs import Call, Job
from utils import sse
from utils.errors import IncompleteStream, InvalidRequest
from utils.routes import INFO


async def translate(job: Job, call: Call) -> AsyncGenerator[Any, None]:
    route, stream = job.shape.route, job.shape.stream
    body = None
    if route != INFO:
        body = completions.body_of(job)
        if "inputs" not in body:  # an empty body would become a GET
            raise InvalidRequest("`inputs` is missing.", param="inputs")
        if stream or "stream" in body:
            body = {**body, "stream": stream}
    last = None
    async with contextlib.aclosing(call(completions.rerouted(job, route, body))) as outputs:
        async for last in outputs:
            yield last
    for _, event in sse.decoded(last)[-1:] if isinstance(last, str) else ():
        if isinstance(event, dict) and event.get("generated_text", "") is None:
            raise IncompleteStream("The engine's stream ended before its last token.")
