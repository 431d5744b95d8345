"""Server-sent events: cutting a byte stream at event boundaries, and writing events."""

from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

from utils import jsonio
from utils.errors import EngineError

DONE = "data: [DONE]"
MAX_EVENT_BYTES = 32_000_000


class Event(NamedTuple):
    name: str | None
    data: Any  # bytes from the parser, and JSON's value once decoded


Events = AsyncGenerator[Event, None]


class Frame(str):
    """An event as text. It carries the event past the handler, so that nothing parses it again."""

    __slots__ = ("event",)
    event: Event


class Parser:
    """Takes bytes cut anywhere and returns whole events. Comments and ids are dropped."""

    def __init__(self) -> None:
        self._held = bytearray()
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[Event]:
        if chunk and (self._after_cr or b"\r" in chunk):
            chunk = self._with_plain_line_ends(chunk)
        if self._held:
            boundary = b"\n\n" in chunk or (chunk.startswith(b"\n") and self._held.endswith(b"\n"))
            self._held += chunk
            if len(self._held) > MAX_EVENT_BYTES:
                raise EngineError(f"The engine sent an event of more than {MAX_EVENT_BYTES:,} bytes.")
            if not boundary:
                return []
            chunk = bytes(self._held)
        *blocks, tail = chunk.split(b"\n\n")
        self._held[:] = tail
        return [event for event in map(_event, blocks) if event]

    def _with_plain_line_ends(self, chunk: bytes) -> bytes:
        """A line may end in CR, LF or both, and a chunk may end between the two."""
        rest = chunk.removeprefix(b"\n") if self._after_cr else chunk
        self._after_cr = chunk.endswith(b"\r")
        return rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def close(self) -> list[Event]:
        """The last event, if the stream ended without the blank line after it."""
        return self.feed(b"\n\n\n")


def _event(block: bytes) -> Event | None:
    if block.startswith(b"data: ") and b"\n" not in block:
        return Event(None, block[6:])
    name = None
    data = []
    for line in block.split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip().decode(errors="replace")
        elif field == b"error":  # older llama.cpp builds report a failure in a field of this name
            data.append(b'{"error":' + value + b"}")
    return Event(name, b"\n".join(data)) if data else None


def parse(text: str) -> list[Event]:
    """The events in text that holds only whole ones."""
    parser = Parser()
    return parser.feed(text.encode(errors="replace")) + parser.close()


def decoded(text: str) -> list[Event]:
    """As `parse`, with each event's JSON read. Data that is not JSON, such as `[DONE]`, stays bytes."""
    return [text.event] if isinstance(text, Frame) else [_decoded(event) for event in parse(text)]


def _decoded(event: Event) -> Event:
    try:
        return Event(event.name, jsonio.loads(event.data))
    except ValueError:
        return event


def frame(data: Any, name: str | None = None) -> str:
    text = f"data: {jsonio.dumps(data).decode()}\n\n"
    return f"event: {name}\n{text}" if name else text


def typed_frame(event: Event) -> Frame:
    typed = Frame(frame(event.data, event.name))
    typed.event = event
    return typed


def is_framed(output: Any) -> bool:
    """Whether a handler's output is one or more whole events."""
    return isinstance(output, str) and output.startswith(("data:", "event:")) and output.endswith("\n\n")
