"""/v1/messages and /v1/responses on top of chat, so that they mean the same on every engine."""

import contextlib
import dataclasses
from collections.abc import Collection
from typing import Any

from engine.backends.common import turns
from engine.calls.client import END
from engine.calls.request import Request, check
from engine.pipeline.apis import messages, messages_reply, responses, responses_reply
from engine.pipeline.apis.responses_tools import Toolbox
from utils.errors import IncompleteStream
from utils.routes import CHAT, COUNT_TOKENS, RESPONSES
from utils.sse import Event, Events


class Bridge:
    """One request to a route in AS_CHAT. Stream `chat`, and hand its chunks to a method here.

    `reads` are the types of chat parts that the model takes beside text, if that is known.
    """

    def __init__(self, request: Request, reads: Collection[str] | None = None) -> None:
        given = request.fields
        shown = {**given, "model": request.model or given.get("model")}
        is_response = request.path == RESPONSES
        self._writer: messages_reply.Writer | responses_reply.Writer
        if is_response:
            body = responses.as_chat(given, toolbox := Toolbox())
            self._writer = responses_reply.Writer(shown, toolbox)
        else:
            body, self._writer = messages.as_chat(given), messages_reply.Writer(shown)
        source = "input" if is_response else "messages"
        body["messages"] = turns.merged(turns.tidied(body["messages"], reads, translated_from=source))
        if body["messages"][-1]["role"] == "assistant" and "tool_calls" not in body["messages"][-1]:
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        body.pop("n", None)  # neither API has room for a second answer
        # A message's first event holds the prompt's tokens.
        early = {"continuous_usage_stats": True} if request.stream and not is_response else {}
        body["stream_options"] = {"include_usage": True, **early}
        if counts_only := request.path == COUNT_TOKENS:
            body["max_tokens"] = 1  # for an engine that counts a prompt only by reading it
        self.chat = dataclasses.replace(
            request, path=CHAT, body=body, stream=True, names_stop=not is_response, counts_only=counts_only
        )
        self.prompt_tokens = 0
        check(self.chat)

    async def events(self, chunks: Events) -> Events:
        ending: dict[str, Any] = {}
        usage: dict[str, Any] = {}
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                if chunk is END:
                    continue
                usage = chunk.data.get("usage") or usage
                for choice in chunk.data.get("choices") or ():
                    ending = choice if choice.get("finish_reason") else ending
                    for event in self._writer.add(choice, usage):
                        yield Event(event["type"], event)
        if not ending:
            raise IncompleteStream("The engine's stream ended early, with no finish reason.")
        self.prompt_tokens = usage.get("prompt_tokens", 0)
        for event in self._writer.end(ending, usage):
            yield Event(event["type"], event)

    async def reply(self, chunks: Events) -> dict[str, Any]:
        async with contextlib.aclosing(self.events(chunks)) as events:
            async for _ in events:
                pass
        return dict(self._writer.reply)
