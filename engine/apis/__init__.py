"""/v1/messages and /v1/responses on top of chat, where an engine's own route would drop part of a job."""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator
from typing import Any

from engine.apis import messages, responses
from engine.calls.client import END
from engine.calls.request import Request, check
from utils.errors import IncompleteStream
from utils.routes import CHAT, COUNT_TOKENS, MESSAGES, RESPONSES
from utils.sse import Event

ROUTES = (MESSAGES, COUNT_TOKENS, RESPONSES)


class Bridge:
    """One request to one of ROUTES. Translate and stream `chat`, and hand its chunks to a method here."""

    def __init__(self, request: Request) -> None:
        api = responses if request.path == RESPONSES else messages
        self._writer = api.Writer({**request.fields, "model": request.model or request.fields.get("model")})
        body = {**api.as_chat(request.fields), "stream_options": {"include_usage": True}}
        if request.path == COUNT_TOKENS:  # chat counts a prompt only by reading it
            body["max_tokens"] = 1
        self.chat = dataclasses.replace(request, path=CHAT, body=body, stream=True)
        check(self.chat)

    async def events(self, chunks: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
        finish_reason = None
        usage: dict[str, Any] = {}
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                if chunk is END:
                    continue
                usage = chunk.data.get("usage") or usage
                for choice in chunk.data.get("choices") or ():
                    finish_reason = choice.get("finish_reason") or finish_reason
                    delta = choice["delta"]
                    thought = delta.get("reasoning") or delta.get("reasoning_content")
                    text, calls = delta.get("content"), delta.get("tool_calls") or ()
                    for event in self._writer.add(thought, text, calls):
                        yield Event(event["type"], event)
        if finish_reason is None:
            raise IncompleteStream("The engine's stream ended early, with no finish reason.")
        for event in self._writer.end(finish_reason, usage):
            yield Event(event["type"], event)

    async def reply(self, chunks: AsyncGenerator[Event, None]) -> dict[str, Any]:
        async with contextlib.aclosing(self.events(chunks)) as events:
            async for _ in events:
                pass
        return dict(self._writer.reply)
