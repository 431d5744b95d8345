"""What a simulated card and a real one have in common."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from benchmarks.worker.rig import Body
from tests.support import fake_queue

FULL_POOL = 131072  # the tokens of cache that a 24 GB card holds beside an 8B model
STREAMED = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}

Turn = dict[str, str]  # a chat message
Seed = int | str
Post = Callable[[str, Body], Awaitable[str]]  # from a route and a body to the whole SSE text


class Failed(Exception):
    """A server has not answered a job in full."""


@dataclass(frozen=True)
class Shape:
    pool: int = FULL_POOL
    period: int = 200  # a token ends its answer with a chance of one in so many, up to twice that length


class Card(Protocol):
    program: Path  # llama-server
    model: Path

    def pool(self, shape: Shape) -> int:
        """The tokens of cache that each server gets."""

    def engine_env(self, shape: Shape) -> dict[str, str]:
        """Variables for llama-server, bare or under the worker."""

    def worker_env(self, shape: Shape) -> dict[str, str]:
        """The settings that hold the worker to the pool."""

    def text(self, seed: Seed, tokens: int) -> str:
        """A prompt of about this length."""

    async def answer(self, post: Post, turns: Sequence[Turn], shape: Shape, seed: Seed) -> str:
        """Ask without saying how long the answer will be, and return the text to add to the history.

        Raises Failed unless each word is right.
        """


def read_stream(sse: str) -> tuple[str, dict[str, Any]]:
    """The text and usage of a stream that has ended well."""
    events = fake_queue.events(sse)
    for event in events:
        if "error" in event:
            raise Failed(str(event["error"]))
    if not (events and events[-1].get("usage")):
        raise Failed(f"The answer has no end: {sse[-200:]}")
    return fake_queue.text(sse), events[-1]["usage"]
