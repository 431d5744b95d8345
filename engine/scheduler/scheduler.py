"""Carries out the policy's decisions for one engine. No other module changes a sequence's state."""

import asyncio
import bisect
import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from engine.calls.continuing import Demand, PoolFull
from engine.scheduler import policy
from engine.scheduler.budget import Budget
from engine.scheduler.entries import Capacity, Preemption, Priority
from engine.scheduler.pool import PoolState
from engine.scheduler.reading import read_into
from engine.scheduler.run import LOSSES, CutShort, Preempted, Run
from engine.scheduler.sequence import Part, Sequence, State, next_number
from engine.scheduler.suspects import Suspects
from engine.scheduler.turnover import Turnover
from utils import aio
from utils.errors import EngineUnavailable, StokerError
from utils.scope import Scope

log = logging.getLogger("stoker.engine")

_BLAME_WAIT_S = 10  # a stream that cannot go on waits this long to learn whether it is the culprit
_DECIDE_EVERY = 4  # tokens of each running sequence, where their growth can change a decision
_JOB_ENDED = "The job ended while this call to the engine was open."


async def _unknown() -> None:
    return None


class Scheduler:
    """Belongs to one event loop. It starts nothing until it is opened."""

    def __init__(
        self, expected_slots: int = 1, busy_slots: Callable[[], Awaitable[int | None]] = _unknown
    ) -> None:
        """`busy_slots` asks the engine how many slots it is working on."""
        self.slots = 0  # until the engine has said how many it has
        self._expected_slots = expected_slots
        self._busy_slots = busy_slots
        self.pool: PoolState | None = None
        self.failure: StokerError | None = None
        self.recovers = False  # a supervisor restarts a lost engine, so its sequences may wait and run again
        self.suspects = Suspects()
        self.turnover = Turnover()
        self.jobs = 0  # that an entry point has taken for this engine, with or without a sequence yet
        self.preemptions = 0
        self.answered = 0  # sequences that ran to their end
        self._waiting: list[Sequence] = []  # sorted by `policy.order`
        self._running: list[Sequence] = []
        self._lost: list[Sequence] = []
        self._open = asyncio.Event()
        self._loaded: frozenset[str | None] = frozenset([None])  # as in `Capacity`
        self._is_unloading = False  # running sequences must pause
        self._may_join = 0  # as in `Capacity`
        self._undecided_tokens = 0  # written since the last decision
        self._next_decision: asyncio.Handle | None = None

    # What entry points and metrics read

    @property
    def is_open(self) -> bool:
        return self._open.is_set() and not self.failure

    @property
    def is_paused(self) -> bool:
        """Its model is not loaded, or is about to be unloaded. That is no fault, so it stays open."""
        return not self._loaded

    @property
    def waiting_for_adapter(self) -> int:
        """The sequences that wait for their adapter, and so would leave a free slot empty."""
        turn = self._running[0].adapter if self._running else None
        return sum(
            one.on_demand not in self._loaded or (bool(self._running) and one.adapter != turn)
            for one in self._waiting
        )

    @property
    def waiting(self) -> int:
        return len(self._waiting) + len(self._lost)

    @property
    def running(self) -> int:
        """The slots that are in use."""
        return sum(sequence.needs_slot for sequence in self._running)

    @property
    def pool_tokens(self) -> int:
        return self.pool.now.tokens if self.pool else 0

    @property
    def room(self) -> int:
        """How many more jobs could start now; negative if some wait. A job may hold several slots."""
        running = self.running
        taken = max(self.jobs, self.waiting + running)
        if self.pool is None:
            return self.slots - taken
        fitting = max(Budget(self.pool.now, self._running).free, 0) // self.pool.usual_job_tokens
        return min(max(running + fitting, 1), self.slots) - taken

    @property
    def queued_jobs(self) -> int:
        """The jobs beyond one for each slot; negative if there are fewer."""
        return self.jobs - (self.slots or self._expected_slots)

    def add_job(self) -> None:
        self.jobs += 1

    def remove_job(self, job_s: float) -> None:
        self.jobs -= 1
        self.turnover.job_ended(time.monotonic(), job_s)

    async def opened(self) -> None:
        """Wait until the engine takes requests, or raise why it never will."""
        while not self._open.is_set():
            await self._open.wait()
        if self.failure:
            raise _copy_of(self.failure)

    # What the pipeline calls

    def starts_at_once(self, demands: Iterable[Demand]) -> bool:
        """Whether requests of this size would not have to wait. If so, they need not be counted exactly."""
        if self.pool is None:
            return True
        tokens = sum(demand.prompt_tokens for demand in demands)
        is_free = self.is_open and not self._waiting and self.running < self.slots
        return is_free and tokens <= Budget(self.pool.now, self._running).free // 4

    @contextlib.asynccontextmanager
    async def scheduled(self, parts: Iterable[Part]) -> AsyncIterator[list[Sequence]]:
        """A sequence for each part, whose answer arrives in its `buffer`. Leaving the block stops them."""
        sequences = [
            Sequence(part, Priority.ORDINARY if part.needs_slot else Priority.NO_SLOT) for part in parts
        ]
        try:
            for sequence in sequences:
                self._add(sequence)
            yield sequences
        finally:
            await self._stop(*sequences)

    # What the supervisor calls

    def resize(self, slots: int, pool_tokens: int | None = None, cheap_tokens: int | None = None) -> None:
        self.slots = slots
        if pool_tokens is None:
            self.pool = None
        elif self.pool is None or self.pool.now.tokens != pool_tokens:
            self.pool = PoolState(pool_tokens, self._decide_soon, cheap_tokens)
        self._decide()

    def open(self) -> None:
        """The engine is healthy."""
        self._open.set()
        self.settle()

    def hold(self) -> None:
        """Start nothing but trials until `open` or `fail`. Running sequences go on."""
        if not self.failure:
            self._open.clear()

    def reset(self) -> None:
        """Forget a failure, for an engine that is started anew."""
        self.failure = None
        self.hold()

    def fail(self, error: StokerError) -> None:
        """Fail the sequences that wait, and every later one."""
        self.failure = self.failure or error
        self.open()

    @property
    def in_engine(self) -> list[Sequence]:
        """What the engine is working on, or was when they lost touch with it."""
        return [*self._lost, *self._running]

    def engine_lost(self, loss: StokerError) -> list[Sequence]:
        """Stop everything that runs. Returns all that the engine held, oldest first."""
        self.hold()
        held = sorted([*self.suspects.abandoned, *self.in_engine], key=lambda sequence: sequence.run.began)
        self.suspects.abandoned.clear()
        for sequence in held:
            sequence.was_lost = True
        for sequence in list(self._running):
            if not sequence.is_cancelled:
                self._interrupt(sequence)
                self._lose(sequence, EngineUnavailable(loss.message))
        if self.pool and self.recovers:
            self.pool.emptied()
        return held

    @contextlib.asynccontextmanager
    async def trial(self, suspect: Sequence) -> AsyncIterator[Sequence]:
        """Run a suspect's work again, alone, and at no job's cost. Only while the scheduler is on hold."""
        request = dataclasses.replace(suspect.request, scope=Scope())
        sequence = Sequence(Part(request, suspect.work), Priority.TRIAL)
        try:
            self._add(sequence)
            yield sequence
        finally:
            await self._stop(sequence)

    def settle(self) -> None:
        """The supervisor has found out what it could: each lost sequence runs again, or fails."""
        for sequence in list(self._lost):
            self._resume_or_fail(sequence)
        self._decide()

    # Loading is a planned pause

    async def pause(self) -> None:
        """Return once nothing is in the engine. Answers that can go on later pause, and the others end."""
        await self._run_only(frozenset())

    async def keep_only(self, adapters: Iterable[str]) -> None:
        """Run the model and these on-demand adapters. Returns once no other adapter's sequence runs."""
        await self._run_only(frozenset([None, *adapters]))

    def engine_stopped(self) -> None:
        """After `pause`."""
        self.suspects.abandoned.clear()
        if self.pool:
            self.pool.emptied()
        self.open()

    def refuse(self, sequences: Iterable[Sequence], error: StokerError) -> None:
        """Fail those of them that wait, since what they need cannot be loaded."""
        for sequence in sequences:
            if sequence.state is State.WAITING:
                self._end(sequence, _copy_of(error))

    async def _run_only(self, loaded: frozenset[str | None]) -> None:
        def has_settled() -> bool:
            is_in_use = any(sequence.on_demand not in loaded for sequence in self.in_engine)
            return bool(self.failure) or (self.is_open and not is_in_use)

        self._loaded = loaded
        self._is_unloading = True
        try:
            self._decide()
            await aio.until(has_settled)
        finally:
            self._is_unloading = False

    # A sequence's life

    def _add(self, sequence: Sequence) -> None:
        scope = sequence.request.scope
        scope.open_calls[sequence] = functools.partial(self._stop, sequence)
        self._move(sequence, State.WAITING)
        if self.pool and sequence.needs_slot:
            self.pool.arrived(sequence.demand)
        error = EngineUnavailable(_JOB_ENDED) if scope.ended else self.suspects.refusal(sequence.request)
        if error:
            self._end(sequence, error)
        self._decide()

    def _decide(self) -> None:
        """Ask the policy, and carry out what it says."""
        self._undecided_tokens = 0
        self._next_decision = None
        while self.failure and self._waiting:
            self._end(self._waiting[0], _copy_of(self.failure))
        if not (self._waiting or self.pool or self._is_unloading):
            return
        if not self._running:
            self._may_join = policy.TURN_WAVES * self.slots
        pool = self.pool.now if self.pool else None
        capacity = Capacity(self.slots, pool, loaded=self._loaded, may_join=self._may_join)
        if not self.is_open:  # those that run are still kept from overflowing the pool
            capacity = capacity.on_hold()
        # One that is cut short is about to end. Until then its room is neither in use nor free.
        running = [sequence for sequence in self._running if not sequence.is_cut_short]
        waiting = self._waiting if len(running) == len(self._running) else []
        decision = policy.decide(waiting, running, capacity)
        for sequence in decision.start:
            self._start(sequence)
        for sequence in decision.preempt:
            self._preempt(sequence)
        for sequence in decision.rotate:
            self._may_join = 0
            sequence.number = next_number()
            self._preempt(sequence)
        if decision.preempt or decision.rotate:
            self._decide_soon()
        elif self.pool and self._waiting and len(self._running) < self.slots:
            # A sequence waits beside a free slot, perhaps for room that the engine has given up by now.
            self.pool.check_hang_ups(self._has_noticed_hang_ups)

    def _start(self, sequence: Sequence) -> None:
        self._move(sequence, State.RUNNING)
        self._may_join = max(self._may_join - sequence.needs_slot, 0)
        sequence.culprits_before = self.suspects.culprits
        if sequence.task is None:
            sequence.run = Run(self._progressed, functools.partial(self._call_stopped, sequence))
            sequence.task = asyncio.create_task(self._read(sequence))
            sequence.task.add_done_callback(functools.partial(self._work_ended, sequence))
        sequence.generated_before_turn = sequence.generated
        scope = sequence.request.scope
        scope.sent = scope.sent or sequence.run.began

    async def _read(self, sequence: Sequence) -> None:
        # An identical request may have been blocked while this one waited.
        refusal = self.suspects.refusal(sequence.request)
        if refusal:
            raise refusal
        await read_into(sequence.buffer, sequence.work(sequence.run), lambda: bool(self._waiting))
        # Ended here, since `_work_ended` would leave the slot idle for a pass of a busy event loop.
        if sequence.task is asyncio.current_task() and not sequence.is_cancelled:
            sequence.task = None
            self._end(sequence, None)
            self._decide()

    def _progressed(self, in_prefill: bool) -> None:
        """Called for every token. Only a pool, a load or another adapter's wait makes that matter."""
        if not (self.pool or self._is_unloading or self._has_adapter_waiting()):
            return
        self._undecided_tokens += 1
        if in_prefill or self._undecided_tokens >= _DECIDE_EVERY * len(self._running):
            self._decide_soon()  # not now: the decision may end the task that is calling

    def _has_adapter_waiting(self) -> bool:
        return bool(self._waiting and self._running) and self._waiting[0].adapter != self._running[0].adapter

    def _decide_soon(self) -> None:
        if self._next_decision is None:
            self._next_decision = asyncio.get_running_loop().call_soon(self._decide)

    def _preempt(self, sequence: Sequence) -> None:
        if sequence.is_cancelled:
            return
        self.preemptions += 1
        if sequence.preemption is Preemption.ENDS:
            log.warning(
                "The pool is full of answers that cannot pause, so the youngest of them is cut short."
            )
            sequence.is_cut_short = True
            sequence.run.interrupt(CutShort())
        else:
            self._interrupt(sequence)
            self._requeue(sequence)

    def _interrupt(self, sequence: Sequence) -> None:
        """Hang up on the engine. If the answer can go on later, its task waits for that; if not, it ends."""
        if sequence.run.can_continue:
            sequence.run.interrupt(Preempted())
        elif sequence.task:
            sequence.task.cancel()
            sequence.task = None

    def _requeue(self, sequence: Sequence) -> None:
        """It keeps its number, and so comes before all that have arrived since."""
        self._move(sequence, State.NEW)
        if sequence.task is None:
            sequence.begin_again()
        sequence.run.to_prefill = None
        sequence.loss = None
        sequence.was_lost = False
        self._move(sequence, State.WAITING)

    async def _call_stopped(self, sequence: Sequence, cause: Exception) -> None:
        """In the sequence's own task. Returns when its answer may go on."""
        if sequence.is_cancelled or sequence.state is State.DONE:
            raise asyncio.CancelledError  # before Python 3.11, a tripwire may have hidden the cancellation
        if isinstance(cause, StokerError) and sequence.state is State.RUNNING:
            self._lose(sequence, cause)
            self._decide()
        await sequence.is_running.wait()

    def _work_ended(self, sequence: Sequence, task: "asyncio.Task[None]") -> None:
        error = None if task.cancelled() else task.exception()
        if task is not sequence.task:  # the scheduler has ended this task, and has dealt with the sequence
            return
        sequence.task = None
        if sequence.is_cancelled:
            self._abandon(sequence)
        elif isinstance(error, LOSSES):
            self._lose(sequence, error)
        elif isinstance(error, Exception):
            self._end(sequence, error)
        elif task.cancelled() or error:  # the event loop is closing
            self._end(sequence, EngineUnavailable("The worker is shutting down."))
            return
        else:
            self._end(sequence, None)
        self._decide()

    async def _has_noticed_hang_ups(self) -> bool:
        begun = [one for one in self._running if one.needs_slot and one.to_prefill is not None]
        busy = await self._busy_slots()
        return busy is not None and busy <= len(begun)

    # Losing the engine

    def _lose(self, sequence: Sequence, loss: StokerError) -> None:
        sequence.loss = loss
        self._move(sequence, State.LOST)
        if isinstance(loss, PoolFull):
            self._overflowed(loss)
            self._resume_or_fail(sequence)
        elif self._open.is_set() or not self.recovers or sequence.is_trial:
            self._resume_or_fail(sequence)  # there is nothing to find out
        elif not sequence.can_run_again:
            asyncio.get_running_loop().call_later(_BLAME_WAIT_S, self._stop_waiting_for_blame, sequence)

    def _overflowed(self, error: PoolFull) -> None:
        """A server does not say whether its slots share a pool, and may have other clients."""
        if self.pool is None and error.tokens:
            log.warning(
                "The engine's slots share %d tokens of cache, so requests now take turns.", error.tokens
            )
            self.pool = PoolState(error.tokens, self._decide_soon)

    def _stop_waiting_for_blame(self, sequence: Sequence) -> None:
        if sequence.state is State.LOST:
            self._abandon(sequence, self.suspects.refusal(sequence.request) or sequence.loss)

    def _resume_or_fail(self, sequence: Sequence) -> None:
        is_engine_back = isinstance(sequence.loss, PoolFull) or (self.recovers and sequence.was_lost)
        may_go_on = is_engine_back and sequence.can_run_again and self.suspects.allows_rerun(sequence)
        refusal = self.suspects.refusal(sequence.request)
        if may_go_on and not refusal:
            self._requeue(sequence)
        else:
            self._end(sequence, refusal or sequence.loss)

    # Ending

    async def _stop(self, *sequences: Sequence) -> None:
        """Return once none of them holds a slot. Whoever still reads one gets an error."""
        for sequence in sequences:
            if sequence.state is State.DONE or sequence.is_cancelled:
                continue
            sequence.is_cancelled = True
            if sequence.state is State.RUNNING and sequence.task:
                sequence.task.cancel()  # `_work_ended` frees the slot, once the call is closed
            else:
                self._abandon(sequence)
                self._decide_soon()  # others may have been waiting behind it
        for sequence in sequences:
            await sequence.done.wait()

    def _abandon(self, sequence: Sequence, error: StokerError | None = None) -> None:
        if self.recovers:
            self.suspects.note_abandoned(sequence)
        self._end(sequence, error or EngineUnavailable(_JOB_ENDED))

    def _end(self, sequence: Sequence, error: Exception | None) -> None:
        self._move(sequence, State.DONE)
        if sequence.task:  # it was waiting to go on
            sequence.task.cancel()
            sequence.task = None
        if error is None and not sequence.is_trial:
            self.answered += 1
            if self.pool and sequence.needs_slot:
                self.pool.answer_ended(sequence.generated)
        sequence.request.scope.open_calls.pop(sequence, None)
        sequence.buffer.close(error)
        sequence.done.set()
        sequence.charge(is_whole=error is None)

    def _move(self, sequence: Sequence, state: State) -> None:
        if sequence.state is State.RUNNING:
            self._leave_slot(sequence)
        lists = {State.WAITING: self._waiting, State.RUNNING: self._running, State.LOST: self._lost}
        if sequence.state in lists:
            lists[sequence.state].remove(sequence)
        sequence.state = state
        if state is State.WAITING:
            bisect.insort(self._waiting, sequence, key=policy.order)
        elif state in lists:
            lists[state].append(sequence)
        if state is State.RUNNING:
            sequence.is_running.set()

    def _leave_slot(self, sequence: Sequence) -> None:
        sequence.is_running.clear()
        sequence.request.scope.released = time.perf_counter()
        # A request that the engine has refused has left nothing behind.
        run = sequence.run
        if self.pool and sequence.needs_slot and (run.call_usage or run.has_hung_up):
            self.pool.slot_left(sequence.tokens, has_hung_up=run.has_hung_up)


def _copy_of(error: StokerError) -> StokerError:
    """Raising one instance again and again would grow its traceback without end."""
    return type(error)(error.message)
