"""The steps before a request's answer: restore a saved prefix, or prefill one and save it.

llama-server reuses only what an idle slot holds, and saves only an idle slot. So the first request's prompt
is prefilled in a call of its own, and saved before its answer begins. The server compares a restored slot
with the request token by token: a wrong guess here costs time, and cannot change an answer.
"""

import asyncio
import collections
import contextlib
import logging
import re
import time
from pathlib import Path
from typing import Any

from engine.backends.base import Ask
from engine.backends.llamacpp.prefixes.copies import LEAST_SHARED_BYTES, Copies, Copy
from engine.backends.llamacpp.prefixes.eviction import Eviction
from engine.backends.llamacpp.prefixes.prompts import common_length, prompt_of
from engine.backends.llamacpp.prefixes.slots import Slot, Slots
from engine.calls.client import Client
from engine.calls.profile import Profile
from engine.models.model_info import ModelInfo
from utils.errors import EngineTimeout, EngineUnavailable, StokerError
from utils.sse import Events

log = logging.getLogger("stoker.engine")

PAUSE_S = 600

_MOST_MISSES = 3
_RECURRENT = re.compile(r"\.(ssm|wkv|shortconv|kda)\.")  # among a header's keys
_GUESSES = 4  # after a prompt was shared, so many new ones are saved in case they will be too
_GATHER_S = 0.002  # for requests that arrive together to see each other
_ARRIVING_S = 1  # counting their tokens spreads such requests out, though by less than this
_MOST_ARRIVALS = 64

Timings = dict[str, Any]  # as llama-server reports them


