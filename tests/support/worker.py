"""Child processes for tests: any program, a real llama-server, and a worker on a fake queue."""

import asyncio
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

from tests.support import models
from tests.support.fake_queue import FakeQueue
from tests.support.net import free_port, serve, until
from utils import reaper

ROOT = Path(__file__).resolve().parents[2]
HANDLER = [sys.executable, str(ROOT / "handler.py")]
STOKER = [sys.executable, "-m", "stoker"]
FAKE_ENGINE = shlex.join([sys.executable, str(ROOT / "tests/support/fake_engine.py")])


class Child:
    """A program in a session of its own, with stdout and stderr in one log. Leaving `with` ends it."""

    def __init__(self, command, env=None, cwd=None):
        """`env` is added to this process's environment; a value of None removes a variable."""
        merged = {**os.environ, **(env or {})}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed in __exit__
        self.process = subprocess.Popen(
            command,
            env={name: str(value) for name, value in merged.items() if value is not None},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        self.pid = self.process.pid
        self._release = reaper.watch(self.pid)  # for a test run that is itself killed

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()
        self._release()
        self._log.close()

    def log(self):
        fd = self._log.fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    async def until(self, condition, timeout=120):
        """Wait for a condition, failing with the log if the program ends or time runs out first."""
        await until(lambda: condition() or self.process.poll() is not None, timeout, self.log)
        assert condition(), f"exited with code {self.process.returncode}\n{self.log()}"

    async def exited(self, timeout=120):
        await until(lambda: self.process.poll() is not None, timeout, self.log)
        return self.process.returncode


async def run(command, env=None, stdin=None):
    """Run a program to its end, while this loop's servers keep answering."""
    merged = {name: str(value) for name, value in {**os.environ, **(env or {})}.items()}
    options = {
        "env": merged,
        "input": stdin or "",
        "capture_output": True,
        "encoding": "utf-8",
        "timeout": 240,
    }
    return await asyncio.to_thread(subprocess.run, command, **options)


def alive(processes):
    """Those of the psutil processes that still run."""

    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return [process for process in processes if runs(process)]


@contextlib.contextmanager
def engine_process(*command):
    """Run a program that takes --port, and yield its base URL once /health answers."""
    port = free_port()
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 120
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with Child([str(word) for word in (*command, "--port", port)]) as child:
        while True:
            with contextlib.suppress(OSError), direct.open(f"{url}/health", timeout=5):
                break
            assert child.process.poll() is None and time.monotonic() < deadline, child.log()
            time.sleep(0.01)
        yield url


def llama_cpp(*flags, slots=2, context=1024):
    """A real llama-server on the demo model."""
    model = ("-m", models.demo_gguf(), "--alias", "smol", "--jinja")
    return engine_process(models.llama_server(), *model, "-np", slots, "-c", slots * context, *flags)


def paced_engine(slots, ttft_s, gap_s, load_s=0):
    """The fake engine, in a process of its own."""
    pace = ("--ttft", ttft_s, "--gap", gap_s, "--load", load_s)
    return engine_process(*shlex.split(FAKE_ENGINE), "-np", slots, *pace)


@contextlib.asynccontextmanager
async def queue_worker(env=None, *, command=HANDLER, queue=None, wait=True):
    """Run a worker against a fake queue. Yields the child, with `.queue`, once it polls (if `wait`)."""
    queue = queue or FakeQueue()
    async with serve(queue.routes()) as url:
        with Child(command, {**queue.worker_env(url), **(env or {})}) as child:
            child.queue = queue

            async def run(job_input, timeout=120):
                job = queue.put(job_input)
                await child.until(lambda: job.results, timeout)
                return job

            child.run = run
            if wait:
                await child.until(lambda: queue.polls)
            yield child
            assert not queue.breaches, queue.breaches


async def failed_start(env, **options):
    """Start a worker with two jobs waiting. Returns its log and the jobs that it failed."""
    queue = FakeQueue()
    jobs = [queue.put({"prompt": "Hi", "max_tokens": 1}) for _ in range(2)]
    async with queue_worker(env, queue=queue, wait=False, **options) as worker:
        assert await worker.exited() == 1
        assert "Traceback" not in worker.log()
        assert all(job.results for job in jobs if job.taken)
        return worker.log(), [job for job in jobs if job.taken]
