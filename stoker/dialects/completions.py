"""What the translators share: the completions job that the handler sees, and reading what it yields."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from engine.calls import link
from stoker.dialects import spoken
from stoker.dialects.stops import Stops
from utils import jsonio, sse
from utils.errors import HandlerError, InvalidRequest, StokerError
from utils.job import COMPLETIONS

LLAMA_CPP, OLLAMA, VLLM, TGI = "llama.cpp", "Ollama", "vLLM", "TGI"
MAX_STOPS, MAX_STOP_CHARS = 16, 1000  # matching them runs on the loop that serves every stream
_ROUTING = ("route", "body", "method", "openai_route", "openai_input", "stream")


async def engine_name() -> str | None:
    """The kind of engine. For a server that Stoker did not start, it is known once that has answered."""
    engine = link.started()
    if engine and engine.settings.engine_url:
        await engine.ready()
    return engine.backend.name if engine else None


def body_of(fields: dict[str, Any]) -> dict[str, Any]:
    body = spoken.body_of(fields)
    if not isinstance(body, dict):
        route = spoken.route_of(fields)
        raise InvalidRequest(f"{route} needs an object as its request body.", param="body")
    return body


def rerouted(fields: dict[str, Any], route: str, body: dict[str, Any] | None) -> dict[str, Any]:
    """The input for another route. Keys that the user's handler may read stay."""
    kept = {name: value for name, value in fields.items() if name not in _ROUTING}
    return {**kept, "openai_route": route, "openai_input": body}


def job(fields: dict[str, Any], body: dict[str, Any], engine: str | None, stream: bool) -> dict[str, Any]:
    """The completions input. Both dialects filter nothing unless asked, whatever the engine's defaults."""
    unfiltered = {"temperature": 1, "top_p": 1, **({"top_k": 0, "min_p": 0} if engine == LLAMA_CPP else {})}
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    return rerouted(fields, COMPLETIONS, {**unfiltered, **body, "stream": stream, **usage})


async def chunks(outputs: AsyncGenerator[Any, None], until: Stops) -> AsyncGenerator[dict[str, Any], None]:
    """The handler's outputs as chunks, a whole reply as one. A stop string hangs up on the engine."""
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
    if until.found:
        # Let the loop close the generator that the handler dropped: that counts its tokens for the log.
        for _ in range(3):
            await asyncio.sleep(0)


def chunks_in(output: Any) -> list[dict[str, Any]] | None:
    """The chunks in one output, or None if it is of another kind. An error event is raised."""
    try:
        found = _parsed(output) if isinstance(output, str) else [output]
    except ValueError:
        return None
    for chunk in found:
        if isinstance(chunk, dict) and chunk.get("error"):
            raise StokerError.from_item(chunk)
        if not (isinstance(chunk, dict) and isinstance(chunk.get("choices"), list)):
            return None
    return found


def _parsed(text: str) -> list[Any]:
    if text.startswith("data: {") and text.find("\n") == len(text) - 2:  # the usual case: one event
        return [jsonio.loads(text[6:])]
    events = sse.parse(text)
    if not events and not text.startswith(":"):
        raise ValueError("neither events nor a comment")
    return [jsonio.loads(event.data) for event in events if event.data != b"[DONE]"]


def text_of(choice: dict[str, Any]) -> str:
    """A handler may have made the job a chat, so all three shapes count."""
    said = choice.get("delta") or choice.get("message") or {}
    return str(choice.get("text") or said.get("content") or "")
