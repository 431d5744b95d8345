"""Carries out the policy's decisions for one engine. No other module changes a sequence's state."""

import asyncio
import bisect
import collections
import contextlib
import dataclasses
import functools
import time
from collections.abc import AsyncIterator, Iterable

from engine.calls.request import Request
from engine.scheduler import policy
from engine.scheduler.blocklist import Blocklist
from engine.scheduler.buffer import MAX_BYTES
from engine.scheduler.policy import Capacity, Priority
from engine.scheduler.sequence import Run, Sequence, State, Work
from engine.scheduler.turnover import Turnover
from utils import aio
from utils.errors import EngineTimeout, EngineUnavailable, StokerError, TooLarge
from utils.scope import Scope

MOST_RERUNS = 64
MOST_UNEXPLAINED_RERUNS = 2  # the request itself may be the cause, and each loss costs a restart

_MOST_ABANDONED = 64
_STUCK_AFTER_S = 1
_BLAME_WAIT_S = 10  # a stream that cannot run again waits this long to learn whether it is the culprit
_READER_WAIT_S = 5  # for the reader of a full buffer, while other sequences need the slot
_JOB_ENDED = "The job ended while this call to the engine was open."


class Scheduler:
    """Belongs to one event loop. It starts nothing until it is opened."""

    def __init__(self, expected_slots: int = 1) -> None:
        self.slots = 0  # until the engine has said how many it has
        self._expected_slots = expected_slots
        self.failure: StokerError | None = None
        self.recovers = False  # a supervisor restarts a lost engine, so its sequences may wait and run again
        self.blocklist = Blocklist()
        self.turnover = Turnover()
        self.jobs = 0  # that an entry point has taken for this engine, with or without a sequence yet
        self.answered = 0  # sequences that ran to their end
        # Their callers left while they showed no progress, so the engine may still be stuck on them.
        self.abandoned: collections.deque[Sequence] = collections.deque(maxlen=_MOST_ABANDONED)
        self._waiting: list[Sequence] = []  # sorted by `policy.order`
        self._running: list[Sequence] = []
        self._paused: list[Sequence] = []
        self._open = asyncio.Event()

    # What entry points and metrics read

    @property
    def is_open(self) -> bool:
        return self._open.is_set() and not self.failure

    @property
    def waiting(self) -> int:
        return len(self._waiting) + len(self._paused)

    @property
    def running(self) -> int:
        """The slots that are in use."""
        return sum(sequence.needs_slot for sequence in self._running)

    @property
    def room(self) -> int:
        """How many more jobs could start now; negative if some wait. A job may hold several slots."""
        return self.slots - max(self.jobs, self.waiting + self.running)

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

    @contextlib.asynccontextmanager
    async def scheduled(
        self, parts: Iterable[tuple[Request, Work]], *, needs_slot: bool = True
    ) -> AsyncIterator[list[Sequence]]:
        """A sequence for each part, whose answer arrives in its `buffer`. Leaving the block stops them."""
        priority = Priority.NEW if needs_slot else Priority.NO_SLOT
        sequences = [Sequence(request, work, priority, needs_slot) for request, work in parts]
        try:
            for sequence in sequences:
                self._add(sequence)
            yield sequences
        finally:
            await self._stop(*sequences)

    # What the supervisor calls

    def resize(self, slots: int) -> None:
        self.slots = slots
        self._start_next()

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
        return [*self._paused, *self._running]

    def engine_lost(self, loss: StokerError) -> list[Sequence]:
        """Pause everything that runs. Returns all that the engine held, oldest first."""
        self.hold()
        held = sorted([*self.abandoned, *self.in_engine], key=lambda sequence: sequence.run.began)
        self.abandoned.clear()
        for sequence in held:
            sequence.was_lost = True
        for sequence in self._running:
            sequence.loss = EngineUnavailable(loss.message)
            _interrupt(sequence)
        return held

    @contextlib.asynccontextmanager
    async def trial(self, suspect: Sequence) -> AsyncIterator[Sequence]:
        """Run a suspect's work again, alone, and at no job's cost. Only while the scheduler is on hold."""
        request = dataclasses.replace(suspect.request, scope=Scope())
        sequence = Sequence(request, suspect.work, Priority.TRIAL, needs_slot=True)
        try:
            self._add(sequence)
            yield sequence
        finally:
            await self._stop(sequence)

    def forget(self, cleared: Iterable[Sequence]) -> None:
        """The engine has made progress since these were abandoned, so it is not stuck on them."""
        for sequence in cleared:
            if sequence in self.abandoned:
                self.abandoned.remove(sequence)

    def settle(self) -> None:
        """The supervisor has found out what it could: each paused sequence runs again, or fails."""
        for sequence in list(self._paused):
            self._resume_or_fail(sequence)
        self._start_next()

    # A sequence's life

    def _add(self, sequence: Sequence) -> None:
        scope = sequence.request.scope
        scope.open_calls[sequence] = functools.partial(self._stop, sequence)
        self._move(sequence, State.WAITING)
        error = EngineUnavailable(_JOB_ENDED) if scope.ended else self.blocklist.refusal(sequence.request)
        if error:
            self._end(sequence, error)
        self._start_next()

    def _start_next(self) -> None:
        while self.failure and self._waiting:
            self._end(self._waiting[0], _copy_of(self.failure))
        if self._waiting:
            capacity = Capacity(self.slots) if self.is_open else policy.ONE_TRIAL
            for sequence in policy.to_start(self._waiting, self._running, capacity):
                self._start(sequence)

    def _start(self, sequence: Sequence) -> None:
        self._move(sequence, State.RUNNING)
        sequence.run = Run()
        sequence.culprits_before = self.blocklist.culprits
        scope = sequence.request.scope
        scope.sent = scope.sent or sequence.run.began
        sequence.task = asyncio.create_task(self._read(sequence))
        sequence.task.add_done_callback(functools.partial(self._run_ended, sequence))

    async def _read(self, sequence: Sequence) -> None:
        """Read the answer as fast as the engine writes it."""
        # An identical request may have been blocked while this one waited.
        refusal = self.blocklist.refusal(sequence.request)
        if refusal:
            raise refusal
        buffer = sequence.buffer
        async with contextlib.aclosing(sequence.work(sequence.run)) as events:
            async for event in events:
                buffer.put(event)
                if buffer.is_behind:
                    await asyncio.sleep(0)  # a reader that keeps up takes the events now
                    buffer.compress()
                    await self._wait_for_room(sequence)

    async def _wait_for_room(self, sequence: Sequence) -> None:
        while sequence.buffer.is_full:
            try:
                await aio.within(_READER_WAIT_S, sequence.buffer.page_taken())
            except TimeoutError:
                if self._waiting:
                    raise TooLarge(
                        f"The answer was not read, and has passed the {MAX_BYTES // 10**6} MB that are kept "
                        "for it. Its slot was needed for another request."
                    ) from None

    def _run_ended(self, sequence: Sequence, task: "asyncio.Task[None]") -> None:
        """The one way out of RUNNING."""
        sequence.task = None
        sequence.request.scope.released = time.perf_counter()
        error = sequence.loss if task.cancelled() else task.exception()
        if sequence.is_cancelled:
            self._abandon(sequence)
        elif isinstance(error, EngineUnavailable | EngineTimeout):
            self._pause(sequence, error)
        elif isinstance(error, Exception):
            self._end(sequence, error)
        elif task.cancelled() or error:  # the event loop is closing
            self._end(sequence, EngineUnavailable("The worker is shutting down."))
            return
        else:
            self.answered += sequence.priority is not Priority.TRIAL
            self._end(sequence, None)
        self._start_next()

    def _pause(self, sequence: Sequence, loss: StokerError) -> None:
        sequence.loss = loss
        self._move(sequence, State.PAUSED)
        if self._open.is_set() or not self.recovers or sequence.priority is Priority.TRIAL:
            self._resume_or_fail(sequence)  # there is nothing to find out
        elif sequence.buffer.was_read:
            asyncio.get_running_loop().call_later(_BLAME_WAIT_S, self._fail_unblamed, sequence)

    def _fail_unblamed(self, sequence: Sequence) -> None:
        if sequence.state is State.PAUSED:
            self._remember_as_suspect(sequence)
            self._end(sequence, self.blocklist.refusal(sequence.request) or sequence.loss)

    def _resume_or_fail(self, sequence: Sequence) -> None:
        sequence.reruns += 1
        sequence.unexplained_reruns += sequence.culprits_before == self.blocklist.culprits
        may_run_again = (
            self.recovers
            and sequence.was_lost
            and not sequence.buffer.was_read
            and sequence.priority is not Priority.TRIAL
            and sequence.reruns <= MOST_RERUNS
            and sequence.unexplained_reruns <= MOST_UNEXPLAINED_RERUNS
        )
        refusal = self.blocklist.refusal(sequence.request)
        if refusal or not may_run_again:
            self._end(sequence, refusal or sequence.loss)
            return
        sequence.buffer.clear()
        sequence.run = Run()  # the job is not charged for what was lost
        sequence.loss = None
        sequence.was_lost = False
        sequence.priority = min(sequence.priority, Priority.RESUMED)
        self._move(sequence, State.WAITING)

    async def _stop(self, *sequences: Sequence) -> None:
        """Return once none of them holds a slot. Whoever still reads one gets an error."""
        for sequence in sequences:
            if sequence.state is State.DONE or sequence.is_cancelled:
                continue
            sequence.is_cancelled = True
            if sequence.state is State.RUNNING:
                _interrupt(sequence)
            else:
                self._abandon(sequence)
        for sequence in sequences:
            await sequence.done.wait()

    def _abandon(self, sequence: Sequence) -> None:
        last_token = sequence.run.last_token
        was_stuck = last_token is None or time.perf_counter() - last_token > _STUCK_AFTER_S
        if sequence.state is State.PAUSED or (sequence.state is State.RUNNING and was_stuck):
            self._remember_as_suspect(sequence)
        self._end(sequence, EngineUnavailable(_JOB_ENDED))

    def _remember_as_suspect(self, sequence: Sequence) -> None:
        is_listed_already = sequence.was_lost or sequence.priority is Priority.TRIAL
        if self.recovers and not is_listed_already:
            self.abandoned.append(sequence)

    def _end(self, sequence: Sequence, error: Exception | None) -> None:
        self._move(sequence, State.DONE)
        sequence.request.scope.open_calls.pop(sequence, None)
        sequence.buffer.close(error)
        sequence.done.set()
        sequence.charge()

    def _move(self, sequence: Sequence, state: State) -> None:
        lists = {State.WAITING: self._waiting, State.RUNNING: self._running, State.PAUSED: self._paused}
        if sequence.state in lists:
            lists[sequence.state].remove(sequence)
        sequence.state = state
        if state is State.WAITING:
            bisect.insort(self._waiting, sequence, key=policy.order)
        elif state is not State.DONE:
            lists[state].append(sequence)


def _interrupt(sequence: Sequence) -> None:
    assert sequence.task
    sequence.task.cancel()


def _copy_of(error: StokerError) -> StokerError:
    """Raising one instance again and again would grow its traceback without end."""
    return type(error)(error.message)
