"""Rewrites a stream of chat or completions chunks."""

from dataclasses import dataclass
from typing import Any

from engine.rewriting.replies import Replies, is_structural
from engine.rewriting.text import Pieces

_REASONING = "reasoning"
_REASONING_ALIAS = "reasoning_content"  # a delta may hold the same text under both names
_LEGACY_CALL = -1  # the index under which a `function_call` is held


@dataclass
class _Call:
    """JSON's escapes could hide a match, so arguments are held until they are whole."""

    id: str = ""
    name: str = ""
    arguments: str = ""
    is_announced: bool = False


class Chunks:
    def __init__(self, replies: Replies) -> None:
        self._replies = replies
        self._choices: dict[int, _Choice] = {}  # those that have not finished
        self._head: dict[str, Any] = {}

    @property
    def is_unfinished(self) -> bool:
        return bool(self._choices)

    def rewrite(self, chunk: dict[str, Any]) -> dict[str, Any]:
        self._head = self._replies.value({**chunk, "choices": []})
        return {**self._head, "choices": list(map(self._choice, chunk["choices"] or ()))}

    def rest(self) -> dict[str, Any] | None:
        """What is still held of a complete stream that gave no finish reason."""
        choices = [
            {"index": index, **choice.rewrite({}, last=True)} for index, choice in self._choices.items()
        ]
        self._choices.clear()
        return {**self._head, "choices": choices} if choices else None

    def _choice(self, given: dict[str, Any]) -> dict[str, Any]:
        index = given.get("index", 0)
        last = bool(given.get("finish_reason"))
        if index not in self._choices:
            self._choices[index] = _Choice(self._replies, is_chat="delta" in given)
        choice = self._choices.pop(index) if last else self._choices[index]
        ending = self._replies.value({"finish_reason": given.get("finish_reason")})
        return {"index": index, "logprobs": None, **ending, **choice.rewrite(given, last=last)}


class _Choice:
    def __init__(self, replies: Replies, *, is_chat: bool) -> None:
        self._replies = replies
        self._is_chat = is_chat
        self._texts = {"content": Pieces(replies.substitution)}  # by their field in a delta
        self._reasoning_fields: set[str] = set()  # the names that this stream has used
        self._calls: dict[int, _Call] = {}

    def rewrite(self, choice: dict[str, Any], *, last: bool) -> dict[str, Any]:
        if not self._is_chat:
            return {"text": self._texts["content"].feed(choice.get("text") or "", last=last)}
        given = choice.get("delta") or {}
        delta = self._rewrite_texts(given, last) | self._rewrite_calls(given, last)
        if given.get("annotations"):
            delta["annotations"] = self._replies.value(given["annotations"])
        return {"delta": delta}

    def _rewrite_texts(self, given: dict[str, Any], last: bool) -> dict[str, Any]:
        """Any string in a delta is a piece of a text. Other values could hide pieces, and are left out."""
        delta = {name: value for name, value in given.items() if isinstance(value, str | None)}
        pieces = self._take_pieces(delta)
        for name in list(self._texts):
            is_reasoning = name == _REASONING
            is_over = last or (is_reasoning and "content" in pieces)
            text = self._texts[name].feed(pieces.get(name, ""), last=is_over)
            if text or name in pieces:
                names = self._reasoning_fields if is_reasoning else [name]
                delta |= dict.fromkeys(names, text)
            if is_over:
                del self._texts[name]
        return delta

    def _take_pieces(self, delta: dict[str, Any]) -> dict[str, str]:
        """The delta's pieces by their field, with reasoning under one name. A new field begins a text."""
        pieces = {name: text for name, text in delta.items() if text and not is_structural(name, text)}
        self._reasoning_fields |= pieces.keys() & {_REASONING, _REASONING_ALIAS}
        if _REASONING_ALIAS in pieces:
            pieces[_REASONING] = pieces.pop(_REASONING_ALIAS)
        for name in pieces.keys() - self._texts.keys():
            self._texts[name] = Pieces(self._replies.substitution)
        return pieces

    def _rewrite_calls(self, given: dict[str, Any], last: bool) -> dict[str, Any]:
        for piece in given.get("tool_calls") or ():
            self._add(piece.get("index", 0), piece.get("id"), piece.get("function") or {})
        if given.get("function_call"):
            self._add(_LEGACY_CALL, None, given["function_call"])

        delta: dict[str, Any] = {}
        for index, call in self._calls.items():
            shown = self._show(call, last)
            if shown and index == _LEGACY_CALL:
                delta["function_call"] = shown["function"]
            elif shown:
                delta.setdefault("tool_calls", []).append({"index": index, **shown})
        return delta

    def _add(self, index: int, call_id: str | None, function: dict[str, Any]) -> None:
        call = self._calls.setdefault(index, _Call())
        call.id = call_id or call.id
        if function.get("name") and function["name"] != call.name:  # some engines repeat it
            call.name += function["name"]
        call.arguments += function.get("arguments") or ""

    def _show(self, call: _Call, last: bool) -> dict[str, Any] | None:
        """What can be sent of a call now. Its name is whole once its arguments have begun."""
        arguments = self._replies.arguments(call.arguments) if last else ""
        if call.is_announced:
            return {"function": {"arguments": arguments}} if last else None
        if not (last or (call.name and call.arguments)):
            return None
        call.is_announced = True
        function = {"name": self._replies.name(call.name), "arguments": arguments}
        call_id = self._replies.call_id(call.id) if call.id else ""
        return {"id": call_id, "type": "function", "function": function}
