"""Which dialect a job speaks, and whether it asks for a stream."""

import contextlib
import enum
from collections.abc import AsyncGenerator, Callable
from typing import Any

from engine.calls import link
from engine.calls.request import COUNT_TOKENS, MESSAGES
from stoker.dialects import settings
from utils.errors import ConfigError

GENERATE, GENERATE_STREAM, INFO, ROOT = ROUTES = ("/generate", "/generate_stream", "/info", "/")

# Runs the user's handler on a job's input.
Call = Callable[[dict[str, Any]], AsyncGenerator[Any, None]]


class Dialect(enum.Enum):
    OPENAI = enum.auto()
    ANTHROPIC = enum.auto()
    TGI = enum.auto()
    VLLM = enum.auto()
    TOKENS = enum.auto()


def route_of(fields: dict[str, Any]) -> str:
    """Here and below, `fields` is a job's input, not yet validated."""
    return str(fields.get("openai_route") or fields.get("route") or "")


def body_of(fields: dict[str, Any]) -> Any:
    return fields.get("body") if fields.get("openai_input") is None else fields["openai_input"]


def dialect_of(fields: dict[str, Any]) -> Dialect:
    route, body = route_of(fields), body_of(fields)
    if route in ROUTES:
        if (engine := link.started()) and route in engine.settings.extra_routes:
            return Dialect.OPENAI  # the user means the engine's own route of this name
        legacy = route == GENERATE and isinstance(body, dict) and "prompt" in body and "inputs" not in body
        return Dialect.VLLM if legacy else Dialect.TGI
    if route in (MESSAGES, COUNT_TOKENS):
        return Dialect.ANTHROPIC
    if not route and not body:
        with contextlib.suppress(ConfigError):  # a job's failure must still find its form
            if settings.current().output_format == "tokens":
                return Dialect.TOKENS
    return Dialect.OPENAI


def asks_for_stream(fields: dict[str, Any]) -> bool:
    holders = (fields.get("openai_input"), fields.get("body"), fields.get("sampling_params"), fields)
    values = (holder.get("stream") for holder in holders if isinstance(holder, dict))
    asked = next((value for value in values if value is not None), False)
    if (route := route_of(fields)) in ROUTES:
        dialect = dialect_of(fields)
        if dialect is Dialect.VLLM:
            return bool(asked)
        if dialect is Dialect.TGI and route != ROOT:
            return route == GENERATE_STREAM
    return asked is True
