"""Gives the caller its answer, as one reply or as a stream of frames, with what strict clients require."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from typing import Any

from engine.backends.base import Backend
from engine.calls.request import Request
from engine.pipeline import answers, choices
from engine.pipeline.apis import Bridge
from engine.scheduler.buffer import Buffer
from utils import deltas, sse
from utils.routes import CHAT
from utils.sse import Event, Events


class Presenter:
    """For one request. It is the only stage that knows whether the caller streams."""

    def __init__(self, request: Request, bridge: Bridge | None, backend: Backend) -> None:
        self._request = request
        self.streams = request.stream
        self._bridge = bridge
        self._is_normalised = backend.normalised
        self._completes_chat = request.path == CHAT and backend.normalised

    def into_buffer(self, events: Events) -> Events:
        """What a part's buffer gets: each event of a stream, or else one event with its whole reply.

        Nothing of a whole reply is read before its end, so after a crash the part can run again.
        """
        return events if self.streams else self._gathered(events)

    def out_of(self, buffers: Sequence[Buffer]) -> AsyncGenerator[Any, None]:
        """What the handler gets."""
        return self._frames(buffers) if self.streams else self._reply(buffers)

    async def _gathered(self, events: Events) -> Events:
        async with contextlib.aclosing(events):
            with answers.blaming_the_engine(self._request):
                if self._bridge:
                    reply = await self._bridge.reply(events)
                else:
                    reply = (await anext(events)).data
                    async for event in events:
                        deltas.add(reply, event.data)
                if self._request.generates:
                    reply = deltas.as_reply(reply)
        yield Event(None, reply)

    async def _reply(self, buffers: Sequence[Buffer]) -> AsyncGenerator[Any, None]:
        replies: list[Any] = [None] * len(buffers)
        async for index, event in Buffer.merged(buffers):
            replies[index] = event.data
        reply = replies[0] if len(replies) == 1 else choices.joined(self._request, replies)
        if self._completes_chat:
            for choice in reply["choices"]:
                choice.setdefault("logprobs", None)
                choice["message"].setdefault("refusal", None)
                _name_reasoning_twice(choice["message"])
        yield reply

    async def _frames(self, buffers: Sequence[Buffer]) -> AsyncGenerator[str, None]:
        request = self._request
        events: AsyncIterable[Event] = (
            buffers[0] if len(buffers) == 1 else choices.interleaved(request, buffers)
        )
        if self._bridge:
            events = self._bridge.events(events)
        options = request.fields.get("stream_options") or {}
        # Engines put usage in different chunks. OpenAI sends it last, alone, and only on request.
        moves_usage = request.generates and self._is_normalised and not options.get("continuous_usage_stats")
        last_counted = None
        async for event in events:
            chunk = event.data
            if moves_usage and "usage" in chunk:
                if chunk["usage"]:
                    last_counted = (chunk, chunk["usage"])
                del chunk["usage"]
                if not chunk["choices"]:
                    continue
            if self._completes_chat:
                for choice in chunk["choices"]:
                    _name_reasoning_twice(choice.get("delta") or {})
            yield sse.typed_frame(event)
        if last_counted and options.get("include_usage"):
            chunk, usage = last_counted
            yield sse.typed_frame(Event(None, {**chunk, "choices": [], "usage": usage}))
        if request.generates:
            yield sse.DONE


def _name_reasoning_twice(message: dict[str, Any]) -> None:
    """Clients read one name or the other, by the engine that they were written for."""
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if reasoning:
        message["reasoning"] = message["reasoning_content"] = reasoning
