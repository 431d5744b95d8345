"""Tells the forms of output apart, and hands each to the code that can rewrite it."""

from collections.abc import Iterator
from typing import Any

from engine.rewriting import events
from engine.rewriting.chunks import Chunks
from engine.rewriting.replies import Replies, is_structural
from engine.rewriting.text import Pieces
from utils import sse
from utils.errors import ErrorItem, StokerError, Unsupported
from utils.sse import Event


class Outputs:
    """For one reply or one stream."""

    def __init__(self, replies: Replies) -> None:
        self._replies = replies
        self._chunks = Chunks(replies)
        self._events = events.Events(replies)
        self._tgi_text = Pieces(replies.substitution)
        self._plain_text: Pieces | None = None
        self._is_parsed = False  # the events come as objects, not as text

    def rewrite(self, output: Any) -> Iterator[Any]:
        if output == sse.DONE:
            yield from self._done()
        elif sse.is_framed(output):
            yield from self._framed(output)
        elif isinstance(output, str):
            yield from self._plain(output)
        elif isinstance(output, dict) and output.get("error"):
            self._plain_text = None
            yield self._error(output)
        elif self._is_parsed_event(output):
            self._is_parsed = True
            yield from (event.data for event in self._event(Event(None, output)))
        else:
            yield from self.rest()
            yield self._replies.reply(output)

    def rest(self) -> Iterator[Any]:
        """What is still held of plain strings and parsed chunks, whose streams have no end marker."""
        if self._plain_text:
            piece = self._plain_text.feed("", last=True)
            self._plain_text = None
            if piece:
                yield piece
        chunk = self._chunks.rest() if self._is_parsed else None
        if chunk:
            yield chunk

    def _framed(self, text: str) -> Iterator[str]:
        for event in sse.decoded(text):
            if event.data == b"[DONE]":
                yield from self._done()
            else:
                yield from map(sse.typed_frame, self._event(event))

    def _plain(self, text: str) -> Iterator[str]:
        self._plain_text = self._plain_text or Pieces(self._replies.substitution)
        piece = self._plain_text.feed(text)
        if piece:
            yield piece

    def _is_parsed_event(self, output: Any) -> bool:
        """Whether this is part of a stream that the handler has parsed, and not a whole reply."""
        match output:
            case {"choices": [{"delta": _}, *_]} | {"choices": [{"text": _, "finish_reason": None}, *_]}:
                return True
            case {"choices": list()}:  # a completion's last chunk looks like a reply
                return self._chunks.is_unfinished
            case {"type": str(kind)}:
                return events.is_known(kind)
        return False

    def _done(self) -> Iterator[str]:
        chunk = self._chunks.rest()
        if chunk:
            yield sse.typed_frame(Event(None, chunk))
        yield sse.DONE

    def _error(self, item: dict[str, Any]) -> Any:
        self._chunks = Chunks(self._replies)  # what it holds may be half of a match
        if isinstance(item, ErrorItem) and item == item.error.as_item():
            return self._replies.error(StokerError.from_item(item)).as_item()
        return self._replies.value(item)

    def _event(self, event: Event) -> Iterator[Event]:
        data = event.data if isinstance(event.data, dict) else {}
        if data.get("error"):
            yield Event(event.name, self._error({name: data[name] for name in data if name != "choices"}))
        elif "choices" in data:
            yield Event(event.name, self._chunks.rewrite(data))
        elif isinstance(data.get("token"), dict) and "text" in data["token"]:
            yield Event(event.name, self._tgi_event(data))
        elif events.is_known(data.get("type")):
            yield from self._events.rewrite(event)
        elif data and all(isinstance(text, str) and is_structural(name, text) for name, text in data.items()):
            yield event
        else:  # its text may come in pieces, and there is no telling which belong together
            raise Unsupported("This worker's handler cannot read streams of this route.", param="stream")

    def _tgi_event(self, data: dict[str, Any]) -> dict[str, Any]:
        piece = "" if data["token"].get("special") else data["token"]["text"]
        text = self._tgi_text.feed(piece, last=data.get("generated_text") is not None)
        token = {"id": 0, "text": text, "logprob": None, "special": not text}
        whole = self._replies.value(data.get("generated_text"))
        return {"index": data.get("index"), "token": token, "generated_text": whole, "details": None}
