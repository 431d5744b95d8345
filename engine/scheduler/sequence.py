"""One generation, or one other call to the engine, from its arrival to its end."""

import asyncio
import contextlib
import enum
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from engine.calls.client import END
from engine.calls.request import Request
from engine.scheduler.buffer import Buffer
from engine.scheduler.policy import Priority
from utils.errors import StokerError
from utils.sse import Events

_PROMPT_IN_MESSAGES = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class State(enum.Enum):
    NEW = enum.auto()
    WAITING = enum.auto()
    RUNNING = enum.auto()
    PAUSED = enum.auto()  # it has lost touch with the engine, and the supervisor is finding out why
    DONE = enum.auto()


@dataclass(eq=False)
class Run:
    """One stay of a sequence in the engine. The sequence's work reports its progress here."""

    began: float = field(default_factory=time.perf_counter)
    is_streamed: bool = False  # a reply in one piece shows no progress until it ends
    tokens: int = 0  # events that the engine has sent; each holds about one token
    first_token: float | None = None
    last_token: float | None = None
    usage: Any = None  # the engine's own counts, once it has given them

    async def follow(self, events: Events) -> Events:
        """Every streamed call passes here, below the steps that span an answer."""
        self.is_streamed = True
        async with contextlib.aclosing(events):
            async for event in events:
                if event is not END:
                    self.tokens += 1
                    self.last_token = time.perf_counter()
                    if self.first_token is None:
                        self.first_token = self.last_token
                yield event


# Makes a sequence's calls to the engine, and yields its answer. After a crash it is called again.
Work = Callable[[Run], Events]


@dataclass(eq=False)
class Sequence:
    """Only the scheduler changes one."""

    request: Request
    work: Work
    priority: Priority
    needs_slot: bool
    number: int = field(default_factory=itertools.count().__next__)
    state: State = State.NEW
    buffer: Buffer = field(default_factory=Buffer)
    done: asyncio.Event = field(default_factory=asyncio.Event)
    run: Run = field(default_factory=Run)  # the present one, or the last
    task: "asyncio.Task[None] | None" = None  # does the work while the sequence runs
    is_cancelled: bool = False  # its caller has left

    loss: StokerError | None = None  # why it was paused
    was_lost: bool = False  # the engine is being restarted under it
    culprits_before: int = 0  # how many had been found when its run began
    reruns: int = 0
    unexplained_reruns: int = 0  # those after a loss for which no culprit was found

    def charge(self) -> None:
        """Add the last run to its job's counts. Without the engine's usage, events are the best estimate."""
        request = self.request
        run = self.run
        usage = run.usage if isinstance(run.usage, dict) else {}
        counts = {name: count for name, count in usage.items() if isinstance(count, int)}
        prompt = counts.get("prompt_tokens") or sum(counts.get(name, 0) for name in _PROMPT_IN_MESSAGES)
        completion = counts.get("completion_tokens", counts.get("output_tokens"))
        if completion is None:
            completion = run.tokens
            request.scope.estimated |= run.tokens > 0
        request.scope.count(request.counted_model, 0 if request.repeats_prompt else prompt, completion)
        if run.first_token is not None:
            request.scope.first_token = min(run.first_token, request.scope.first_token or run.first_token)
