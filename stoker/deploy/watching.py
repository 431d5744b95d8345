"""Follows an endpoint's workers as they come, change and go, and the log of each."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

from stoker.clients.errors import RequestFailed
from stoker.deploy.api import Api, Json
from utils import aio

POLL_S = 2.0
TAIL_LINES = 60


def described(worker: Json) -> str:
    release = ", on an older release" if worker.get("isStale") else ""
    return f"{worker['id']} is {worker['status'].lower()}{release}"


class Watcher:
    def __init__(
        self,
        api: Api,
        endpoint: Json,
        on_change: Callable[[Json], None],
        on_line: Callable[[str, Json], None],
        earlier: Iterable[Json] = (),
    ) -> None:
        """Of the workers that are known from `earlier`, only what is new is reported."""
        self._api = api
        self._endpoint = endpoint
        self._on_change = on_change
        self._on_line = on_line
        self.workers = {worker["id"]: worker for worker in earlier}
        self._earlier = set(self.workers)
        self._readers: dict[str, asyncio.Task[None]] = {}

    async def look(self) -> None:
        before = self.workers
        self.workers = {worker["id"]: worker for worker in await self._api.workers(self._endpoint)}
        for id, worker in self.workers.items():
            if id not in before or described(before[id]) != described(worker):
                self._on_change(worker)
            self.read_log(id)

    async def run(self) -> None:
        """Until it is cancelled."""
        while True:
            await asyncio.sleep(POLL_S)
            try:
                await self.look()
            except RequestFailed as failure:
                if not failure.is_transient:
                    raise

    def read_log(self, worker: str) -> None:
        if worker not in self._readers or self._readers[worker].done():
            self._readers[worker] = asyncio.create_task(self._read(worker))

    async def aclose(self) -> None:
        await aio.cancel(*self._readers.values())

    async def _read(self, worker: str) -> None:
        """The stream is opened again whenever it breaks. It then repeats the lines of its last moment."""
        start: Json = {"tail": 0 if worker in self._earlier else TAIL_LINES}
        of_last_moment: list[Json] = []
        while True:
            repeats = list(of_last_moment)
            with contextlib.suppress(RequestFailed):
                async with contextlib.aclosing(self._api.log(self._endpoint, worker, start)) as events:
                    async for event in events:
                        if event in repeats:
                            repeats.remove(event)
                            continue
                        if start.get("since") != event.get("ts"):
                            start = {"since": event.get("ts")}
                            of_last_moment = []
                        of_last_moment.append(event)
                        self._on_line(worker, event)
            if worker not in self.workers:
                return
            await asyncio.sleep(POLL_S)
