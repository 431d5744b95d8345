"""What llama-server's chat and completions streams lack: a call that is forced, and counts before the end."""

import contextlib
from collections.abc import Callable
from typing import Any

from engine.backends.common import tools
from engine.calls.client import END, Client
from utils import deltas
from utils.routes import TOKENIZE
from utils.sse import Event, Events

_OUTPUT_COUNTS = (("usage", "completion_tokens"), ("usage", "total_tokens"), ("timings", "predicted_n"))


async def forced(ask: Callable[[dict[str, Any]], Events], body: dict[str, Any], exact: bool) -> Events:
    """The server's `required` lets a model talk for as long as it likes before it calls.

    A model that goes straight to its call keeps the form that it was trained on, and may make several. In
    some of those forms the server does not enforce the schema. So for an `exact` call, or once the model
    begins to talk, it is asked again after its thoughts, and may then write only one call as JSON.
    """
    has_called, head, spent = False, None, 0
    async with contextlib.aclosing(ask(body)) as events:
        async for event in events:
            for choice in () if event is END else event.data["choices"]:
                delta = choice["delta"]
                has_called = has_called or bool(delta.get("tool_calls"))
                has_strayed = deltas.choice_text(choice).strip() or choice["finish_reason"] == "stop"
                if exact if has_called else has_strayed:
                    head = {name: event.data[name] for name in ("id", "created")}
                spent += bool(delta.get("reasoning_content"))
            if head:
                break
            yield event
    if head is None:
        return
    form = {
        "type": "json_schema",
        "json_schema": {"name": "call", "schema": tools.call_schema(body["tools"])},
    }
    variables = {**body.get("chat_template_kwargs", {}), "enable_thinking": False}  # it has had its thoughts
    call = tools.ForcedCall()
    again = {**body, "tool_choice": "auto", "response_format": form, "chat_template_kwargs": variables}
    if "max_tokens" in body:
        again["max_tokens"] = max(body["max_tokens"] - spent, 1)
    async with contextlib.aclosing(ask(again)) as events:
        async for event in events:
            if event is END:
                continue
            for choice in event.data["choices"]:
                calls = call.feed(deltas.choice_text(choice), choice["finish_reason"])
                choice["delta"] = {"tool_calls": calls} if calls else {}
                if choice["finish_reason"] == "stop":
                    choice["finish_reason"] = "tool_calls"
            for holder, name in _OUTPUT_COUNTS:
                if event.data.get(holder):
                    event.data[holder][name] += spent
            yield Event(None, event.data | head)


async def counted(events: Events, keep_timings: bool) -> Events:
    """Usage on each chunk, from its timings, since a stream that is ended early gets none."""
    async with contextlib.aclosing(events):
        async for event in events:
            if event is not END and "usage" not in event.data and (timings := event.data.get("timings")):
                cached = timings.get("cache_n", 0)
                usage = deltas.usage(cached + timings["prompt_n"], timings["predicted_n"])
                event.data["usage"] = {**usage, "prompt_tokens_details": {"cached_tokens": cached}}
                if not keep_timings:
                    del event.data["timings"]
            yield event


async def prompt_tokens(client: Client, body: dict[str, Any]) -> int:
    """Without reading the prompt, so that one past the context is counted too."""
    prompt = (await client.json("/apply-template", body))["prompt"]
    return len((await client.json(TOKENIZE, {"content": prompt, "add_special": True}))["tokens"])
