"""Computes a prefix that several requests share once, and copies it to their slots.

llama-server reuses only what an idle slot holds, and saves only an idle slot. So the first request's prompt
is read in a call of its own, and saved before its answer begins. The server compares a restored slot with
the request token by token: a wrong guess here costs time, and cannot change an answer.
"""

import asyncio
import contextlib
import logging
import math
import re
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine.backends.llamacpp.copies import LEAST_SHARED_BYTES, Copies, Copy
from engine.backends.llamacpp.seats import Seat, Seats, common_length
from engine.calls.client import END, Client
from engine.models.model_info import ModelInfo
from utils import jsonio
from utils.errors import EngineTimeout, EngineUnavailable, StokerError
from utils.sse import Events

log = logging.getLogger("stoker.engine")

Ask = Callable[[dict[str, Any]], Events]

PAUSE_S = 600

_MOST_MISSES = 3
_RECURRENT = re.compile(r"\.(ssm|wkv|shortconv|kda)\.")  # among a header's keys
_GUESSES = 4  # after a prompt was shared, so many new ones are read apart in case they will be too
_GATHER_S = 0.002  # for requests that arrive together to see each other
_LONGEST_PROMPT_BYTES = 1_000_000


def prompt_of(body: dict[str, Any]) -> bytes:
    """Bytes that begin alike when two requests' tokens do. Empty for one that must share nothing."""
    messages, prompt = [] if "prompt" in body else body.get("messages") or [], body.get("prompt")
    parts = (part for turn in messages if isinstance(turn.get("content"), list) for part in turn["content"])
    has_media = any(part.get("type") != "text" for part in parts)
    has_media |= any(isinstance(one, dict) for one in (prompt if isinstance(prompt, list) else [prompt]))
    if has_media or body.get("cache_prompt") is False or "multimodal_data" in body:
        return b""
    system = [turn for turn in messages[:1] if turn.get("role") == "system"]
    # Templates differ in whether tools or the system turn come first, so with tools both must be the same.
    head = [
        body.get("chat_template_kwargs"),
        body.get("tools") and zlib.crc32(repr([body["tools"], system]).encode()),
    ]
    in_order = [head, body.get("tools"), messages or prompt]
    with contextlib.suppress(TypeError):  # the client refuses it
        return jsonio.dumps(in_order)[:_LONGEST_PROMPT_BYTES]
    return b""


