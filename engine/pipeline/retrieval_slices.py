"""Sends the items of an embedding or reranking request in slices, and joins the replies."""

import dataclasses
import functools
import re
from typing import Any

from engine.calls.profile import Profile
from engine.calls.request import Request
from engine.calls.retrieval import too_long
from engine.link import Link
from engine.pipeline import attempts
from engine.scheduler.run import Run
from utils.errors import ContextOverflow, InvalidRequest
from utils.sse import Event, Events

_ITEM_CHARS = 32  # what an item costs the engine beside its text
_MOST_TRIED_ALONE = 4  # of a slice's longest items, to name the one that is too long
_RESULTS = {"input": "data", "documents": "results"}  # the list in the reply, by the list in the request


class Items:
    """The list under `field` in a request."""

    def __init__(self, link: Link, request: Request, profile: Profile, field: str) -> None:
        self._link = link
        self._request = request
        self._profile = profile
        self._field = field
        self._items = request.fields.get(field) or []  # vLLM's own form of an embedding has none

    async def reply(self) -> Any:
        overhead = _ITEM_CHARS + len(str(self._request.fields.get("query", "")))
        sizes = [overhead + len(str(item)) for item in self._items]
        replies = await self._link.slicer.feed(
            self._request, sizes, lambda part: functools.partial(self._answer, part)
        )
        results = _RESULTS[self._field]
        _, whole = replies[0]
        for part, reply in replies[1:]:
            whole[results] += [{**entry, "index": part.start + entry["index"]} for entry in reply[results]]
            for name, count in (reply.get("usage") or {}).items():
                if isinstance(count, int):
                    whole["usage"][name] += count
        return whole

    async def _answer(self, part: slice, run: Run) -> Events:
        items = self._items[part]
        try:
            try:
                reply = await self._send(items, run)
            except ContextOverflow as overflow:
                raise await self._naming_the_item(overflow, items, run) from None
        except InvalidRequest as error:
            raise self._renumbered(error, part.start) from None
        yield Event(None, reply)

    async def _send(self, items: list[Any], run: Run) -> Any:
        body = self._request.fields | ({self._field: items} if items else {})
        request = dataclasses.replace(self._request, body=body)
        self._link.backend.translate(request, self._profile)
        (event,) = [event async for event in attempts.events(self._link, request, self._profile, run)]
        return event.data

    async def _naming_the_item(self, overflow: ContextOverflow, items: list[Any], run: Run) -> InvalidRequest:
        """Engines do not say which item is too long, and advise a longer context that the model lacks."""
        if overflow.limit is None:
            return overflow
        if len(items) == 1:
            return too_long(self._field, 0, overflow.limit, overflow.prompt_tokens)
        longest_first = sorted(range(len(items)), key=lambda index: -len(items[index]))
        for index in sorted(longest_first[:_MOST_TRIED_ALONE]):
            try:
                await self._send([items[index]], run)
            except ContextOverflow as alone:
                return too_long(self._field, index, overflow.limit, alone.prompt_tokens)
        return too_long(self._field, None, overflow.limit, overflow.prompt_tokens)

    def _renumbered(self, error: InvalidRequest, start: int) -> InvalidRequest:
        """An error names an item by its place in the slice, and the caller must get its place in the list."""
        place = re.compile(rf"(?<=`{self._field}\[)\d+")
        error.message = place.sub(lambda found: str(start + int(found[0])), error.message)
        error.args = (error.message,)
        return error