class SharedPrefixes:
    """For one run of a server that has no other client."""

    def __init__(self, client: Client, slots: int, folder: Path, model: ModelInfo, profile: Profile) -> None:
        self._client = client
        self._slots = Slots(client, slots)
        self._copies = Copies(folder, model)
        self._eviction = None
        if profile.pool:
            self._eviction = Eviction(client, self._slots, profile.pool, profile.cheap_pool or profile.pool)
        # With recurrent layers, older servers abort on a prompt that is exactly what its slot holds. A slot
        # holds all of an answer but its last token, so such a model's prefill must generate two.
        may_be_recurrent = not model.keys or any(map(_RECURRENT.search, model.keys))
        self._prefill_tokens = 2 if may_be_recurrent else 1
        self._arrivals: collections.deque[bytes] = collections.deque()  # the latest prompts
        self._guesses_left = 0
        self._misses = 0
        self._paused_until = 0.0
        self._is_stopped = False

    def stop(self) -> None:
        """For a caller who chooses slots, or fills them in ways that cannot be followed."""
        if not self._is_stopped:
            log.info("A job manages the engine's slots itself, so prefixes are no longer shared.")
        self._is_stopped = True

    @property
    def _is_paused(self) -> bool:
        return self._is_stopped or time.monotonic() < self._paused_until

    def arrived(self, body: dict[str, Any]) -> bool:
        """Note a request before it waits for its turn. True while the pool keeps idle conversations."""
        prompt = prompt_of(body)
        if len(prompt) >= LEAST_SHARED_BYTES and len(self._arrivals) < _MOST_ARRIVALS:
            self._arrivals.append(prompt)
            asyncio.get_running_loop().call_later(_ARRIVING_S, self._arrivals.popleft)
        if self._eviction is None:
            return False
        self._eviction.arrived(prompt)
        return self._eviction.keeps_histories

    async def events(self, ask: Ask, body: dict[str, Any]) -> Events:
        """`ask` must get progress events from the server: the first shows that a request has its slot."""
        if body.get("id_slot") not in (None, -1):
            self.stop()
        slot = None if self._is_stopped else self._slots.take(prompt_of(body))
        if slot is None:
            async with contextlib.aclosing(ask(body)) as events:
                async for event in events:
                    yield event
            return
        try:
            if self._eviction:
                await self._eviction.make_room(slot)
            restored_tokens, prefill = await self._fill(slot, ask, body)
            async with contextlib.aclosing(ask(body | await self._slots.mark_sent(slot))) as events:
                async for event in events:
                    self._slots.mark_begun(slot)
                    progress = event.data.get("prompt_progress")
                    if progress:
                        self._slots.counted(slot, progress["total"])
                        self._check_reuse(restored_tokens, progress["cache"])
                        restored_tokens = 0
                    elif "timings" in event.data:
                        slot.tokens = _tokens_held(event.data["timings"])
                    if prefill:
                        _count_prefill(event.data, prefill)
                    yield event
        finally:
            self._slots.release(slot)

    async def _fill(self, slot: Slot, ask: Ask, body: dict[str, Any]) -> tuple[int, Timings | None]:
        """Returns the restored tokens whose reuse is still to be seen, and the timings of a prefill."""
        if len(slot.prompt) - slot.cached < LEAST_SHARED_BYTES or self._is_paused:
            return 0, None
        await asyncio.sleep(_GATHER_S)
        restored_tokens = await self._restore(slot)
        prefill = await self._prefill_and_save(slot, ask, body)
        if not prefill:
            return restored_tokens, None
        self._check_reuse(restored_tokens, prefill["cache_n"])
        return 0, prefill

    async def _restore(self, slot: Slot) -> int:
        """Fill the slot from the best copy. Returns about how many tokens that should save."""
        tokens = 0
        while copy := self._copies.best(slot.prompt, slot.cached):
            copy.readers += 1
            try:
                await copy.is_settled.wait()
                if copy not in self._copies or not self._copies.is_on_disk(copy):
                    self._copies.drop(copy)
                    continue
                self._copies.use(copy)
                if not await self._slot_action("restore", slot, copy):
                    self._copies.drop(copy)
                    slot.cached = 0
                    return 0
            finally:
                copy.readers -= 1
            slot.cached = common_length(slot.prompt, copy.prompt)
            if slot.cached - copy.known_shared >= LEAST_SHARED_BYTES:  # saving it has paid
                copy.known_shared = slot.cached
                self._guesses_left = _GUESSES
            tokens = copy.tokens * slot.cached // len(copy.prompt)
        return tokens

    async def _prefill_and_save(self, slot: Slot, ask: Ask, body: dict[str, Any]) -> Timings | None:
        """Only if other requests have this prefix, or are likely to."""
        copies = self._copies
        length = len(slot.prompt)
        is_shared = copies.pays(self._shared_length(slot) - slot.cached, length)
        is_likely = self._guesses_left > 0 and copies.pays(length - slot.cached, length)
        if not (is_shared or is_likely) or self._is_paused:
            return None
        copy = Copy(slot.prompt, known_shared=slot.cached)
        copies.use(copy)
        self._guesses_left -= 1
        try:
            timings = await self._prefill(slot, ask, body)
            if not timings or timings["predicted_n"] < self._prefill_tokens:
                await self._slot_action("erase", slot, copy)
                return timings
            copies.computing.add(timings["prompt_ms"], timings["prompt_n"])
            copy.tokens = timings["cache_n"] + timings["prompt_n"]
            if copies.make_room(copy):
                report = await self._slot_action("save", slot, copy)
                copies.saved(copy, report.get("n_written", 0))
            return timings
        finally:
            if not copy.is_settled.is_set():
                copies.drop(copy)

    def _shared_length(self, slot: Slot) -> int:
        """The longest prefix that another request has too, whether that has a slot or is on its way."""
        arriving = sorted(common_length(slot.prompt, prompt) for prompt in self._arrivals)
        return max([self._slots.shared_with_others(slot), *arriving[:-1]])  # the longest is its own

    async def _prefill(self, slot: Slot, ask: Ask, body: dict[str, Any]) -> Timings | None:
        own = {
            "id_slot": await self._slots.reserve(slot),
            "max_tokens": self._prefill_tokens,
            "n_predict": self._prefill_tokens,
        }
        timings = None
        async with contextlib.aclosing(ask(body | own)) as events:
            async for event in events:
                timings = event.data.get("timings") or timings
        return timings

    async def _slot_action(self, action: str, slot: Slot, copy: Copy) -> dict[str, Any]:
        """The server's report; empty if it refuses, as an older one does for any model with a projector."""
        path = f"/slots/{await self._slots.reserve(slot)}?action={action}"
        try:
            report: dict[str, Any] = await self._client.json(path, {"filename": copy.name})
        except (EngineUnavailable, EngineTimeout):
            raise
        except StokerError:
            self._miss()
            return {}
        took_ms = report.get("timings", {}).get(f"{action}_ms")
        if took_ms:
            self._copies.copying.add(took_ms, copy.tokens)
        return report

    def _check_reuse(self, restored_tokens: int, reused_tokens: int) -> None:
        """A sliding or recurrent layer cannot be rolled back, so its restore can succeed and help nothing."""
        if not restored_tokens:
            return
        if reused_tokens < restored_tokens / 4:
            self._miss()
        else:
            self._misses = 0

    def _miss(self) -> None:
        self._misses += 1
        if self._misses >= _MOST_MISSES and not self._is_paused:
            log.info("The engine reuses nothing of the prefixes copied, so none is shared for %d s.", PAUSE_S)
            self._paused_until = time.monotonic() + PAUSE_S
            self._guesses_left = 0


def _tokens_held(timings: Timings) -> int:
    return int(timings["cache_n"] + timings["prompt_n"] + timings["predicted_n"])


def _count_prefill(chunk: dict[str, Any], prefill: Timings) -> None:
    """The prefill was computed for this request, though the server now counts it as cached."""
    details = (chunk.get("usage") or {}).get("prompt_tokens_details")
    if details:
        details["cached_tokens"] = min(details["cached_tokens"], prefill["cache_n"])
    timings = chunk.get("timings")
    if timings and timings["cache_n"] > prefill["cache_n"]:
        tokens = timings["prompt_n"] + timings["cache_n"] - prefill["cache_n"]
        took_ms = timings["prompt_ms"] + prefill["prompt_ms"]
        timings.update(
            cache_n=prefill["cache_n"],
            prompt_n=tokens,
            prompt_ms=took_ms,
            prompt_per_token_ms=took_ms / tokens,
            prompt_per_second=1000 * tokens / (took_ms or 1),
        )
