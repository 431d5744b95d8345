"""What a run would spend, worked out with no model and no tokenizer."""

from dataclasses import dataclass
from typing import Any

from stoker.clients.batch.options import BatchOptions
from stoker.clients.transport import Body

_BYTES_PER_TOKEN = 4
_CHAT_TEMPLATE_TOKENS = 20


@dataclass(frozen=True)
class Estimate:
    prompt_tokens: int
    completion_tokens: int | None  # None if nothing bounds the answers
    is_upper_bound: bool  # of the completion tokens
    cost: float | None
    basis: str  # sentences that say what the figures rest on

    def __str__(self) -> str:
        text = f"Estimate: about {self.prompt_tokens:,} tokens in, "
        bound = "at most" if self.is_upper_bound else "about"
        if self.completion_tokens is None:
            text += "an unknown number out"
        else:
            text += f"{bound} {self.completion_tokens:,} out"
        if self.cost is not None:
            bound = "at least" if self.completion_tokens is None else bound
            text += f", cost {bound} {amount(self.cost)}"
        return f"{text}.\n{self.basis}"


def amount(cost: float) -> str:
    decimals = 2 if cost >= 1 else 6
    return f"{cost:,.{decimals}f}"


class Estimator:
    """Takes the rows that are due and those that have their answers, one at a time."""

    def __init__(self, options: BatchOptions) -> None:
        self._options = options
        self._due = 0
        self._guessed_in = 0.0
        self._answers = 0
        self._most_out: int | None = 0
        self._measured = 0
        self._error_in = 0.0  # by how much the guess was too low, over the measured rows
        self._measured_answers = 0
        self._measured_out = 0

    def add_due(self, body: Body) -> None:
        self._due += 1
        self._guessed_in += _guess_prompt_tokens(body)
        answers = _answer_count(body)
        self._answers += answers
        limit = body.get("max_completion_tokens") or body.get("max_tokens")
        if answers and self._most_out is not None:
            self._most_out = self._most_out + answers * limit if isinstance(limit, int) else None

    def add_answered(self, body: Body, usage: dict[str, Any] | None) -> None:
        read = (usage or {}).get("prompt_tokens")
        written = (usage or {}).get("completion_tokens") or 0
        if isinstance(read, int) and isinstance(written, int):
            self._measured += 1
            self._error_in += read - _guess_prompt_tokens(body)
            self._measured_answers += _answer_count(body)
            self._measured_out += written

    def estimate(self) -> Estimate:
        read = self._guessed_in
        written = self._most_out
        is_upper_bound = False
        if self._measured:
            read = max(self._due, read + self._due * self._error_in / self._measured)
            written = round(self._answers * self._measured_out / max(1, self._measured_answers))
            basis = f"It rests on the server's counts for the {self._measured:,} rows that have answers."
        else:
            basis = f"It takes {_BYTES_PER_TOKEN} bytes of text for a token"
            if self._options.choices:
                written = self._answers * _label_tokens(self._options.choices)
            elif written:
                is_upper_bound = True
                basis += ", and each answer at its limit"
            elif written is None:
                basis += ", and no --max-tokens bounds the answers"
            basis += ". After a trial with --limit 20, it uses the server's counts."
        if self._options.price_per_hour is not None:
            basis += " --price-per-hour is left out, since the time is not known: `stoker bench` measures it."
        elif not self._options.price_per_million:
            basis += " --price-per-million adds the cost."
        cost = self._options.cost_of_tokens(round(read), written or 0)
        return Estimate(round(read), written, is_upper_bound, cost, basis)


def _answer_count(body: Body) -> int:
    if "input" in body:
        return 0
    return body["n"] if isinstance(body.get("n"), int) else 1


def _label_tokens(choices: list[str]) -> int:
    """A label of average length, and the token that ends an answer."""
    mean_bytes = _text_bytes(choices) / len(choices)
    return max(1, round(mean_bytes / _BYTES_PER_TOKEN)) + 1


def _guess_prompt_tokens(body: Body) -> float:
    text_bytes = _text_bytes([body.get(name) for name in ("prompt", "messages", "input")])
    return text_bytes / _BYTES_PER_TOKEN + (_CHAT_TEMPLATE_TOKENS if "messages" in body else 0)


def _text_bytes(value: Any) -> int:
    """Of a text, or of the texts in messages and their parts. Pictures are not counted."""
    if isinstance(value, dict):
        return _text_bytes(value.get("content") or value.get("text"))
    if isinstance(value, list):
        return sum(map(_text_bytes, value))
    return len(value.encode(errors="replace")) if isinstance(value, str) else 0
