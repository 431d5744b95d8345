"""/v1/messages and /v1/responses on top of chat, so that they mean the same on every engine."""

import dataclasses
import functools
from collections.abc import AsyncIterable, Callable, Collection
from typing import Any

from engine.backends.common import turns
from engine.calls.request import Request
from engine.pipeline.apis import messages, messages_reply, responses, responses_reply
from engine.pipeline.apis.responses_tools import Toolbox
from engine.pipeline.validation import check
from utils.errors import IncompleteStream
from utils.routes import CHAT, COUNT_TOKENS, RESPONSES
from utils.sse import Event, Events

Writer = messages_reply.Writer | responses_reply.Writer


class Bridge:
    """One request to a route in AS_CHAT. Stream `chat`, and hand its chunks to a method here.

    `reads` are the types of chat parts that the model takes beside text, if that is known.
    """

    def __init__(self, request: Request, reads: Collection[str] | None = None) -> None:
        given = request.fields
        shown = {**given, "model": request.model or given.get("model")}
        is_response = request.path == RESPONSES
        self._counts_only = request.path == COUNT_TOKENS
        self._new_writer: Callable[[], Writer]
        if is_response:
            toolbox = Toolbox()
            body = responses.as_chat(given, toolbox)
            self._new_writer = functools.partial(responses_reply.Writer, shown, toolbox)
        else:
            body = messages.as_chat(given)
            self._new_writer = functools.partial(messages_reply.Writer, shown)

        source = "input" if is_response else "messages"
        body["messages"] = turns.merged(turns.tidied(body["messages"], reads, translated_from=source))
        last_turn = body["messages"][-1]
        if last_turn["role"] == "assistant" and "tool_calls" not in last_turn:
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        body.pop("n", None)  # neither API has room for a second answer
        body["stream_options"] = {"include_usage": True}
        if request.stream and not is_response:  # a message's first event holds the prompt's tokens
            body["stream_options"]["continuous_usage_stats"] = True
        if self._counts_only:
            body["max_tokens"] = 1  # for an engine that counts a prompt only by reading it
        self.chat = dataclasses.replace(
            request,
            path=CHAT,
            body=body,
            stream=True,
            names_stop=not is_response,
            counts_only=self._counts_only,
        )
        check(self.chat)

    def events(self, chunks: AsyncIterable[Event]) -> Events:
        return _written(chunks, self._new_writer(), usage={})

    async def reply(self, chunks: AsyncIterable[Event]) -> dict[str, Any]:
        writer = self._new_writer()
        usage: dict[str, Any] = {}
        async for _ in _written(chunks, writer, usage):
            pass
        return {"input_tokens": usage.get("prompt_tokens", 0)} if self._counts_only else dict(writer.reply)


async def _written(chunks: AsyncIterable[Event], writer: Writer, usage: dict[str, Any]) -> Events:
    """Keeps `usage` up to date with the engine's counts."""
    ending: dict[str, Any] = {}
    async for chunk in chunks:
        usage.update(chunk.data.get("usage") or {})
        for choice in chunk.data.get("choices") or ():
            if choice.get("finish_reason"):
                ending = choice
            for event in writer.add(choice, usage):
                yield Event(event["type"], event)
    if not ending:
        raise IncompleteStream("The engine's stream ended early, with no finish reason.")
    for event in writer.end(ending, usage):
        yield Event(event["type"], event)
