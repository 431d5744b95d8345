"""A command on the user's machine says little, unless it fails or more is asked for."""

import asyncio
import contextlib
import io
import logging
import os
import pty
import shlex
import subprocess
import sys

import pytest

from engine.models.progress import Display
from engine.runtime import process
from engine.runtime.diagnosis import Patterns
from stoker import lifecycle
from tests.support.fake_engine import words
from tests.support.net import until
from tests.support.worker import FAKE_ENGINE, STOKER, Child, run
from utils import logs

OWN_ENGINE = {"ENGINE_COMMAND": FAKE_ENGINE, "ENGINE_ARGS": "-m paced", "PORT": "0"}
ENGINES_LINE = "engine | fake engine, pid"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def _as_a_user(monkeypatch):
    monkeypatch.delenv(logs.VERBOSE_VARIABLE)
    for logger in (logging.getLogger(), logging.getLogger("stoker")):
        for name in ("handlers", "level", "propagate"):
            monkeypatch.setattr(logger, name, getattr(logger, name))


@pytest.mark.processes
def test_a_chat_on_a_terminal_is_a_few_lines_and_the_answer():
    screen, terminal = pty.openpty()
    command = [*STOKER, "run", "--chat", "Hi"]
    subprocess.run(
        command, env=os.environ | OWN_ENGINE, stdout=terminal, stderr=terminal, check=True, timeout=120
    )
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as output, contextlib.suppress(OSError):
        while piece := output.read(4096):
            shown += piece
    *said, answer = shown.decode().splitlines()
    assert answer.startswith(words(2))
    assert len(said) <= 5 and any(line.startswith("Start-up: llama.cpp ready") for line in said)
    assert ENGINES_LINE not in shown.decode()


@pytest.mark.processes
@pytest.mark.parametrize(
    ("typed", "env", "is_full"),
    [
        ("serve", {}, False),
        ("dev", {}, False),
        ("dev --verbose", {}, True),
        ("serve", {"ENDPOINT_TYPE": "lb", "HOST": "127.0.0.1", "ALLOW_CPU": "true"}, True),
    ],
)
async def test_a_server_shows_the_engines_lines_on_request_and_on_a_platform(typed, env, is_full):
    with Child([*STOKER, *typed.split()], OWN_ENGINE | env) as child:
        await child.until(lambda: "Ready at http://127.0.0.1:" in child.log())
        assert (ENGINES_LINE in child.log()) == is_full
        assert ("--port" in child.log()) == is_full


@pytest.mark.processes
async def test_a_failed_start_shows_the_engines_last_lines():
    crash = shlex.join([sys.executable, "-c", "exit('the tensors are upside ' + 'down')"])
    done = await run([*STOKER, "run", "--chat", "Hi"], {**OWN_ENGINE, "ENGINE_COMMAND": crash})
    assert done.returncode == 1 and "the tensors are upside down" in done.stderr


@pytest.mark.parametrize("env", [{}, {"LOG_LEVEL": "debug"}, {"LOG_FORMAT": "json"}, {"LOG_CONTENT": "on"}])
def test_settings_that_ask_for_the_full_log(env, monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    lifecycle.prepare(prints_answers=True, is_local=True)
    process.output_log.info("routine")
    process.output_log.warning("trouble")
    assert ("routine" in sys.stderr.getvalue()) == bool(env)
    assert "trouble" in sys.stderr.getvalue()


async def test_a_slow_start_is_not_silent(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(process, "_REMIND_EVERY_S", 0.01)
    logs.configure("info", quiet=True)
    engine = process.Process([sys.executable, "-c", "import signal; signal.pause()"], {}, "engine")
    waiting = asyncio.create_task(engine.fails("It", Patterns()))
    try:
        await until(lambda: "The engine is still starting" in sys.stderr.getvalue())
    finally:
        await engine.stop(force=True)
        (failure,) = await asyncio.gather(waiting, return_exceptions=True)
    assert "while starting" in failure.message


def test_downloads_take_turns_at_one_bar_and_a_line_of_the_log_erases_it(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    logs.configure("info", quiet=True)
    with contextlib.closing(Display()) as first, contextlib.closing(Display()) as second:
        first.update("one", 1, 2)
        second.update("two", 1, 2)
        logging.getLogger("stoker.http").warning("Look")
        assert "two" not in sys.stderr.getvalue() and "\r\x1b[KWarning: Look\n" in sys.stderr.getvalue()
        first.close()
        second.update("two", 2, 2)
    assert "two" in sys.stderr.getvalue() and not logs.progress_bar.locked()
