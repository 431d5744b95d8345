"""What the translators share: the completions job that the handler sees, and reading what it yields."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from engine.backends.base import Backend
from stoker.dialects import Job
from utils import sse
from utils.deltas import Stops
from utils.errors import HandlerError, InvalidRequest, StokerError
from utils.routes import COMPLETIONS

MAX_STOPS, MAX_STOP_CHARS = 16, 1000  # matching them runs on the loop that serves every stream
_ROUTING = ("route", "body", "method", "openai_route", "openai_input", "stream")


async def backend_of(job: Job) -> Backend:
    """The kind of engine. For a server that Stoker did not start, it is known once that has answered."""
    link = job.pool.link(COMPLETIONS)
    if link.settings.engine_url:
        await link.ready()
    return link.backend


def body_of(job: Job) -> dict[str, Any]:
    if not isinstance(job.shape.body, dict):
        raise InvalidRequest(f"{job.shape.route} needs an object as its request body.", param="body")
    return job.shape.body


def rerouted(job: Job, route: str, body: dict[str, Any] | None) -> dict[str, Any]:
    """The input for another route. Keys that the user's handler may read stay."""
    kept = {name: value for name, value in job.shape.fields.items() if name not in _ROUTING}
    return {**kept, "openai_route": route, "openai_input": body}


def job_input(job: Job, body: dict[str, Any], backend: Backend, stream: bool) -> dict[str, Any]:
    """The completions input. Both dialects filter nothing unless asked, whatever the engine's defaults."""
    unfiltered = {"temperature": 1, "top_p": 1, **backend.unfiltered}
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    return rerouted(job, COMPLETIONS, {**unfiltered, **body, "stream": stream, **usage})


async def chunks(outputs: AsyncGenerator[Any, None], until: Stops) -> AsyncGenerator[dict[str, Any], None]:
    """The handler's outputs as chunks, a whole reply as one. A stop string ends the handler."""
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            if (found := chunks_in(output)) is None:
                raise HandlerError(
                    "This route needs the handler to yield OpenAI completions, and it did not."
                )
            for chunk in found:
                yield chunk
            if until.found:
                break


def chunks_in(output: Any) -> list[dict[str, Any]] | None:
    """The chunks in one output, or None if it is of another kind. An error event is raised."""
    found = [event.data for event in sse.decoded(output)] if isinstance(output, str) else [output]
    if not found and not output.startswith(":"):  # neither events nor a comment
        return None
    found = [chunk for chunk in found if chunk != b"[DONE]"]
    for chunk in found:
        if isinstance(chunk, dict) and chunk.get("error"):
            raise StokerError.from_item(chunk)
        if not (isinstance(chunk, dict) and isinstance(chunk.get("choices"), list)):
            return None
    return found
