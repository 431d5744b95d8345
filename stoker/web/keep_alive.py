"""Keep-alives for a stream that is silent, as during a long prefill or a cold start.

Proxies cut a connection that carries no bytes, and coding agents one that carries no events.
"""

import asyncio
import contextlib
from typing import Any

from aiohttp import web

from engine.pipeline.apis.responses_reply import blank
from utils import sse
from utils.job import Shape
from utils.routes import MESSAGES, RESPONSES, Dialect

_LOOKS_PER_SILENCE = 10


class Filler:
    """A fixed keep-alive, for a stream whose other events need no change."""

    def __init__(self, text: str) -> None:
        self._text = text

    def next(self) -> str:
        return self._text

    def fitted(self, output: Any) -> Any:
        """The handler's output, changed to agree with the keep-alives that were sent before it."""
        return output


class ResponsesFiller(Filler):
    """Responses has no ping, so `response.in_progress` is repeated, after `response.created` if need be.

    Later events are numbered on from it, and keep the id that the caller has seen.
    """

    def __init__(self, body: Any) -> None:
        model = body.get("model") if isinstance(body, dict) else None
        self._model = model if isinstance(model, str) else None
        self._response: dict[str, Any] | None = None  # as it was announced
        self._has_filled = False
        self._events_sent = 0

    def next(self) -> str:
        steps = ["in_progress"] if self._response else ["created", "in_progress"]
        self._response = self._response or blank({"model": self._model})
        self._has_filled = True
        return "".join(
            self._framed({"type": f"response.{step}", "response": self._response}) for step in steps
        )

    def fitted(self, output: Any) -> Any:
        if not sse.is_framed(output):
            return output
        events = [event.data for event in sse.decoded(output)]
        if not all(isinstance(event, dict) and "type" in event for event in events):
            return output
        if self._has_filled:
            return "".join(self._framed(self._as_announced(event)) for event in events)
        self._response = self._response or events[0].get("response")
        self._events_sent += len(events)
        return output

    def _as_announced(self, event: dict[str, Any]) -> dict[str, Any]:
        if event["type"] == "response.created":
            event = {**event, "type": "response.in_progress"}
        response = event.get("response")
        # A stored response keeps the engine's id, since the caller needs that to refer to it.
        if self._response and isinstance(response, dict) and not response.get("store"):
            announced = {name: self._response.get(name) for name in ("id", "created_at")}
            event = {**event, "response": response | announced}
        return event

    def _framed(self, event: dict[str, Any]) -> str:
        numbered = {**event, "sequence_number": self._events_sent}
        self._events_sent += 1
        return sse.frame(numbered, event["type"])


def filler_for(shape: Shape) -> Filler:
    if shape.route == RESPONSES:
        return ResponsesFiller(shape.body)
    if shape.route == MESSAGES:
        return Filler(sse.frame({"type": "ping"}, "ping"))
    if shape.dialect is Dialect.VLLM:  # its stream is JSON, which may begin with spaces
        return Filler(" ")
    return Filler(": keep-alive\n\n")


class KeepAlive:
    """Writes the filler whenever the stream has been silent for `every_s`; never if that is 0."""

    def __init__(
        self, request: web.BaseRequest, stream: web.StreamResponse, filler: Filler, every_s: float
    ) -> None:
        self._request = request
        self._stream = stream
        self._filler = filler
        self._look_every_s = every_s / _LOOKS_PER_SILENCE
        self._pending: asyncio.TimerHandle | asyncio.Task[None] | None = None
        if every_s:  # a timer is cheaper than a task, and most streams end before it fires
            self._pending = asyncio.get_running_loop().call_later(self._look_every_s, self._begin)

    def close(self) -> None:
        if self._pending:
            self._pending.cancel()

    def _begin(self) -> None:
        self._pending = asyncio.create_task(self._fill_silences())

    async def _fill_silences(self) -> None:
        writer = self._request.writer
        bytes_sent = 0
        silent_looks = 0
        with contextlib.suppress(ConnectionError):
            while True:
                silent_looks = silent_looks + 1 if writer.output_size == bytes_sent else 0
                if silent_looks >= _LOOKS_PER_SILENCE:
                    await self._stream.prepare(self._request)
                    await self._stream.write(self._filler.next().encode())
                    silent_looks = 0
                bytes_sent = writer.output_size
                await asyncio.sleep(self._look_every_s)
