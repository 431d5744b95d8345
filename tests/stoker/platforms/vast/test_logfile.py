"""The log of a server that the template starts."""

import asyncio
import contextlib
import os
import subprocess
from pathlib import Path

import pytest

from stoker.platforms.vast import logfile
from stoker.platforms.vast.settings import VastSettings
from tests.support import models
from tests.support.net import free_port, until
from tests.support.vast import vast_worker
from utils import aio
from utils.errors import ConfigError, HostError
from utils.settings import Settings

LOG = Path("server.log")
LOAD = {
    "llama.cpp": "0.00.971.215 I srv          main: model loaded",
    "vllm": "(APIServer pid=9) INFO:     Application startup complete.",
    "ollama": 'level=INFO source=routes.go:1864 msg="Listening on [::]:11434 (version 0.24.0)"',
    "tgi": "\x1b[32m INFO\x1b[0m \x1b[2mtext_generation_router::server\x1b[0m: src/server.rs:2402: Connected",
}
FATAL = {
    "llama.cpp": "0.00.034.000 E srv    load_model: failed to load model, '/m.gguf'",
    "vllm": "(APIServer pid=9) RuntimeError: Engine core initialization failed. See root cause above.",
    "ollama": "Error: listen tcp 127.0.0.1:11434: bind: address already in use",
    "tgi": "Error: ShardCannotStart",
}
HARMLESS = """\
Traceback (most recent call last):
ValueError: This model's maximum context length is 1024 tokens.
WARNING Failed to import from vllm._C with ImportError: libcuda.so.1
Error: could not connect to ollama server, run 'ollama serve' to start it
level=INFO msg="a1b2 part 3 stalled; retrying. If this persists, press ctrl-c to exit"
E srv    send_error: task id = 5, error: request exceeds the available context size
{"level":"ERROR","message":"`inputs` cannot be empty, Error: ShardCannotStart"}
"""


def write(text):
    with LOG.open("a") as file:
        file.write(text)


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(logfile, "SETTLE_S", 0)
    monkeypatch.setattr(logfile, "LOAD_LINE_WAIT_S", 200)
    monkeypatch.setattr(logfile, "_POLL_S", 0.005)


@contextlib.asynccontextmanager
async def following(healthy=False, **env):
    env = {"ENGINE_URL": "127.0.0.1:9", **env}
    watched = logfile.LogFile(LOG, Settings.load(env), VastSettings.load(env))
    watched.checks = 0

    async def check():
        watched.checks += 1
        return healthy

    watched.task = asyncio.create_task(watched.follow(check))
    try:
        yield watched
    finally:
        await aio.cancel(watched.task)


@pytest.mark.parametrize("engine", LOAD)
@pytest.mark.parametrize("named", [True, False])
async def test_only_last_words_fail_a_server(engine, named):
    async with following(ENGINE=engine if named else "") as watched:
        write(LOAD[engine] + "\r\n" + HARMLESS + "prompt: a secret\n")
        await asyncio.wait_for(watched.loaded(), 30)
        await asyncio.wait([watched.task], timeout=0.03)
        assert watched.checks == 0
        write(FATAL[engine] + "\n")
        with pytest.raises(HostError, match="has failed") as failure:
            await asyncio.wait_for(watched.task, 30)
        assert "secret" not in failure.value.message


async def test_an_error_line_from_a_healthy_server_is_ignored():
    write(f"prompt: {FATAL['vllm']}\n")
    async with following(healthy=True) as watched:
        await until(lambda: watched.checks)
        assert not watched.task.done()


@pytest.mark.parametrize("since", ["a reboot", "a new start"])
async def test_an_old_error_is_ignored(since):
    write(FATAL["vllm"] + "\n")
    if since == "a reboot":
        os.utime(LOG, (1, 1))
    else:
        write("INFO Starting to load model org/model...\n")
    async with following() as watched:
        await asyncio.wait([watched.task], timeout=0.05)
        write(LOAD["vllm"] + "\n")
        await asyncio.wait_for(watched.loaded(), 30)
        assert watched.checks == 0


@pytest.mark.parametrize("change", [LOG.unlink, lambda: LOG.write_text("")])
async def test_a_log_that_is_emptied_or_replaced_is_read_from_its_start(change):
    write(HARMLESS + "up\n")
    async with following(VAST_LOG_LOAD="up", VAST_LOG_ERROR="other, (dead)") as watched:
        await asyncio.wait_for(watched.loaded(), 30)
        change()
        write("it is (de")
        await asyncio.wait([watched.task], timeout=0.03)
        write("ad)\n")
        with pytest.raises(HostError, match=r"\(dead\)"):
            await asyncio.wait_for(watched.task, 30)


async def test_only_the_users_own_load_line_is_required(monkeypatch):
    monkeypatch.setattr(logfile, "LOAD_LINE_WAIT_S", 0.05)
    async with following() as watched:
        await asyncio.wait_for(watched.loaded(), 30)
    async with following(VAST_LOG_LOAD="warmed up", STARTUP_TIMEOUT="0.05") as watched:
        with pytest.raises(HostError, match="VAST_LOG_LOAD"):
            await watched.loaded()


def test_a_log_needs_a_server_that_already_runs():
    with pytest.raises(ConfigError, match="ENGINE_URL"):
        logfile.LogFile(LOG, Settings(), VastSettings())


@pytest.mark.real
async def test_a_llama_cpp_that_died_before_the_worker_started_is_reported_with_its_output():
    port = free_port()
    command = [models.llama_server(), "-m", "missing.gguf", "--port", str(port)]
    for _ in range(20):  # on a busy machine it may exit before its last lines are written
        with LOG.open("w") as file:
            subprocess.run(command, stdout=file, stderr=file)
        if "exiting due to" in LOG.read_text():
            break
    async with vast_worker({"ENGINE_URL": f"127.0.0.1:{port}", "VAST_LOG_FILE": LOG}, wait=False) as vast:
        assert "failed to open GGUF file 'missing.gguf'" in await vast.failure()
