"""Ends the process when a stop takes too long: a handler may block the loop, or ignore its cancellation."""

import contextlib
import faulthandler
import functools
import logging
import math
import os
import threading
import time
from collections.abc import Iterator

log = logging.getLogger("stoker")

LEFTOVERS_S = 5  # for the tasks and threads that a handler has left running

_TICK_S = 0.25
_BACKSTOP_S = 1
_ends_at = math.inf
_is_watched = False
_watcher: threading.Thread | None = None


def move(seconds: float, *, only_closer: bool = False) -> None:
    """Exit in `seconds`, unless this is called again. Outside `watched` it does nothing."""
    global _ends_at
    if _is_watched:
        wanted = time.monotonic() + seconds
        _ends_at = min(wanted, _ends_at) if only_closer else wanted
        # The watcher cannot run while code holds the GIL, as a runaway regular expression does. This can.
        left_s = max(_ends_at - time.monotonic(), 0) + _BACKSTOP_S
        faulthandler.dump_traceback_later(left_s, exit=True, file=_nowhere())


@functools.cache
def _nowhere() -> int:
    return os.open(os.devnull, os.O_WRONLY)  # a log that nobody reads would block the exit


@contextlib.contextmanager
def watched() -> Iterator[None]:
    global _ends_at, _is_watched, _watcher
    if _watcher is None:
        _watcher = threading.Thread(target=_watch, daemon=True)
        _watcher.start()
    _is_watched = True
    try:
        yield
    finally:
        _is_watched = False
        _ends_at = math.inf
        faulthandler.cancel_dump_traceback_later()
        # At exit Python runs this, then waits for threads, and only then runs `atexit`'s functions.
        threading._register_atexit(_python_exits)  # type: ignore[attr-defined]


def _python_exits() -> None:
    global _ends_at
    if any(not one.daemon and one is not threading.main_thread() for one in threading.enumerate()):
        _ends_at = time.monotonic() + LEFTOVERS_S


def _watch() -> None:
    while time.monotonic() < _ends_at:
        time.sleep(_TICK_S)
    log.error("The worker exits without waiting any longer: the handler's code does not stop.")
    os._exit(1)  # the guard process ends the engines
