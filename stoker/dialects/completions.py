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

# Stop strings are matched on the event loop that serves every stream, so they are limited.
MAX_STOPS = 16
MAX_STOP_CHARS = 1000
_ROUTING = ("route", "body", "method", "openai_route", "openai_input", "stream")


async def backend_of(job: Job) -> Backend:
    """The kind of engine. For a server that Stoker did not start, it is known once that has answered."""
    link = job.engines.link(COMPLETIONS)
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
    """The completions input. In TGI and legacy vLLM, sampling filters are off unless asked for."""
    unfiltered = {"temperature": 1, "top_p": 1, **backend.unfiltered}
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    return rerouted(job, COMPLETIONS, {**unfiltered, **body, "stream": stream, **usage})


async def chunks(outputs: AsyncGenerator[Any, None], until: Stops) -> AsyncGenerator[dict[str, Any], None]:
    """The handler's outputs as chunks; a whole reply is one. The handler is closed at a stop string."""
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            found = chunks_in(output)
            if found is None:
                raise HandlerError(
                    "This route needs the handler to yield OpenAI completions, and it did not."
                )
            for chunk in found:
                yield chunk
            if until.found:
                break


def chunks_in(output: Any) -> list[dict[str, Any]] | None:
    """The chunks in one output, or None if it is of another kind. An error event is raised."""
    found = [output]
    if isinstance(output, str):
        events = sse.decoded(output)
        if not events and not output.startswith(":"):  # neither events nor a comment
            return None
        found = [event.data for event in events if event.data != b"[DONE]"]
    for chunk in found:
        if isinstance(chunk, dict) and chunk.get("error"):
            raise StokerError.from_item(chunk)
        if not (isinstance(chunk, dict) and isinstance(chunk.get("choices"), list)):
            return None
    return found
