"""One TGI answer, assembled from completions chunks."""

from typing import Any, NamedTuple

from stoker.dialects.tgi.parameters import Parameters
from utils import deltas
from utils.deltas import Stops


class Token(NamedTuple):
    """Completions do not give token ids, so each is 0. A token with no text counts as special."""

    text: str = ""
    logprob: float | None = None
    top: tuple[Any, ...] = ()  # the likeliest tokens in its place

    def shown(self) -> dict[str, Any]:
        return {"id": 0, "text": self.text, "logprob": self.logprob, "special": not self.text}


class Sequence:
    """`add` each chunk until they end or `stops` has found one, then call `end`."""

    def __init__(self, params: Parameters) -> None:
        self.tokens: list[Token] = []
        self.stops = Stops(params.stop)
        self._params = params
        self._released = 0
        self._reason: str | None = None
        self._usage: dict[str, Any] = {}

    def add(self, chunk: dict[str, Any]) -> range:
        """Take a chunk, and return the indexes of the tokens that can be sent now.

        TGI's last event carries the last token, so a token that may be the last is held back.
        """
        self._usage = chunk.get("usage") or self._usage
        for choice in chunk["choices"]:
            self._reason = choice.get("finish_reason") or self._reason
            for token in _tokens_in(choice):
                if not self.stops.found:
                    self.tokens.append(Token(self.stops.feed(token.text), token.logprob, token.top))
        start = self._released
        ready = len(self.tokens) - 1 if self._may_be_over() else len(self.tokens)
        self._released = max(start, ready)
        return range(start, self._released)

    def _may_be_over(self) -> bool:
        if self.stops.found or self._reason or len(self.tokens) == self._params.max_new_tokens:
            return True
        return bool(self.tokens) and not self.tokens[-1].text  # the end-of-text token has no text

    def end(self) -> int:
        """The index of the last token. If all were sent, an empty one is added, like TGI's end token."""
        if self._released == len(self.tokens):
            self.tokens.append(Token())
        return len(self.tokens) - 1

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def prompt_tokens(self) -> int:
        return int(self._usage.get("prompt_tokens") or 0)

    @property
    def mean_logprob(self) -> float:
        known = [token.logprob for token in self.tokens if token.logprob is not None]
        return sum(known) / len(known) if known else float("-inf")

    def summary(self) -> dict[str, Any]:
        reason = "length" if self._reason == "length" else "eos_token"
        counted = None if self.stops.found else self._usage.get("completion_tokens")
        return {
            "finish_reason": "stop_sequence" if self.stops.found else reason,
            "generated_tokens": counted or len(self.tokens),
            "seed": self._params.seed if self._params.samples else None,
        }

    def alternatives(self, token: Token) -> list[dict[str, Any]]:
        return [other.shown() for other in token.top[: self._params.top_n_tokens]]

    def details(self) -> dict[str, Any]:
        details = {**self.summary(), "prefill": [], "tokens": [token.shown() for token in self.tokens]}
        if self._params.top_n_tokens:
            details["top_tokens"] = [self.alternatives(token) for token in self.tokens]
        return details


def _tokens_in(choice: dict[str, Any]) -> list[Token]:
    """A handler may have changed the text. If it no longer matches the logprobs, it is one token."""
    text = deltas.choice_text(choice)
    logprobs = choice.get("logprobs")
    scored = _scored(logprobs) if logprobs else []
    if not scored:
        return [Token(text)] if text else []
    if "".join(token.text for token in scored) == text:
        return scored
    return [Token(text, logprob=sum(token.logprob or 0 for token in scored))]


def _scored(logprobs: dict[str, Any]) -> list[Token]:
    texts = logprobs.get("tokens") or []
    tops = logprobs.get("top_logprobs") or [None] * len(texts)
    tokens = []
    for text, logprob, top in zip(texts, logprobs.get("token_logprobs") or (), tops, strict=False):
        ranked = sorted((top or {}).items(), key=lambda item: -item[1])
        tokens.append(Token(text, logprob, tuple(Token(*other) for other in ranked)))
    return tokens
