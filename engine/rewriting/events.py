"""Rewrites a stream of Messages or Responses events."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from engine.rewriting.replies import Replies, is_structural
from engine.rewriting.text import Pieces
from utils.sse import Event

_KINDS = ("message_", "content_block_", "response.", "ping", "error")
_ENDINGS = ("_stop", ".done", ".completed", ".incomplete")
_POSITIONS = ("index", "output_index", "content_index", "summary_index")


@dataclass
class _Text:
    """A text that has yet to end."""

    event: Event  # its latest delta, which is the model for the deltas that are sent
    field: str | None  # the field that holds the piece, if the delta is an object
    pieces: Pieces | None  # None for a call's arguments, which are held until they are whole
    arguments: str = ""


def is_known(kind: Any) -> bool:
    return isinstance(kind, str) and kind.startswith(_KINDS) and not kind.endswith("audio.delta")


class Events:
    def __init__(self, replies: Replies) -> None:
        self._replies = replies
        self._texts: dict[tuple[Any, ...], _Text] = {}
        self._numbers = itertools.count()

    def rewrite(self, event: Event) -> Iterator[Event]:
        for name, data in self._rewrite(event):
            if "sequence_number" in data:
                data = {**data, "sequence_number": next(self._numbers)}
            yield Event(name, data)

    def _rewrite(self, event: Event) -> Iterator[Event]:
        data = event.data
        kind = data["type"]
        pieces = _pieces_in(data)
        if pieces:
            for field, piece in pieces.items():
                yield from self._feed(event, field, piece)
        elif kind == "content_block_start":
            yield from self._start_block(event)
        elif kind.endswith(_ENDINGS):
            yield from self._end_texts(data)
            yield Event(event.name, self._replies.value(data))
        elif isinstance(data.get("response"), dict):
            # The output of an unfinished response would show the text that is being held back.
            response = data["response"] | {"output": []}
            yield Event(event.name, self._replies.value({**data, "response": response}))
        else:
            yield Event(event.name, self._replies.value(data))

    def _start_block(self, event: Event) -> Iterator[Event]:
        """Text that a block begins with becomes its first delta."""
        block = event.data["content_block"]
        opening = {field: block[field] for field in ("text", "thinking") if block.get(field)}
        emptied = block | dict.fromkeys(opening, "")
        yield Event(event.name, self._replies.value({**event.data, "content_block": emptied}))
        kind = "content_block_delta"
        name = kind if event.name else None
        for field, piece in opening.items():
            data = {"type": kind, "index": event.data.get("index"), "delta": {"type": f"{field}_delta"}}
            yield from self._feed(Event(name, data), field, piece)

    def _feed(self, event: Event, field: str | None, piece: str) -> Iterator[Event]:
        kind = event.data["type"]
        place = (kind, field, *map(event.data.get, _POSITIONS))
        if place not in self._texts:
            is_json = field == "partial_json" or "arguments" in kind
            self._texts[place] = _Text(event, field, None if is_json else Pieces(self._replies.substitution))
        text = self._texts[place]
        text.event = event
        if text.pieces:
            yield from self._delta(text, text.pieces.feed(piece))
        else:
            text.arguments += piece

    def _end_texts(self, ending: dict[str, Any]) -> Iterator[Event]:
        """The rest of each text within the part, item or reply that ends."""
        positions = [name for name in _POSITIONS if name in ending]
        for place, text in list(self._texts.items()):
            if all(text.event.data.get(name) == ending[name] for name in positions):
                del self._texts[place]
                if text.pieces:
                    yield from self._delta(text, text.pieces.feed("", last=True))
                else:
                    yield from self._delta(text, self._replies.arguments(text.arguments))

    def _delta(self, text: _Text, piece: str) -> Iterator[Event]:
        """An event for this piece. It keeps only the fields that say where the piece belongs."""
        if not piece:
            return
        given = text.event.data
        data = _structure_of(given)
        data["delta"] = piece if text.field is None else {**_structure_of(given["delta"]), text.field: piece}
        if "logprobs" in given:
            data["logprobs"] = []
        yield Event(text.event.name, data)


def _structure_of(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in fields.items()
        if name in (*_POSITIONS, "sequence_number") or (isinstance(value, str) and is_structural(name, value))
    }


def _pieces_in(data: dict[str, Any]) -> dict[str | None, str]:
    """The pieces of text in an event, by their field in its delta; None if the delta is the piece."""
    delta = data.get("delta")
    if isinstance(delta, str):
        return {None: delta}
    if not isinstance(delta, dict) or data["type"] == "message_delta":
        return {}
    return {
        name: text for name, text in delta.items() if isinstance(text, str) and not is_structural(name, text)
    }
