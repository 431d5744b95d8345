"""One request's answer, filled in as it arrives, so that a failed request keeps what it got."""

import json
import re
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from stoker.clients import errors
from stoker.clients.errors import RequestFailed
from stoker.clients.framing import Decoder

# A server with no reasoning parser leaves the reasoning in the text.
_REASONING = re.compile(r"\A\s*<think>.*?(</think>|\Z)", re.DOTALL)


def is_empty(text: str) -> bool:
    return not _REASONING.sub("", text).strip()


@dataclass
class Choice:
    parts: list[str] = field(default_factory=list)
    finish_reason: str | None = None
    last_text_at: float | None = None
    has_reasoning: bool = False
    refusal: str = ""
    tool_calls: list[Any] = field(default_factory=list)  # in a stream, the pieces as they came

    @property
    def answer(self) -> str:
        """The text; where the model only called tools, the calls as JSON."""
        text = "".join(self.parts)
        if self.tool_calls and is_empty(text):
            return json.dumps(self.tool_calls, ensure_ascii=False)
        return text


@dataclass
class Reply:
    """Times are `time.perf_counter()` readings."""

    choices: dict[int, Choice] = field(default_factory=dict)
    usage: dict[str, Any] | None = None
    metric: Any = None
    response: Any = None  # the server's whole reply; of a stream, the last event
    text_times: list[float] = field(default_factory=list)  # when each event that had text arrived
    gaps_s: list[float] = field(default_factory=list)  # the waits between such events of the same choice
    queue_delay_ms: float | None = None
    lowered_max_tokens: int | None = None
    """The limit that was sent, if the one asked for overflowed the context."""
    embeddings: list[Any] = field(default_factory=list)

    @property
    def texts(self) -> list[str]:
        return ["".join(self.choices[index].parts) for index in sorted(self.choices)]

    @property
    def answers(self) -> list[str]:
        return [self.choices[index].answer for index in sorted(self.choices)]

    @property
    def finish_reasons(self) -> list[str | None]:
        return [self.choices[index].finish_reason for index in sorted(self.choices)]

    def choice(self, index: int) -> Choice:
        if index not in self.choices:
            self.choices[index] = Choice()
        return self.choices[index]

    def record_tokens(self, choice: Choice, now: float) -> None:
        """Note that `choice` got one or more tokens."""
        self.text_times.append(now)
        if choice.last_text_at is not None:
            self.gaps_s.append(now - choice.last_text_at)
        choice.last_text_at = now


class Reader(ABC):
    """Fills a Reply from one dialect's bytes. A plain reply is read as a stream of one event."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        self.decoder = Decoder()

    @abstractmethod
    def _read(self, event: Any, now: float) -> None: ...

    @abstractmethod
    def _complete(self) -> bool: ...

    def feed(self, chunk: bytes) -> None:
        now = time.perf_counter()
        for event in self.decoder.feed(chunk):
            self.take(event, now)

    def take(self, event: Any, now: float) -> None:
        if isinstance(event, list):
            for item in event:
                self.take(item, now)
            return
        if errors.is_error(event):
            raise errors.from_server(event)
        try:
            self._read(event, now)
            self.reply.metric = event.get("metric") or event.get("metrics") or self.reply.metric
        except (AttributeError, KeyError, TypeError):
            message = f"The reply is not in the expected form (see --dialect): {str(event)[:200]}"
            raise RequestFailed(message, errors.INVALID_RESPONSE) from None
        self.reply.response = event

    def close(self) -> None:
        """Raise unless a whole answer has come."""
        self.take(self.decoder.close(), time.perf_counter())
        if not (self.reply.choices or self.reply.embeddings):
            said = "" if self.reply.response is None else f" It ends with {str(self.reply.response)[:200]}"
            raise RequestFailed(f"The reply holds no answer.{said}", errors.INCOMPLETE)
        if not self._complete():
            raise RequestFailed("The reply ended before the answer did.", errors.INCOMPLETE)


def text_of(value: Any) -> str:
    """A reply's text field: a string, null, or a list of typed parts. Raises TypeError for the rest."""
    if isinstance(value, list):
        return "".join(part.get("text") or "" for part in value)
    if not isinstance(value, str | None):
        raise TypeError(value)
    return value or ""