class Sharing:
    """For one run of a server that has no other client."""

    def __init__(self, client: Client, slots: int, folder: Path, model: ModelInfo) -> None:
        self._client, self._seats, self._copies = client, Seats(client, slots), Copies(folder, model)
        # With recurrent layers, older servers abort on a prompt that is exactly what its slot holds.
        # A slot holds all of an answer but its last token.
        self._tokens_apart = 2 if not model.keys or any(map(_RECURRENT.search, model.keys)) else 1
        self._guesses = self._misses = 0
        self._paused_until = 0.0

    def stop(self) -> None:
        """For a caller who chooses slots, or fills them in ways that the seats do not show."""
        if self._paused_until != math.inf:
            log.info("A job manages the engine's slots itself, so prefixes are no longer shared.")
        self._paused_until = math.inf

    async def events(self, ask: Ask, body: dict[str, Any]) -> Events:
        """`ask` must get progress events from the server: the first shows that a request has its slot."""
        if body.get("id_slot") not in (None, -1):
            self.stop()
        if self._paused_until == math.inf or not (seat := self._seats.take(prompt_of(body))):
            async with contextlib.aclosing(ask(body)) as events:
                async for event in events:
                    yield event
            return
        try:
            restored, timings = 0, None
            if len(seat.prompt) - seat.cached >= LEAST_SHARED_BYTES and time.monotonic() > self._paused_until:
                await asyncio.sleep(_GATHER_S)
                restored = await self._restore(seat)
                if timings := await self._read_apart(seat, ask, body):
                    self._judge(restored, timings["cache_n"])
                    restored = 0
            async with contextlib.aclosing(ask(body | await self._seats.depart(seat))) as events:
                async for event in events:
                    self._seats.placed(seat)
                    if restored and event is not END and "prompt_progress" in event.data:
                        self._judge(restored, event.data["prompt_progress"]["cache"])
                        restored = 0
                    if timings and event is not END:
                        _charge(event.data, timings)
                    yield event
        finally:
            self._seats.release(seat)

    async def _restore(self, seat: Seat) -> int:
        """Fill the seat's slot from the best copy. Returns about how many tokens that should save."""
        tokens = 0
        while copy := self._copies.best(seat.prompt, seat.cached):
            copy.readers += 1
            try:
                await copy.is_settled.wait()
                if copy not in self._copies or not self._copies.is_on_disk(copy):
                    self._copies.drop(copy)
                    continue
                self._copies.use(copy)
                if not await self._act("restore", seat, copy):
                    self._copies.drop(copy)
                    seat.cached = 0
                    return 0
            finally:
                copy.readers -= 1
            seat.cached = common_length(seat.prompt, copy.prompt)
            tokens = copy.tokens * seat.cached // len(copy.prompt)
        return tokens

    async def _read_apart(self, seat: Seat, ask: Ask, body: dict[str, Any]) -> dict[str, Any] | None:
        """If others may want this prompt, have it read and saved first. Returns the reading's timings."""
        copies, length = self._copies, len(seat.prompt)
        is_shared = copies.pays(self._seats.shared_with_others(seat) - seat.cached, length)
        is_likely = self._guesses > 0 and copies.pays(length - seat.cached, length)
        if not (is_shared or is_likely) or time.monotonic() < self._paused_until:
            return None
        copies.use(copy := Copy(seat.prompt))
        self._guesses -= 1
        try:
            own = {
                "id_slot": await self._seats.number(seat),
                **dict.fromkeys(("max_tokens", "n_predict"), self._tokens_apart),
            }
            async with contextlib.aclosing(ask(body | own)) as events:
                reports = [event.data.get("timings") async for event in events if event is not END]
            timings: dict[str, Any] | None = next(filter(None, reversed(reports)), None)
            if not timings or timings["predicted_n"] < self._tokens_apart:
                await self._act("erase", seat, copy)
            else:
                copies.computing.add(timings["prompt_ms"], timings["prompt_n"])
                copy.tokens = timings["cache_n"] + timings["prompt_n"]
                if (is_shared or copy.readers) and copies.make_room(copy):
                    self._guesses = _GUESSES
                    copies.saved(copy, (await self._act("save", seat, copy)).get("n_written", 0))
            return timings
        finally:
            if not copy.is_settled.is_set():
                copies.drop(copy)

    async def _act(self, action: str, seat: Seat, copy: Copy) -> dict[str, Any]:
        """The server's report; empty if it refuses, as an older one does for any model with a projector."""
        path = f"/slots/{await self._seats.number(seat)}?action={action}"
        try:
            report: dict[str, Any] = await self._client.json(path, {"filename": copy.name})
        except (EngineUnavailable, EngineTimeout):
            raise
        except StokerError:
            self._miss()
            return {}
        if ms := report.get("timings", {}).get(f"{action}_ms"):
            self._copies.copying.add(ms, copy.tokens)
        return report

    def _judge(self, restored: int, reused: int) -> None:
        """A sliding or recurrent layer cannot be wound back, so its restore can succeed and help nothing."""
        if restored and reused < restored / 4:
            self._miss()
        elif restored:
            self._misses = 0

    def _miss(self) -> None:
        self._misses += 1
        if self._misses >= _MOST_MISSES and time.monotonic() > self._paused_until:
            log.info("The engine reuses nothing of the prefixes copied, so none is shared for %d s.", PAUSE_S)
            self._paused_until, self._guesses = time.monotonic() + PAUSE_S, 0


def _charge(data: dict[str, Any], apart: dict[str, Any]) -> None:
    """What was read apart was computed for this request, though the server now counts it as cached."""
    if details := (data.get("usage") or {}).get("prompt_tokens_details"):
        details["cached_tokens"] = min(details["cached_tokens"], apart["cache_n"])
    if (timings := data.get("timings")) and timings["cache_n"] > apart["cache_n"]:
        tokens = timings["prompt_n"] + timings["cache_n"] - apart["cache_n"]
        ms = timings["prompt_ms"] + apart["prompt_ms"]
        timings |= {"cache_n": apart["cache_n"], "prompt_n": tokens, "prompt_ms": ms}
        timings |= {"prompt_per_token_ms": ms / tokens, "prompt_per_second": 1000 * tokens / (ms or 1)}
