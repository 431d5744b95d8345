"""Reranking scores from 0 to 1, whether a server gives those or logits."""

import math
from typing import Any

from engine.calls.client import Client
from utils.errors import EngineError

# Each question is answered by the document in its own place.
_QUESTIONS = ("What is the capital of France?", "How many legs does a spider have?")
_DOCUMENTS = (
    "Paris is the capital of France.",
    "A spider has eight legs.",
    "Bananas are yellow.",
    "The train was late again.",
    "Interest rates rose in May.",
)


class Scale:
    """One for each server, which learns from that server's own scores what kind they are."""

    def __init__(self) -> None:
        self._gives_logits: bool | None = None

    async def rerank(self, client: Client, path: str, body: dict[str, Any]) -> Any:
        reply = await client.json(path, body)
        if _holds_logits(reply):
            self._gives_logits = True
        elif self._gives_logits is None:  # a few logits may lie between 0 and 1, but not those of the trial
            self._gives_logits = _holds_logits(await _trial(client, path, body, _QUESTIONS[0]))
        if self._gives_logits:
            results = _results(reply)
            results.sort(key=_score, reverse=True)  # beforehand, since large logits all become 1
            for result in results:
                result[_key(result)] = sigmoid(_score(result))
        return reply


def sigmoid(logit: float) -> float:
    return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))


async def finds_answers(client: Client, path: str, body: dict[str, Any]) -> bool:
    """Whether the server puts the answer to two easy questions first, as any reranker does."""
    for answer, question in enumerate(_QUESTIONS):
        best = max(_results(await _trial(client, path, body, question)), key=_score)
        if best["index"] != answer:
            return False
    return True


async def _trial(client: Client, path: str, body: dict[str, Any], question: str) -> Any:
    """In the form of the caller's `body`, which the server is known to take."""
    kept = {name: body[name] for name in ("model", "use_activation", "raw_scores") if name in body}
    field = "documents" if "documents" in body else "texts"
    return await client.json(path, {**kept, "query": question, field: _DOCUMENTS})


def _holds_logits(reply: Any) -> bool:
    return any(not 0 <= _score(result) <= 1 for result in _results(reply))


def _results(reply: Any) -> Any:
    """TEI's reply is a bare list, and Voyage's has `data`."""
    return reply.get("results", reply.get("data")) if isinstance(reply, dict) else reply


def _key(result: dict[str, Any]) -> str:
    return "relevance_score" if "relevance_score" in result else "score"


def _score(result: dict[str, Any]) -> float:
    score = result[_key(result)]
    if not isinstance(score, int | float):  # NaN arrives as null
        raise EngineError("The reranker gave a score that is not a number.", status=502)
    return score
