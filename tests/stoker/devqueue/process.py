"""`stoker dev` as a user starts it."""

import contextlib
import os
import re
import signal
import sys
import time
from pathlib import Path

import runpod

from tests.support.worker import Child, alive

KEY = "test-key"
STOKER = Path(sys.executable).with_name("stoker")


def wait_for(condition, explain=str, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s\n{explain()}"
        time.sleep(0.02)
    return value


class Dev(Child):
    def ready(self):
        wait_for(lambda: "OPENAI_BASE_URL" in self.log() or self.process.poll() is not None, self.log, 280)
        assert self.process.poll() is None, self.log()
        self.url = re.search(r"Ready at (http://127\.0\.0\.1:\d+)", self.log())[1]
        return self

    def endpoint(self):
        runpod.endpoint_url_base = f"{self.url}/v2"
        return runpod.Endpoint("any-id", api_key=KEY)

    def stop(self, number=signal.SIGINT):
        """Signal the whole group, as Ctrl-C does. Returns the exit code, once nothing is left behind."""
        children = self.descendants()
        os.killpg(self.pid, number)
        code = self.process.wait(60)
        wait_for(lambda: not alive(children), self.log, 10)
        return code


@contextlib.contextmanager
def started(folder, *options, program=(STOKER, "dev"), **env):
    base = runpod.endpoint_url_base
    with Dev([sys.executable, *program, *options], {"API_KEY": KEY, "PORT": 0, **env}, folder) as dev:
        try:
            yield dev
        finally:
            runpod.endpoint_url_base = base
