"""The child's side of task_runner.py, and what its tasks share: locks and progress."""

import contextlib
import errno
import importlib
import json
import logging
import math
import os
import select
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from engine.models.progress import size
from engine.models.task_runner import MARK, kind_of, log
from utils.errors import ConfigError, HostError, StartupError
from utils.settings.environ import lenient_environment

LOCK_TIMEOUT_S = 3600
SDK_MIN_DISK_PERCENT = 10.0  # the default of RUNPOD_MIN_DISK_PERCENT

_sending = threading.Lock()


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    log.addHandler(_ToParent())
    log.setLevel(logging.DEBUG)
    log.propagate = False
    module, _, name = request["function"].partition(":")
    try:
        _send(result=getattr(importlib.import_module(module), name)(**request["arguments"]))
    except StartupError as error:
        _send(error=error.message, kind=kind_of(error))
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = "Free some space, or set STOKER_CACHE to a larger disk" if full else "Check STOKER_CACHE"
        _send(error=f"Cannot {request['purpose']}: {error}. {advice}.", kind=HostError.__name__)
    os._exit(0)  # rattler's threads can crash an interpreter that shuts down in order


class Meter:
    """Counts bytes, from any thread, for the parent's display."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self._label = label
        self._total = total
        self._done = done
        self._sent_at = 0.0
        self._lock = threading.Lock()
        self.add(0)

    def add(self, count: int) -> None:
        with self._lock:
            self._done += count
            now = time.monotonic()
            if now - self._sent_at >= 0.1:
                self._sent_at = now
                _send(progress=[self._label, self._done, self._total])


@contextlib.contextmanager
def locked(path: Path, purpose: str) -> Iterator[None]:
    """Hold a lock that the system frees if this process dies. `purpose` completes "waiting for it to"."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another process to %s", purpose)
        try:
            lock.acquire(timeout=LOCK_TIMEOUT_S)
        except Timeout:
            raise HostError(f"Another process has held {path} for {LOCK_TIMEOUT_S} s. Stop it.") from None
    try:
        yield
    finally:
        lock.release()


def require_space(folder: Path, needed: int, purpose: str) -> None:
    """Refuse to write `needed` bytes that do not fit, or after which RunPod's SDK would end the worker."""
    usage = shutil.disk_usage(folder)
    if not usage.total:  # some network file systems report no size at all
        return
    percent = _percent_to_keep_free(folder)
    if percent and usage.free - needed < usage.total * percent / 100:
        # Every worker of an endpoint gets a container disk of the same size.
        enough_gb = math.ceil((usage.total - usage.free + needed) / (1 - percent / 100) / 1e9)
        raise ConfigError(
            f"Cannot {purpose}: it needs {size(needed)}, the container disk has {size(usage.free)} free of "
            f"{size(usage.total)}, and RunPod's fitness check stops a worker with under {percent:g}% free "
            f"(RUNPOD_MIN_DISK_PERCENT). Raise the container disk to {enough_gb} GB or more, or put "
            "STOKER_CACHE on a network volume."
        )
    if usage.free < needed:
        raise HostError(
            f"Cannot {purpose}: it needs {size(needed)}, and the disk of {folder} has {size(usage.free)} "
            "free. Free some space, or set STOKER_CACHE to a larger disk."
        )


def _percent_to_keep_free(folder: Path) -> float:
    """What the SDK's fitness check demands of the disk of `folder`. Only queue workers check, and only /."""
    env = lenient_environment()
    load_balanced = env.get("ENDPOINT_TYPE", "").lower().startswith("l")  # it has several spellings
    on_queue = bool(env.get("RUNPOD_WEBHOOK_GET_JOB")) and not load_balanced
    skipped = os.environ.get("RUNPOD_SKIP_AUTO_SYSTEM_CHECKS", "").lower() == "true"
    if not on_queue or skipped or folder.stat().st_dev != os.stat("/").st_dev:
        return 0
    try:
        percent = float(env.get("RUNPOD_MIN_DISK_PERCENT", SDK_MIN_DISK_PERCENT))
    except ValueError:  # the SDK cannot read it either
        return 0
    return percent if 0 < percent < 100 else 0


class _ToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _send(log=record.getMessage(), level=record.levelno)


def _send(**message: Any) -> None:
    with _sending:
        sys.stdout.buffer.write(f"{MARK}{json.dumps(message)}\n".encode())
        sys.stdout.buffer.flush()


def _exit_with_parent(parent: int) -> None:
    """The parent's death closes stdin, unless a process that it forked still holds the pipe."""
    while os.getppid() == parent and not select.select([0], [], [], 0.5)[0]:
        pass
    os._exit(1)
