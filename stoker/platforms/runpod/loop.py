"""The queue loop: takes jobs as slots come free, starts each at once, and drains on the way out."""

import asyncio
import contextlib
import functools
import logging
import time

from engine.scheduler.scheduler import Scheduler
from stoker.jobs import Handler, Job
from stoker.lifecycle import Lifecycle
from stoker.platforms.runpod.delivery import Delivery
from stoker.platforms.runpod.outbox import Outbox
from stoker.platforms.runpod.queue import PollFailed, QueueClient
from stoker.runpod_sdk import Pinged
from utils import aio
from utils.errors import StokerError

log = logging.getLogger("stoker.queue")

_POLL_GRACE_S = 0.7  # for a job that the queue is handing over as intake stops
_POSTS_PER_S = 400
_MOST_POST_SPACING_S = 0.5
_WATCH_EVERY_S = 0.25
_GROUPING_POLL_S = 0.02
_FROZEN_AFTER_S = 3
_STALE_POLL_GRACE_S = 5
_EARLY_STOP_MEMORY_S = 5
_LAST_POSTS_S = 5


class Loop:
    def __init__(self, handler: Handler, queue: QueueClient, life: Lifecycle, pinged: Pinged) -> None:
        self._handler = handler
        self._queue = queue
        self._life = life
        self._pinged = pinged
        self._settings = life.settings
        self._scheduler = life.engines.link().scheduler  # the main engine's
        self._deliveries: dict[asyncio.Task[None], Delivery] = {}
        self._tasks_by_id: dict[str, asyncio.Task[None]] = {}
        self._polls: set[asyncio.Task[None]] = set()
        self._requested: dict[object, int] = {}  # how many jobs each poll that is believed alive may bring
        self._answered: set[object] = set()
        self._backlog = False
        self._down_s = 0.0  # how long the engine has been down, with no poll begun since
        self._early_stops: dict[str, float] = {}
        self._room = asyncio.Event()
        self._thawed = asyncio.Event()

    async def run(self) -> None:
        """Work until the worker is stopped or its engine is lost, then drain."""
        helpers = [asyncio.create_task(self._follow_stops()), asyncio.create_task(self._keep_watch())]
        try:
            await aio.first_of(self._life.stop.wait(), self._life.engines.failed(), self._take_jobs())
            log.info("Stopping: no more jobs are taken.")
            for wait_s in (_POLL_GRACE_S, self._settings.shutdown_timeout):
                if self._polls and wait_s:
                    with contextlib.suppress(TimeoutError):
                        await aio.within(wait_s, asyncio.wait(self._polls))
                self._hang_up(self._polls)
            await self._life.drain(_LAST_POSTS_S)
        finally:
            await aio.cancel(*helpers, *self._polls, *self._deliveries)

    # Intake

    def _wanted(self) -> int:
        """How many jobs a new poll should ask for now."""
        # One poll is enough to wait on. Under a backlog, a freed slot should not wait for it to return.
        if len(self._requested) >= (self._settings.max_polls if self._backlog else 1):
            return 0
        # Jobs that only wait for their uploads hold memory, so a slow queue slows intake in the end.
        unsent_room = 4 * self._life.engines.slots + 32 - len(self._deliveries)
        unsent_room += self._life.engines.intake.awaiting_their_turn
        # A poll may first have to wait for another's end.
        fetch_s = self._queue.round_trip_s * (1 + 1 / self._settings.max_polls)
        # Polls can stay open until the worker is idle, so they never ask for more than could then start.
        room = self._life.engines.intake.room(fetch_s)
        return min(room, unsent_room) - sum(self._requested.values())

    async def _take_jobs(self) -> None:
        while True:
            try:
                await self._scheduler.opened()
            except StokerError:
                return
            count = self._wanted()
            if count > 0:
                self._down_s = 0  # the scheduler may open and be held again between two looks at it
                poll = asyncio.create_task(self._poll(count))
                self._polls.add(poll)
                self._requested[poll] = count
                poll.add_done_callback(self._poll_ended)
            self._room.clear()
            if self._deliveries and self._life.engines.intake.groups_jobs:
                # A job that turns out to wait for another model or adapter gives its room back, unannounced.
                await aio.first_of(self._room.wait(), asyncio.sleep(_GROUPING_POLL_S))
            else:
                await self._room.wait()

    async def _poll(self, count: int) -> None:
        began = time.monotonic()
        poll = asyncio.current_task()
        try:
            busy = bool(self._deliveries)
            jobs = await self._queue.take(count, busy=busy, on_reply=lambda: self._answered.add(poll))
            self._backlog = len(jobs) >= count
            for job in jobs:
                self._begin(Job(job, self._life.engines))
            if not jobs:  # do not spin on a queue that answers at once
                await asyncio.sleep(0.05 - (time.monotonic() - began))
        except PollFailed as error:
            self._backlog = False
            log.warning("Asking the queue for jobs failed (%s).", error)
            await asyncio.sleep(error.pause_s)

    def _poll_ended(self, poll: "asyncio.Task[None]") -> None:
        self._polls.discard(poll)
        self._answered.discard(poll)
        self._requested.pop(poll, None)
        self._room.set()

    def _hang_up(self, polls: "set[asyncio.Task[None]]") -> None:
        """Cancel those of the polls that are not yet reading a job."""
        for poll in polls - self._answered:
            poll.cancel()

    def _begin(self, job: Job) -> None:
        job_id = job.id
        if self._early_stops.pop(job_id, 0) > time.monotonic():
            log.info("job %s cancelled before it started", job_id)
            return
        earlier = self._tasks_by_id.get(job_id)
        if earlier and not self._deliveries[earlier].ending:
            log.warning("job %s was handed over again while it runs here, and runs once.", job_id)
            return
        scheduler = self._life.engines.link(job.shape.route, job.shape.model).scheduler
        scheduler.add_job()
        finished = functools.partial(self._handler_finished, scheduler, time.monotonic())
        outbox = Outbox(self._handler, job, finished)
        delivery = Delivery(self._queue, outbox, self._post_spacing_s, self._is_ending)
        task = self._tasks_by_id[job_id] = asyncio.create_task(delivery.run())
        self._life.hold(job.scope, job.shape.route)
        self._deliveries[task] = delivery
        self._pinged.add(job_id)
        task.add_done_callback(lambda _: self._ended(job, task))

    def _is_ending(self) -> bool:
        return self._life.stop.is_set() or self._life.engines.failure is not None

    def _post_spacing_s(self) -> float:
        """A post costs as much CPU as several tokens, so the streams share a budget of them."""
        return min(self._scheduler.jobs / _POSTS_PER_S, _MOST_POST_SPACING_S)

    def _handler_finished(self, scheduler: Scheduler, began: float) -> None:
        scheduler.remove_job(time.monotonic() - began)
        self._room.set()

    def _ended(self, job: Job, task: "asyncio.Task[None]") -> None:
        del self._deliveries[task]
        error = None if task.cancelled() else task.exception()
        if error:
            log.error("job %s was lost to a fault in Stoker.", job.id, exc_info=error)
            job.end(error)
        job.abandon()  # a task that is cancelled before its first step never reaches its own clean-up
        self._life.release(job.scope)
        if self._tasks_by_id.get(job.id) is task:
            del self._tasks_by_id[job.id]
            self._pinged.remove(job.id)
        self._room.set()

    # Signals from outside

    async def _follow_stops(self) -> None:
        while True:
            try:
                await aio.first_of(self._poll_stops(), self._thawed.wait())
            except Exception:  # if this loop ended, cancelled jobs would run on, on the meter
                log.exception("Following the queue's stop signals failed, and goes on.")
                await asyncio.sleep(1)

    async def _poll_stops(self) -> None:
        began = time.monotonic()
        try:
            ids = await self._queue.stops()
        except PollFailed as error:
            log.debug("Asking the queue for stop signals failed (%s).", error)
            await asyncio.sleep(error.pause_s)
            return
        now = time.monotonic()
        self._early_stops = {job_id: until for job_id, until in self._early_stops.items() if until > now}
        for job_id in ids:
            task = self._tasks_by_id.pop(job_id, None)
            if task:
                self._pinged.remove(job_id)
                task.cancel()
            else:  # the signal may have overtaken the reply that brings its job
                self._early_stops[job_id] = now + _EARLY_STOP_MEMORY_S
        if not ids:
            await asyncio.sleep(0.5 - (now - began))

    async def _keep_watch(self) -> None:
        """Polls for what sends no signal: a freeze, an engine that stays down, slots freed within a job."""
        while True:
            before = time.time()  # the monotonic clock may stand still through a freeze
            await asyncio.sleep(_WATCH_EVERY_S)
            gap_s = time.time() - before
            if gap_s > _FROZEN_AFTER_S:
                self._thaw(gap_s)
            self._down_s = 0 if self._scheduler.is_open else self._down_s + _WATCH_EVERY_S
            if self._down_s > _POLL_GRACE_S + _WATCH_EVERY_S:
                self._hang_up(self._polls)
            self._room.set()

    def _thaw(self, frozen_s: float) -> None:
        """After FlashBoot's freeze, open polls are likely dead. They get a while, in case one has a job."""
        log.info("Resumed after %.0f s; connecting to the queue again.", frozen_s)
        self._queue.reconnect()
        asyncio.get_running_loop().call_later(_STALE_POLL_GRACE_S, self._hang_up, set(self._polls))
        self._requested.clear()
        self._thawed.set()
        self._thawed.clear()
