"""Jobs that share a long prefix, and jobs that do not. All of a case's jobs are submitted at once."""

import asyncio
import random
import statistics
import time
from typing import Any

from benchmarks.bare import sides
from benchmarks.worker.rig import Body
from tests.support import models

ROUNDS = 5
_WORDS = ("north", "field", "glass", "copper", "evening", "letter", "slow", "bright", "carry", "behind")


def _text(seed: int, words: int) -> str:
    return f"{seed}: " + " ".join(random.Random(seed).choices(_WORDS, k=words))


def _jobs(documents: int, questions: int, words: int, tokens: int) -> list[Body]:
    pairs = ((document, question) for document in range(documents) for question in range(questions))
    return [sides.chat(_text(d, words), _text(100 * d + q + 50, 8), tokens) for d, q in pairs]


CASES = {
    "3 documents of 300 words, 8 questions each, 4 tokens out": _jobs(3, 8, 300, 4),
    "1 document, 8 questions, 64 tokens out": _jobs(1, 8, 300, 64),
    "16 unrelated prompts of 30 words": _jobs(16, 1, 30, 4),
    "8 unrelated prompts of 120 words": _jobs(8, 1, 120, 4),
}


async def _run(side: Any, jobs: list[Body]) -> tuple[float, int]:
    """Seconds, and the prompt tokens that were computed."""
    async with side(models.demo_gguf()) as ask:
        await ask(sides.chat("Warm up.", "Hi", 1))
        began = time.perf_counter()
        usages = [reply["usage"] for reply in await asyncio.gather(*map(ask, jobs))]
        seconds = time.perf_counter() - began
    return seconds, sum(
        one["prompt_tokens"] - one["prompt_tokens_details"]["cached_tokens"] for one in usages
    )


async def rows() -> sides.Rows:
    yield "Case", "Tokens computed, bare", "With Stoker", "Speed, over bare (range)"
    for name, jobs in CASES.items():
        rounds = [(await _run(sides.bare, jobs), await _run(sides.stoker, jobs)) for _ in range(ROUNDS)]
        counts = (statistics.median(tokens for _, tokens in side) for side in zip(*rounds, strict=True))
        ratios = [bare[0] / own[0] for bare, own in rounds]
        yield name, *(f"{count:,}" for count in counts), sides.with_range(ratios)
