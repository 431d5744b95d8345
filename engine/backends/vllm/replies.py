"""vLLM's refusals, reworded to name the setting to change, and its finish reason for a call that was cut."""

import contextlib
from typing import Any

from engine.calls.request import Request
from utils.errors import StokerError, Unsupported
from utils.routes import ENGINE_ROUTES, Task
from utils.sse import Events

_NO_PARSER = (
    "`tools` needs a parser on vLLM: set TOOL_CALL_PARSER to the one for this model, such as hermes "
    "(or --tool-call-parser in ENGINE_ARGS), and do not set ENABLE_AUTO_TOOL_CHOICE to false."
)


def reworded(error: StokerError, request: Request) -> StokerError:
    """Only vLLM knows whether tools need a parser, since some models bring one."""
    route = request.path
    if request.budget and error.status < 500 and "reasoning_config" in error.message:
        return request.budget.refusal("by vLLM without REASONING_PARSER. Set it to the one for this model.")
    if error.status < 500 and "--tool-call-parser to be set" in error.message:
        return Unsupported(_NO_PARSER, param="tools")
    if error.status == 404 and error.message.endswith("Not Found") and route in ENGINE_ROUTES:
        setting = (ENGINE_ROUTES[route].task or Task.GENERATION).value
        message = f"vLLM offers no {route} for this kind of model: see {setting} and RUNNER."
        return Unsupported(message, param="route")
    return error


def mark_cut_calls(data: dict[str, Any], request: Request, context: int | None) -> None:
    """vLLM says `tool_calls` once it has parsed a call, even if the limit cut the call or those after it.

    `data` is a chunk with its choice's usage so far, or a reply, whose choices have `token_ids` if several.
    """
    usage = data.get("usage") or {}
    room = context - usage.get("prompt_tokens", 0) if context else None
    limit = min(filter(None, (request.fields.get("max_tokens"), room)), default=None)
    for choice in data.get("choices") or ():
        written = len(choice["token_ids"]) if choice.get("token_ids") else usage.get("completion_tokens", 0)
        if choice.get("finish_reason") == "tool_calls" and limit and written >= limit:
            choice["finish_reason"] = "length"


async def with_cut_calls_marked(events: Events, request: Request, context: int | None) -> Events:
    async with contextlib.aclosing(events):
        async for event in events:
            mark_cut_calls(event.data, request, context)
            yield event
