"""`--reload`: noticing that the project was edited, and running a server anew each time."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from stoker import lifecycle
from utils import aio, reaper
from utils.settings import project_file

log = logging.getLogger("stoker.dev")

# Other files may be written by the handler or a client, which would reload it without end.
_WATCHED_ENDINGS = (".py", ".jinja", project_file.NAME, ".env")


async def edits(handler_file: Path | None) -> AsyncIterator[None]:
    """Yields after each edit in the working directory, or in the handler's."""
    import watchfiles

    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    is_of_interest = watchfiles.DefaultFilter()

    def is_watched(change: watchfiles.Change, path: str) -> bool:
        return path.endswith(_WATCHED_ENDINGS) and is_of_interest(change, path)

    folders = {Path.cwd(), *([handler_file.resolve().parent] if handler_file else [])}
    async for changes in watchfiles.awatch(*folders, watch_filter=is_watched, ignore_permission_denied=True):
        names = sorted({Path(path).name for _, path in changes})
        log.info("Reloading after an edit of %s. Running jobs finish first.", ", ".join(names[:3]))
        yield


async def keep_current(command: Sequence[str], handler_file: Path | None) -> None:
    """Run the command until a signal comes, and anew after each edit."""
    stop = asyncio.Event()
    edited = asyncio.Event()
    for number in lifecycle.stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async def watch() -> None:
        async for _ in edits(handler_file):
            edited.set()

    async def run_each_version() -> None:
        while True:
            edited.clear()
            process = await asyncio.create_subprocess_exec(*command, start_new_session=True)
            unwatch = reaper.watch(process.pid)
            try:
                await aio.first_of(process.wait(), edited.wait())
                if not edited.is_set():
                    log.warning("The server %s. Waiting for an edit.", reaper.ending(process.returncode or 0))
                    await edited.wait()
            finally:
                if process.returncode is None:
                    process.send_signal(signal.SIGTERM)
                await process.wait()  # it gives its jobs SHUTDOWN_TIMEOUT
                unwatch()

    await aio.first_of(watch(), run_each_version(), stop.wait())
