"""NGRAM_SPECULATION on against off: when the answer copies the prompt, and when it is free text."""

import asyncio
import time

from benchmarks.bare import sides
from benchmarks.worker.rig import Body
from tests.support import models

ROUNDS = 3
TOKENS = 96
_PASSAGE = (
    "The ferry leaves the north pier at seven and calls at three islands before noon. Passengers who bring "
    "bicycles must board first and stow them under the stairs. In winter the last call is dropped, and the "
    "boat returns by the inner channel, where the water is calmer. Tickets are sold on board, and children "
    "under five travel free. The crew asks everyone to stay seated until the ropes are made fast at the quay."
)
_TOPICS = (
    "a fox",
    "the moon",
    "an old bridge",
    "a baker",
    "a storm",
    "two kings",
    "a lost key",
    "the desert",
)


def _copying(number: int) -> Body:
    body = sides.chat(f"You are scribe {number}.", f"Repeat this text exactly:\n{_PASSAGE}", TOKENS - 16)
    return {**body, "messages": [*body["messages"], {"role": "assistant", "content": "The ferry leaves"}]}


def _free(number: int) -> Body:
    story = sides.chat("You tell stories.", f"Tell a long story about {_TOPICS[number]}.", TOKENS)
    return {**story, "temperature": 0.8, "seed": number}


async def _seconds(setting: str, jobs: list[Body]) -> float:
    """With the prompts already read, so that only the answers count."""
    async with sides.stoker(models.demo_gguf(), NGRAM_SPECULATION=setting) as ask:
        await asyncio.gather(*(ask({**job, "max_tokens": 1}) for job in jobs))
        began = time.perf_counter()
        await asyncio.gather(*map(ask, jobs))
        return time.perf_counter() - began


async def rows() -> sides.Rows:
    yield "Speed with it, over without (range)", "One job", f"All {sides.SLOTS} slots busy"
    for name, make in (("The answer copies the prompt", _copying), ("Free text", _free)):
        cells = []
        for count in (1, sides.SLOTS):
            jobs = [make(number) for number in range(count)]
            ratios = [await _seconds("off", jobs) / await _seconds("on", jobs) for _ in range(ROUNDS)]
            cells.append(sides.with_range(ratios))
        yield name, *cells
