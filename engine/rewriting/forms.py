"""Where the model's text stands in each API's replies and events."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from engine.rewriting.text import Pieces, Substitution
from utils import jsonio
from utils.errors import Unsupported
from utils.sse import Event

_ESCAPE = re.compile(r'\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt])')
_SAID = ("content", "reasoning", "reasoning_content", "refusal")  # in a chat's message
_TEXTS = frozenset({*_SAID, "text", "thinking", "generated_text", "response"})
_SPELLING = frozenset({"logprobs", "prompt_logprobs", "token_ids", "top_tokens", "details", "tokens"})
_NOT_THE_ANSWER = frozenset({"tools", "instructions", "metadata", "usage", "results", "data"})
_CALLS_OWN = frozenset({"input", "action", "operation"})
_OPENAI_KEYS = ("id", "object", "created", "model", "usage", "system_fingerprint", "service_tier", "timings")


class Rewriter:
    """For one reply or one stream. It changes nothing that it is given."""

    def __init__(self, substitution: Substitution) -> None:
        self._substitute = substitution
        self._texts: dict[Any, Pieces] = {}  # by their place in the stream
        self._arguments: dict[Any, str] = {}  # JSON escapes could hide a match, so these are held until whole
        self._open_deltas: dict[Any, Event] = {}  # the last event of each text that has yet to end
        self._numbers = itertools.count()

    def whole(self, value: Any, key: str = "text") -> Any:
        if isinstance(value, list):
            return [self.whole(item, key) for item in value]
        if isinstance(value, str):
            if key == "arguments":
                return self._in_json(value)
            return self._substitute(value) if key in _TEXTS else value
        if not isinstance(value, dict):
            return value
        if key == "arguments":
            return self._strings(value)
        if "choices" in value:  # engines add fields of their own, some of which repeat the text
            value = _standard(value)
        changed = dict(value)
        for name in value.keys() - _NOT_THE_ANSWER:
            if name in _SPELLING and not value.keys().isdisjoint({*_TEXTS, "message", "delta", "token"}):
                changed[name] = [] if name == "logprobs" and isinstance(value[name], list) else None
            else:
                changed[name] = (
                    self._strings(value[name]) if name in _CALLS_OWN else self.whole(value[name], name)
                )
        return changed

    def _in_json(self, text: str) -> str:
        try:
            given = jsonio.loads(text)
        except ValueError:  # cut short, so no client can use it as JSON
            plain = _ESCAPE.sub(lambda escape: jsonio.loads(f'"{escape[0]}"'), text)
            return text if (said := self._substitute(plain)) == plain else said
        changed = self._strings(given)
        # Of two equal keys only the last is parsed, so a match may stand in the text alone.
        return text if changed == given and self._substitute(text) == text else jsonio.dumps(changed).decode()

    def _strings(self, value: Any) -> Any:
        """Every string in a tool's arguments, and any number that matches."""
        if isinstance(value, dict):
            return {self._substitute(name): self._strings(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self._strings, value))
        if type(value) not in (str, int, float):
            return value
        return value if (changed := self._substitute(str(value))) == str(value) else changed

    def event(self, event: Event) -> Iterator[Event]:
        data = event.data if isinstance(event.data, dict) else {}
        if "choices" in data:
            yield Event(event.name, {**_standard(data), "choices": list(map(self._choice, data["choices"]))})
        elif "token" in data:
            token, last = data["token"], data.get("generated_text") is not None
            text = self._feed("token", "" if token.get("special") else token["text"], last)
            shown = {"id": 0, "text": text, "logprob": None, "special": not text}
            yield Event(event.name, {**self.whole(data), "token": shown})
        elif "type" in data:
            for name, typed in self._typed(Event(event.name, data)):
                number = {"sequence_number": next(self._numbers)} if "sequence_number" in typed else {}
                yield Event(name, {**typed, **number})
        elif data.get("error"):
            yield event
        else:
            raise Unsupported("This worker's handler cannot read streams of this route.", param="stream")

    def _feed(self, place: Any, piece: str | None, last: bool) -> str:
        if piece and place not in self._texts:
            self._texts[place] = Pieces(self._substitute)
        pieces = self._texts.pop(place, None) if last else self._texts.get(place)
        return pieces.feed(piece or "", last=last) if pieces else ""

    def _choice(self, given: dict[str, Any]) -> dict[str, Any]:
        index, finish_reason = given.get("index", 0), given.get("finish_reason")
        choice, last = {"index": index, "logprobs": None, "finish_reason": finish_reason}, bool(finish_reason)
        if "delta" not in given:
            return {**choice, "text": self._feed(index, given.get("text"), last)}
        delta = dict(given["delta"] or {})
        for name in _SAID:
            is_over = last or (name.startswith("reasoning") and bool(delta.get("content")))
            if (text := self._feed((index, name), delta.get(name), is_over)) or delta.get(name):
                delta[name] = text
        calls = []
        for call in delta.pop("tool_calls", None) or ():
            function, place = call.get("function") or {}, (index, call.get("index", 0))
            self._arguments[place] = self._arguments.get(place, "") + (function.get("arguments") or "")
            if call.get("id") or function.get("name"):
                calls.append({**call, "function": {**function, "arguments": ""}})
        for place in [place for place in self._arguments if last and place[0] == index]:
            calls.append(
                {"index": place[1], "function": {"arguments": self._in_json(self._arguments.pop(place))}}
            )
        return {**choice, "delta": {**delta, "tool_calls": calls} if calls else delta}

    def _typed(self, event: Event) -> Iterator[Event]:
        """Of Messages or Responses. The event that ends a text is preceded by the rest of its deltas."""
        data = event.data
        item, kind = data.get("index", data.get("output_index")), str(data["type"])
        if (piece := _piece_in(data)) is None:
            ends = kind.endswith(("stop", ".done", "completed", "incomplete"))
            for place in [place for place in self._open_deltas if ends and item in (None, place[0])]:
                held = self._arguments.pop(place, None)
                rest = self._feed(place, "", last=True) if held is None else self._in_json(held)
                yield from _with_piece(self._open_deltas.pop(place), rest)
            yield Event(event.name, self.whole(data))
            return
        place = (item, kind, data.get("content_index"), data.get("summary_index"))
        self._open_deltas[place] = event
        if "arguments" in kind or (isinstance(data["delta"], dict) and "partial_json" in data["delta"]):
            self._arguments[place] = self._arguments.get(place, "") + piece
        else:
            yield from _with_piece(event, self._feed(place, piece, last=False))


def _standard(reply: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in reply.items() if name in _OPENAI_KEYS or name == "choices"}


def _piece_in(data: dict[str, Any]) -> str | None:
    delta = data.get("delta")
    if isinstance(delta, dict):
        delta = next((delta[name] for name in ("text", "thinking", "partial_json") if name in delta), None)
    return delta if isinstance(delta, str) else None


def _with_piece(event: Event, piece: str) -> Iterator[Event]:
    delta = event.data["delta"]
    if piece:
        changed = (
            piece if isinstance(delta, str) else {k: v if k == "type" else piece for k, v in delta.items()}
        )
        yield Event(
            event.name,
            {**event.data, "delta": changed} | ({"logprobs": []} if "logprobs" in event.data else {}),
        )
