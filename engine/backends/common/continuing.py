"""Makes the chunks of a later call into further chunks of an answer that was interrupted."""

from typing import Any

from utils import deltas
from utils.errors import IncompleteStream
from utils.sse import Event

Chunk = dict[str, Any]


def cannot_continue() -> IncompleteStream:
    return IncompleteStream(
        "The answer was interrupted, and the engine cannot continue it exactly.", status=503
    )


class Answer:
    """What the caller has seen of one choice, apart from its text."""

    def __init__(self, *, is_chat: bool) -> None:
        self.is_chat = is_chat
        self.finish_reason: str | None = None
        self.has_ended = False  # with its usage, after the finish reason
        self._head: dict[str, Any] = {}
        self._first_usage: dict[str, Any] = {}

    @property
    def prompt_tokens(self) -> int:
        """Of the first call; 0 until the engine has said."""
        return int(self._first_usage.get("prompt_tokens", 0))

    def begin(self, usage: dict[str, Any]) -> None:
        """Only the first call's usage counts for the prompt."""
        self._first_usage = self._first_usage or dict(usage)

    def see(self, chunk: Chunk) -> None:
        if not self._head:
            self._head = deltas.head_of(chunk)
        self.begin(chunk.get("usage") or {})
        for choice in chunk.get("choices") or ():
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
        self.has_ended = bool(self.finish_reason and chunk.get("usage") and not chunk.get("choices"))

    def usage(self, completion_tokens: int) -> dict[str, Any]:
        return self._first_usage | deltas.usage(self.prompt_tokens, completion_tokens)

    def adopt(self, chunk: Chunk, tokens_before: int) -> None:
        """Change a later call's chunk in place. A chat may go on as a completion."""
        chunk.update(self._head)
        if chunk.get("usage") and self._first_usage:
            chunk["usage"] = self.usage(tokens_before + chunk["usage"]["completion_tokens"])
        for choice in chunk.get("choices") or ():
            if self.is_chat and "text" in choice:
                text = choice.pop("text")
                choice["delta"] = {"content": text} if text else {}
            choice.get("delta", {}).pop("role", None)

    def ending(self, completion_tokens: int, delta: dict[str, str]) -> Event:
        """The last chunk of an answer that has finished, or has reached its limit."""
        choices = []
        if not self.finish_reason:
            said = {"delta": delta} if self.is_chat else {"text": "".join(delta.values())}
            choices.append({"index": 0, **said, "finish_reason": "length"})
        return Event(None, {**self._head, "choices": choices, "usage": self.usage(completion_tokens)})
