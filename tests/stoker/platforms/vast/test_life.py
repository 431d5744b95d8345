"""Starting, benchmarking, failing and stopping, as Vast sees them."""

import asyncio
import math
import socket
import sys
from pathlib import Path

import pytest

from stoker.platforms.vast import sdk
from tests.support import models
from tests.support.vast import COMPLETIONS, QUICK, Autoscaler, vast_worker
from tests.support.worker import FAKE_ENGINE, ROOT, alive
from utils.errors import ConfigError

pytestmark = pytest.mark.processes

HI = {"prompt": "Hi", "max_tokens": 2}


def started(**env):
    return {**QUICK, "MODEL_NAME": models.demo_gguf(), "ENGINE_COMMAND": FAKE_ENGINE, **env}


async def test_the_default_benchmark_runs_once_the_engine_and_the_key_are_there_and_is_saved(fake):
    fake.ready_at, fake.ttft = math.inf, 0.2
    Path(".has_benchmark").write_text("1.0")  # the SDK's own file, which knows no model
    scaler = Autoscaler()
    scaler.has_key = False
    async with vast_worker(
        {"ENGINE_URL": fake.url, "MAX_CONCURRENCY": 12}, wait=False, scaler=scaler
    ) as vast:
        await vast.child.until(lambda: scaler.reports)
        fake.ready_at = 0
        await vast.child.until(lambda: "ready in" in vast.child.log())
        assert await vast.status(COMPLETIONS, HI) == 503
        assert not fake.calls and scaler.latest("max_perf") == 0
        scaler.has_key = True
        await vast.ready()
    prompts = {call.body["prompt"] for call in fake.calls}
    assert len(prompts) == len(fake.calls) == 1 + 3 * 12
    assert {len(prompt.split()) for prompt in prompts} == {250}
    assert {call.body["max_tokens"] for call in fake.calls} == {500}
    assert 1 < fake.most_inside <= 12
    assert 1 < scaler.latest("max_perf") <= 12 * 500 / 0.2

    async with vast_worker({"ENGINE_URL": fake.url, "MAX_CONCURRENCY": 12}) as again:
        assert again.scaler.latest("max_perf") == scaler.latest("max_perf")
        assert len(fake.calls) == 1 + 3 * 12


ENDS_EARLY = """
import asyncio

from engine import Engine
from utils import JobInput

async def handler(job):
    job_input = JobInput(job["input"])
    job_input.openai_input["max_tokens"] = 5
    await asyncio.sleep(0.1)
    async for output in Engine().generate(job_input):
        yield output
"""


async def test_the_score_counts_only_tokens_that_were_written(fake):
    Path("handler.py").write_text(ENDS_EARLY)
    async with vast_worker({**QUICK, "ENGINE_URL": fake.url, "VAST_BENCHMARK_TOKENS": 5000}) as vast:
        score = vast.scaler.latest("max_perf")
    assert 0 < score <= 2 * 5 / 0.1
    (saved,) = Path().glob(".has_benchmark.*")
    assert float(saved.read_text()) == score


async def test_a_failed_benchmark_names_the_cause(fake):
    Path("handler.py").write_text("def handler(job):\n    return {'error': 'a tenant is needed'}\n")
    async with vast_worker({**QUICK, "ENGINE_URL": fake.url}, wait=False) as vast:
        cause = await vast.failure()
    assert "benchmark failed" in cause and "a tenant is needed" in cause
    assert not list(Path().glob(".has_benchmark*"))


@pytest.mark.parametrize(
    ("env", "cause"),
    [({}, "MODEL_NAME"), ({"VAST_BENCHMARK_RUNS": "many"}, "VAST_BENCHMARK_RUNS='many'")],
)
async def test_a_wrong_setting_reaches_vast(env, cause):
    async with vast_worker(env, wait=False) as vast:
        assert cause in await vast.failure()


async def test_the_start_script_is_given_no_failure_to_report_over_the_cause():
    async with vast_worker({}, command=[sys.executable, ROOT / "worker.py"], wait=False) as vast:
        assert "MODEL_NAME" in await vast.failure(status=0)


async def test_the_start_script_is_left_to_report_a_failure_that_vast_has_not_heard_of():
    scaler = Autoscaler()
    scaler.takes_reports = False
    async with vast_worker(
        {}, command=[sys.executable, ROOT / "worker.py"], wait=False, scaler=scaler
    ) as vast:
        assert await vast.child.exited() == 1
        assert "MODEL_NAME" in vast.child.log()


@pytest.mark.real
async def test_an_engine_beside_a_templates_own_is_warned_of():
    async with vast_worker(started(LLAMA_MODEL="o/r")) as vast:
        assert "share the GPU with it. To use the template's, set ENGINE_URL=" in vast.child.log()


async def test_a_busy_port_ends_the_worker(fake):
    scaler = Autoscaler()
    with socket.create_server(("127.0.0.1", scaler.second_port)):
        async with vast_worker({"ENGINE_URL": fake.url}, wait=False, scaler=scaler) as vast:
            cause = await vast.failure()
    assert "address already in use" in cause and "WORKER_HTTP_PORT" in cause


@pytest.mark.real
async def test_one_crash_is_mended_and_the_last_is_reported(tmp_path):
    kills = {"prompt": "Hi", "fake": {"fault": "exit"}}
    async with vast_worker(started(MAX_RESTARTS=1, FAKE_ENGINE_DIES_IF=tmp_path / "broken")) as vast:
        assert await vast.status(COMPLETIONS, kills) == 400
        assert (await vast.ask(COMPLETIONS, HI))["ok"]
        assert not any(report["error_msg"] for report in vast.scaler.reports)
        (tmp_path / "broken").touch()
        assert await vast.status(COMPLETIONS, HI) in (424, 503)
        assert "MAX_RESTARTS" in await vast.failure()


@pytest.mark.real
async def test_sigterm_lets_requests_finish_and_a_second_sends_them_away():
    async with vast_worker(started(SHUTDOWN_TIMEOUT=200)) as vast:
        engines = [p for p in vast.child.descendants() if "fake_engine" in " ".join(p.cmdline())]
        stream = {"prompt": "Hi", "stream": True}
        stuck = await vast.post(COMPLETIONS, {**stream, "fake": {"fault": "stall"}})
        slow = await vast.post(COMPLETIONS, {**stream, "max_tokens": 10, "fake": {"gap": 0.1}})
        vast.child.process.terminate()
        await vast.child.until(lambda: "Stopping" in vast.child.log())
        assert await vast.status(COMPLETIONS, HI) == 503
        assert (await slow.text()).endswith("data: [DONE]\n\n")
        assert alive(engines)

        vast.child.process.terminate()
        assert "shutting down" in await asyncio.wait_for(stuck.text(), 60)
        assert await vast.child.exited() == 0
        assert not alive(engines) and not vast.scaler.latest("error_msg")
        assert "Traceback" not in vast.child.log()


@pytest.mark.parametrize(
    "name", ["CONTAINER_ID", "REPORT_ADDR", "PUBLIC_IPADDR", "WORKER_PORT", "VAST_TCP_PORT"]
)
def test_a_missing_variable_of_vast_is_named(name, monkeypatch):
    for variable, value in Autoscaler().worker_env("http://127.0.0.1:9").items():
        monkeypatch.setenv(variable, "" if variable.startswith(name) else str(value))
    with pytest.raises(ConfigError, match=rf"^{name}\w* is not set"):
        sdk.check()
