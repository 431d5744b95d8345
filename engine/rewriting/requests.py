"""What `rewrite` knows of the requests whose answers it reads, though it is given only the answers."""

from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Requests:
    last_route: str | None = None
    # Of the offered tools and their parameters. The caller wrote these, so they stay in a call.
    names: set[str] = field(default_factory=set)


_listening: ContextVar[tuple[Requests, ...]] = ContextVar("rewrites", default=())


def note_request(route: str, body: dict[str, Any]) -> None:
    """The engine classes call this with each request. It does nothing unless `rewrite` is reading them."""
    for requests in _listening.get():
        requests.last_route = route
        items = body["input"] if isinstance(body.get("input"), list) else []
        for holder in (body, *items):  # an item of Responses may bring more tools
            if isinstance(holder, dict):
                requests.names.update(_names_in([holder.get("tools"), holder.get("functions")]))


async def next_output(outputs: AsyncIterator[Any], requests: Requests) -> Any:
    """`anext(outputs)`. A request that it makes is noted in `requests`."""
    outer = _listening.get()
    _listening.set((*outer, requests))
    try:
        return await anext(outputs)
    finally:
        _listening.set(outer)


def _names_in(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _names_in(item)
    elif isinstance(value, dict):
        if isinstance(value.get("name"), str):
            yield value["name"]
        if isinstance(value.get("properties"), dict):
            yield from value["properties"]
        yield from _names_in(list(value.values()))
