"""Holds replies, events and errors to the official SDKs' own types, with no coercion."""

import functools
import json

from anthropic import types as claude
from openai import types as openai
from openai.types import chat, responses
from pydantic import TypeAdapter

from utils.routes import CHAT, COMPLETIONS, COUNT_TOKENS, EMBEDDINGS, MESSAGES, RESPONSES

_REPLIES = {
    CHAT: chat.ChatCompletion,
    COMPLETIONS: openai.Completion,
    EMBEDDINGS: openai.CreateEmbeddingResponse,
    MESSAGES: claude.Message,
    COUNT_TOKENS: claude.MessageTokensCount,
    RESPONSES: responses.Response,
}
_EVENTS = {
    CHAT: chat.ChatCompletionChunk,
    COMPLETIONS: openai.Completion,
    MESSAGES: claude.RawMessageStreamEvent | claude.ErrorResponse,
    RESPONSES: responses.ResponseStreamEvent,
}
# The Open Responses specification requires these of a response, where the SDK has defaults.
_OPEN_RESPONSES = """
    id object created_at completed_at status incomplete_details model previous_response_id instructions output
    error tools tool_choice truncation parallel_tool_calls text top_p presence_penalty frequency_penalty
    top_logprobs temperature reasoning usage max_output_tokens max_tool_calls store background service_tier
    metadata safety_identifier prompt_cache_key
""".split()  # noqa: SIM905

_adapter = functools.cache(TypeAdapter)


def _holds(kind, value):
    _adapter(kind).validate_json(json.dumps(value), strict=True)
    return value


def reply(route, value):
    if route == CHAT:
        assert all("logprobs" in choice and "refusal" in choice["message"] for choice in value["choices"])
    if route == RESPONSES:
        assert not set(_OPEN_RESPONSES) - value.keys()
    is_base64 = route == EMBEDDINGS and isinstance(
        value["data"][0]["embedding"], str
    )  # the SDK decodes first
    return value if is_base64 or route not in _REPLIES else _holds(_REPLIES[route], value)


def stream(route, events):
    for event in events:
        if route == COMPLETIONS:  # the SDK has no type of its own for these, whose finish reason may be null
            event = {
                **event,
                "choices": [
                    {**one, "finish_reason": one.get("finish_reason") or "stop"} for one in event["choices"]
                ],
            }
        _holds(_EVENTS[route], event)
        if "response" in event:
            reply(route, event["response"])
    if route == RESPONSES:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def error(route, body):
    """The body of an HTTP error."""
    _holds(claude.ErrorResponse, body) if route in (MESSAGES, COUNT_TOKENS) else _holds(
        openai.ErrorObject, body["error"]
    )
