"""One generation, or one other call to the engine, from its arrival to its end."""

import asyncio
import enum
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from engine.calls.continuing import Demand
from engine.calls.request import Request
from engine.scheduler.buffer import Buffer
from engine.scheduler.entries import Preemption, Priority
from engine.scheduler.run import Run
from utils.errors import StokerError
from utils.sse import Events

_PROMPT_IN_MESSAGES = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")

next_number = itertools.count().__next__

# Makes a sequence's calls to the engine, and yields its answer. If that must begin again, so does this.
Work = Callable[[Run], Events]


class Part(NamedTuple):
    """What the pipeline gives the scheduler for one sequence."""

    request: Request
    work: Work
    demand: Demand = Demand()
    needs_slot: bool = True
    caller_streams: bool = False  # its events reach the caller before its end


class State(enum.Enum):
    NEW = enum.auto()
    WAITING = enum.auto()  # for its first turn, or for another after it gave way
    RUNNING = enum.auto()
    LOST = enum.auto()  # it has lost touch with the engine, and the supervisor is finding out why
    DONE = enum.auto()


class Sequence:
    """Only the scheduler changes one. The policy sees it as an `Entry`."""

    def __init__(self, part: Part, priority: Priority) -> None:
        self.request = part.request
        self.work = part.work
        self.demand = part.demand
        self.needs_slot = part.needs_slot
        self.adapter: Hashable = part.demand.adapter
        self.on_demand = part.request.adapter
        self.may_be_cut_short = part.caller_streams and not part.demand.is_continuable
        self.priority = priority
        self.number = next_number()
        self.state = State.NEW
        self.buffer = Buffer()
        self.run = Run()  # the present one, or the last
        self.task: asyncio.Task[None] | None = None  # does the work, and lives on through a pause
        self.is_running = asyncio.Event()
        self.done = asyncio.Event()
        self.is_cancelled = False  # its caller has left
        self.is_cut_short = False
        self.generated_before_turn = 0
        self.dropped = 0

        self.loss: StokerError | None = None  # why it is in the state LOST
        self.was_lost = False  # the engine is being restarted under it
        self.culprits_before = 0  # how many had been found when its turn began
        self.reruns = 0
        self.unexplained_reruns = 0  # those in a row with no progress, and with no culprit found

    @property
    def is_trial(self) -> bool:
        return self.priority is Priority.TRIAL

    @property
    def can_run_again(self) -> bool:
        """After a loss: from where it was, if its task still waits for that; or else from its start."""
        return not self.is_trial and (self.task is not None or not self.buffer.was_read)

    def begin_again(self) -> None:
        """The job is not charged for what is dropped."""
        if self.run.call_usage:
            self.demand = self.demand._replace(prompt_tokens=self.run.call_usage["prompt_tokens"])
        self.dropped = max(self.dropped, self.generated)
        self.buffer.clear()
        self.run = Run()

    @property
    def preemption(self) -> Preemption:
        if self.run.can_continue:
            return Preemption.CONTINUES
        return Preemption.ENDS if self.buffer.was_read else Preemption.RESTARTS

    @property
    def tokens(self) -> int:
        usage = self.run.call_usage
        return (usage["prompt_tokens"] if usage else self.demand.prompt_tokens) + self.generated

    @property
    def generated(self) -> int:
        usage = self.run.call_usage
        if usage:
            return usage["completion_tokens"]
        limit = self.demand.limit
        return self.run.events if limit is None else min(self.run.events, limit)

    @property
    def generated_this_turn(self) -> int:
        return self.generated - self.generated_before_turn

    @property
    def room_left(self) -> int | None:
        return None if self.demand.limit is None else max(self.demand.limit - self.generated, 0)

    @property
    def to_prefill(self) -> int | None:
        return self.run.to_prefill

    def charge(self, *, is_whole: bool) -> None:
        """Add the last run to its job's counts. Without the engine's usage, events are the best estimate."""
        request = self.request
        run = self.run
        prompt, completion = _counts(run.usage)
        if not is_whole and run.call_usage:  # the steps above the call may have held its last events back
            prompt = prompt or run.call_usage["prompt_tokens"]
            completion = max(completion or 0, run.call_usage["completion_tokens"])
        if completion is None:
            completion = run.events
            request.scope.estimated |= run.events > 0
        request.scope.count(request.counted_model, 0 if request.repeats_prompt else prompt, completion)
        if run.first_token is not None:
            request.scope.first_token = min(run.first_token, request.scope.first_token or run.first_token)


def _counts(usage: Any) -> tuple[int, int | None]:
    """The tokens of the prompt and of the answer, from the usage of any of the APIs."""
    given = usage if isinstance(usage, dict) else {}
    counts = {name: count for name, count in given.items() if isinstance(count, int)}
    prompt = counts.get("prompt_tokens") or sum(counts.get(name, 0) for name in _PROMPT_IN_MESSAGES)
    return prompt, counts.get("completion_tokens", counts.get("output_tokens"))
