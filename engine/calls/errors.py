"""Reads the error out of an engine's reply, whichever engine sent it."""

import re
from collections.abc import Sequence
from typing import Any

from engine.runtime.diagnosis import Patterns, first_match
from utils.errors import (
    ContextOverflow,
    EngineError,
    InvalidRequest,
    Overloaded,
    StokerError,
    TemplateRefusal,
    ToolSchemaRefusal,
    Unsupported,
)
from utils.routes import ENGINE_ROUTES, OTHER

_MAX_MESSAGE_CHARS = 4000
# As OpenAI words it.
_OVERFLOW = (
    r"maximum context length is (?P<limit>\d+) tokens.{0,80}\((?P<prompt>\d+) in [a-z ]+[,;] (?P<output>\d+) "
)
# What well-known chat templates raise, on any engine.
_TEMPLATE_REFUSALS = (
    r"System message must be at the beginning|roles must alternate|System role not supported"
    r"|Unexpected message role|No user query found|Tool call IDs should be|only supports single tool-calls"
)


def error_from(status: int, body: Any) -> StokerError:
    """`status` is the HTTP status: 200 for an error inside a stream, which may carry its own."""
    fields = body if isinstance(body, dict) else {"message": body}
    if isinstance(fields.get("error"), dict):
        fields = fields["error"]
    said = fields.get("message") or fields.get("error") or fields.get("detail")
    message = str(said or f"The engine answered with status {status}.").strip()[:_MAX_MESSAGE_CHARS]
    if status < 300:
        own = fields.get("code") or fields.get("status") or fields.get("http_status_code")
        status = own if isinstance(own, int) and 400 <= own <= 599 else 500
    if status < 400:
        return EngineError(
            f"The engine answered with a redirect ({status}), which is never followed.", status=502
        )
    if status == 429:
        return Overloaded(message)
    if status < 500:
        param = fields.get("param")
        return InvalidRequest(message, status=status, param=param if isinstance(param, str) else None)
    return EngineError(message, status=status)


def overflow_in(message: str, patterns: Sequence[str]) -> ContextOverflow | None:
    """`patterns` are an engine's own wordings, with the groups `limit` and perhaps `prompt` and `output`."""
    for pattern in (*patterns, _OVERFLOW):
        found = re.search(pattern, message)
        if found:
            numbers = {name: int(value) for name, value in found.groupdict().items()}
            return ContextOverflow.of(numbers["limit"], numbers.get("prompt"), numbers.get("output"))
    if "maximum context length" not in message or ContextOverflow.type in message:
        return None
    found = re.search(r"length is (\d+) tokens", message)
    if not found:
        return ContextOverflow(f"{message} ({ContextOverflow.type})")
    limit = int(found[1])
    # vLLM stops counting just past the limit, so only that much is known of the prompt's length.
    error = ContextOverflow(f"{message} {ContextOverflow.advice(limit, limit + 1)}")
    error.limit = limit
    return error


def refusal_in(message: str, patterns: Patterns) -> InvalidRequest | None:
    """The caller's mistake, if the engine's message describes one. Engines give many of these a 500."""
    if first_match(patterns.tool_schemas, [message]):
        return ToolSchemaRefusal(f"A schema is not accepted: {message.rpartition('failed:')[2].strip()}")
    if first_match((_TEMPLATE_REFUSALS, *patterns.templates), [message]):
        said = re.split("Jinja Exception: |Error: ", message)[-1]
        return TemplateRefusal(f"The chat template refused the messages: {said}", param="messages")
    if first_match(patterns.mistakes, [message]):
        said = re.sub(r"\[json\.exception[\w.]*\] ", "", message).rstrip(".")
        return InvalidRequest(f"The request is not accepted: {said}.")
    return None


def no_model(route: str) -> Unsupported | None:
    """The refusal of a route whose kind of model the worker lacks; None if any kind would do."""
    task = ENGINE_ROUTES.get(route, OTHER).task
    if task is None:
        return None
    return Unsupported(f"This worker has no {task.label} model for {route}: set {task.value}.", param="route")
