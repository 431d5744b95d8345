"""A real model on this machine's GPU.

Each prompt ends with the beginning of a count, which the model continues up to a stop string. So an answer
can be checked number for number, and no server can tell its length in advance. The jobs are completions,
because a model that is asked in a chat may think first, or cut a long count short.
"""

import random
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.card.base import STREAMED, Failed, Post, Seed, Shape, Turn, read_stream

# Each is one token in the usual vocabularies.
_WORDS = ("north", "field", "glass", "water", "evening", "letter", "slow", "bright", "carry", "behind")
_LEAD_IN = "1096, 1097, 1098, 1099, 1100,"
_FIRST = 1101
_TOKENS_PER_NUMBER = 5  # with its comma and space: 4 to 6, by the tokenizer
_MOST_TOKENS = 4096  # ends an answer that has lost count; the longest right one is about half of it


class RealCard:
    def __init__(self, server: Path, model: Path, scale: float) -> None:
        """`scale` multiplies the tokens of prompts, answers and the pool."""
        self.program = server
        self.model = model
        self._scale = scale

    def pool(self, shape: Shape) -> int:
        return self._scaled(shape.pool)

    def engine_env(self, shape: Shape) -> dict[str, str]:
        return {}

    def worker_env(self, shape: Shape) -> dict[str, str]:
        return {"ENGINE_ARGS": f"-c {self.pool(shape)}"}

    def text(self, seed: Seed, tokens: int) -> str:
        return " ".join(random.Random(seed).choices(_WORDS, k=self._scaled(tokens)))

    async def answer(self, post: Post, turns: Sequence[Turn], shape: Shape, seed: Seed) -> str:
        tokens = _answer_tokens(shape, seed)
        expected = range(_FIRST, _FIRST + self._scaled(tokens / _TOKENS_PER_NUMBER))
        body = {
            "prompt": "\n\n".join([*(turn["content"] for turn in turns), _LEAD_IN]),
            "stop": [str(expected.stop)],
            "max_tokens": self._scaled(_MOST_TOKENS) + 2 * _TOKENS_PER_NUMBER,
            "ignore_eos": True,
            **STREAMED,
        }
        text, _ = read_stream(await post("/v1/completions", body))
        if [int(number) for number in re.findall(r"\d+", text)] != list(expected):
            raise Failed(f"An answer does not count from {_FIRST} to {expected[-1]}: {text[:200]!r}")
        # The history gets words in its place: a model that sees an earlier count break off does so too.
        return self.text(f"answer {seed}", tokens)

    def _scaled(self, count: float) -> int:
        return max(round(count * self._scale), 1)


def _answer_tokens(shape: Shape, seed: Seed) -> int:
    drawn = random.Random(f"answer {seed}").expovariate(1 / shape.period)
    return round(min(drawn, 2 * shape.period))
