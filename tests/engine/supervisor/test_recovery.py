"""An engine dies or hangs: who runs again, who is refused, and when the worker gives up."""

import asyncio
import contextlib
import itertools
import os
import resource
import signal

import psutil
import pytest

from engine import Engine
from engine.engines import Engines
from engine.supervisor import health, restarts, supervisor
from tests.support import entry_points
from tests.support.fake_engine import words
from tests.support.fake_queue import text
from tests.support.models import pinned_command
from tests.support.net import until
from tests.support.schemas import HANGS, KILLS
from tests.support.serving import calling
from tests.support.worker import FAKE_ENGINE
from utils import JobInput
from utils.routes import EMBEDDINGS, MESSAGES, TOKENIZE
from utils.settings import Settings

pytestmark = pytest.mark.processes

OWN_ENGINE = {"ENGINE_COMMAND": FAKE_ENGINE, "ENGINE_ARGS": "-m paced", "MAX_CONCURRENCY": "8"}
REAL_ENGINE = {"MAX_MODEL_LEN": "2048", "MAX_CONCURRENCY": "4"}
COUNTING = {"prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 24}
SHORT = {"prompt": "Hi", "max_tokens": 1}


@contextlib.asynccontextmanager
async def running(env, **more):
    async with Engines(Settings.load({**os.environ, **env, **more})) as engines:
        await engines.ready()
        yield engines


async def last(fields):
    return [output async for output in Engine().generate(JobInput(fields))][-1]


def faulty(fault, number=0, at=0):
    return {"prompt": f"bad {number}", "max_tokens": 9, "fake": {"fault": fault, "at": at}}


def slow(number, **fields):
    return {"prompt": f"good {number}", "max_tokens": 10, "fake": {"gap": 0.03}, **fields}


@pytest.mark.real
@pytest.mark.slow
async def test_on_llama_cpp_a_killer_fails_alone_and_is_then_refused_at_once():
    message = {
        "messages": [{"role": "user", "content": "Count to twenty."}],
        "max_tokens": 24,
        "temperature": 0,
    }
    async with running(REAL_ENGINE, ENGINE_COMMAND=pinned_command(), MAX_RESTARTS="1") as engines:
        jobs = [asyncio.create_task(last(job)) for job in (COUNTING, {"route": MESSAGES, "body": message})]
        await until(lambda: sum(one.run.events > 0 for one in engines.link().scheduler.in_engine) == 2)
        refusal = await last({**COUNTING, **KILLS})
        counted, answered = await asyncio.gather(*jobs)
        assert (refusal["status"], refusal["type"], engines.main.restarts) == (400, "breaks_engine", 2)
        assert counted["choices"][0]["text"].startswith(" 5, 6, 7, 8, 9,")
        assert counted["choices"][0]["text"].count(" 5,") == len(answered["content"]) == 1
        assert counted["usage"]["completion_tokens"] == 24

        assert await last({**COUNTING, **KILLS, "stream": True}) == refusal and engines.main.restarts == 2
        assert (await last({**SHORT, **KILLS, "max_tokens": 9}))["type"] == "breaks_engine"
        assert "choices" in await last(SHORT)


@pytest.mark.real
@pytest.mark.slow
async def test_on_llama_cpp_a_hang_is_noticed_though_every_caller_gives_up_early():
    async with running(REAL_ENGINE, ENGINE_COMMAND=pinned_command(), STALL_TIMEOUT="4") as engines:
        for job in ({**COUNTING, **HANGS}, SHORT):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(last(job), 1.5)
        while not engines.main.restarts:  # the server counts tokens even while its model is stuck
            await last({"route": TOKENIZE, "body": {"prompt": "Hi"}})
            await asyncio.sleep(0.1)
        await until(lambda: engines.main.restarts == 2 and engines.is_open)
        assert (await last({**COUNTING, **HANGS}))["type"] == "breaks_engine"
        assert "choices" in await last(SHORT)


@pytest.mark.real
async def test_on_llama_cpp_a_long_prompt_is_progress_that_the_caller_does_not_see():
    async with running(REAL_ENGINE, ENGINE_ARGS="-b 32 -ub 32") as engines:
        client = engines.link().client
        job = {"prompt": "word " * 200, "max_tokens": 1, "stream": True, "temperature": 0}
        before, outputs = client.reads, Engine().generate(JobInput(job))
        first = await anext(outputs)
        assert client.reads - before >= 4 and "prompt_progress" not in first and text(first)
        await outputs.aclose()


@pytest.mark.parametrize(("fault", "at"), [("exit", 0), ("exit", 3), ("jam", 0)])
async def test_culprits_use_up_no_restarts_and_their_neighbours_run_again(fault, at):
    async with running(OWN_ENGINE, MAX_RESTARTS="1", STALL_TIMEOUT="1") as engines:
        for number in range(2):
            waits = {**slow(9, stream=True), "max_tokens": 1, "fake": {"gap": 0.3}}
            jobs = [asyncio.create_task(last(job)) for job in (slow(1), slow(2), waits)]
            await until(lambda: engines.link().scheduler.running == 3)
            assert (await last(faulty(fault, number, at)))["status"] == 400
            *plain, streamed = await asyncio.gather(*jobs)
            assert [reply["choices"][0]["text"] for reply in plain] == [words(10)] * 2
            assert streamed == "data: [DONE]"
        assert engines.main.restarts == 4 and not engines.failure


@pytest.mark.slow
async def test_a_job_outlasts_a_dozen_killers_beside_it():
    async with running(OWN_ENGINE, MAX_CONCURRENCY="16") as engines:
        innocent = asyncio.create_task(last({**slow(1), "max_tokens": 30}))
        await until(lambda: engines.link().scheduler.running == 1)
        killers = [{**faulty("exit", number), "grammar": 'root ::= "a"'} for number in range(12)]
        assert {reply["type"] for reply in await asyncio.gather(*map(last, killers))} == {"breaks_engine"}
        assert (await innocent)["choices"][0]["text"] == words(30) and engines.main.restarts == 13


async def test_a_job_that_kills_later_than_a_trial_lasts_is_found_the_second_time():
    late = {"prompt": "Hi", "max_tokens": 30, "fake": {"fault": "exit", "at": 15, "gap": 0.1}}
    async with running(OWN_ENGINE, STALL_TIMEOUT="1") as engines:
        assert (await last(late))["type"] == "breaks_engine"
        assert engines.main.restarts == 3 and "choices" in await last(SHORT)


@pytest.mark.real
@pytest.mark.slow
async def test_a_long_prompt_that_outlasts_its_trial_is_no_hang(monkeypatch):
    monkeypatch.setattr(health, "_PATIENCE_S", 0.5)
    async with running(REAL_ENGINE) as engines:
        job = asyncio.create_task(last({"prompt": "word " * 850, "max_tokens": 1}))
        await until(lambda: engines.link().scheduler.running)
        psutil.Process(engines.main._process.pid).send_signal(
            signal.SIGBUS
        )  # as a crash, so that it is tried
        assert "choices" in await job and engines.main.restarts == 1


async def test_a_kill_from_outside_blames_nobody_and_fails_only_what_was_delivered():
    async with running(OWN_ENGINE, MAX_RESTARTS="1") as engines:
        stream = Engine().generate(JobInput({**slow(1, stream=True), "max_tokens": 1000}))
        await anext(stream)
        plain = asyncio.create_task(last({**slow(2), "max_tokens": 30}))
        await until(lambda: engines.link().scheduler.running == 2)
        psutil.Process(engines.main._process.pid).kill()
        assert [output async for output in stream][-1]["status"] == 503
        assert (await plain)["choices"][0]["text"] == words(30) and engines.main.restarts == 1
        psutil.Process(engines.main._process.pid).kill()
        assert "Giving up after 1 restarts" in (await engines.failed()).message


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
async def test_a_request_under_which_the_engine_is_twice_stopped_from_outside_is_not_the_culprit(how):
    job = {**slow(1), "max_tokens": 20}
    async with running(OWN_ENGINE) as engines:
        scheduler, answer = engines.link().scheduler, asyncio.create_task(last(job))
        for restarts_so_far in range(2):
            await until(lambda: scheduler.running and engines.main.restarts == restarts_so_far)  # noqa: B023
            psutil.Process(engines.main._process.pid).send_signal(how)
        assert (await answer)["choices"][0]["text"] == words(20)
        assert (await last(job))["choices"][0]["text"] == words(20) and engines.main.restarts == 2


async def test_a_request_that_has_the_kernel_kill_the_engine_for_memory_is_the_culprit(monkeypatch):
    monkeypatch.setattr(supervisor, "_oom_kills", itertools.count().__next__)
    async with running(OWN_ENGINE) as engines:
        scheduler, answer = engines.link().scheduler, asyncio.create_task(last({**slow(1), "max_tokens": 99}))
        for restarts_so_far in range(2):
            await until(lambda: scheduler.running and engines.main.restarts == restarts_so_far)  # noqa: B023
            psutil.Process(engines.main._process.pid).kill()
        assert (await answer)["type"] == "breaks_engine"


async def test_an_engine_that_is_simply_broken_is_given_up_with_pauses_between(tmp_path, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setenv("FAKE_ENGINE_DIES_IF", str(tmp_path))
    monkeypatch.setattr(
        restarts, "asyncio", type("Stub", (), {"sleep": lambda s: sleep(pauses.append(s) or 0)})
    )
    async with running(OWN_ENGINE, MAX_RESTARTS="1"):
        error = await last(SHORT)
    assert error["status"] == 503 and "MAX_RESTARTS" in error["error"]
    assert pauses == [0.25, 0.5, 1]


async def test_an_engine_that_answers_nothing_but_its_trials_is_given_up(monkeypatch):
    monkeypatch.setattr(restarts, "_MOST_CULPRITS_IN_A_ROW", 2)
    async with running(OWN_ENGINE, MAX_RESTARTS="1") as engines:
        for number in range(3):
            assert (await last(faulty("exit", number)))["status"] == 400
        assert "MAX_RESTARTS" in (await engines.failed()).message


async def test_a_shortage_of_descriptors_is_not_blamed_on_the_engine():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with running(OWN_ENGINE) as engines:
        await last({"route": EMBEDDINGS, "body": {"input": "Hi"}})
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            replies = await asyncio.gather(last(slow(1)), last(slow(2)))  # one finds a kept connection
            assert await engines.main.answers(1) and engines.is_open
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert replies[1]["status"] == 429 and "Too many open files" in replies[1]["error"]
        assert "choices" in await last(SHORT) and engines.main.restarts == 0


async def test_stoker_dev_restarts_an_engine_that_hangs_and_refuses_the_culprit(tmp_path):
    async with (
        entry_points.listening("dev", {**OWN_ENGINE, "STALL_TIMEOUT": 1}, tmp_path) as (child, url),
        calling(url) as caller,
    ):
        refused = (await caller.call("/runsync", {"input": faulty("jam")})).said
        assert "breaks_engine" in refused["error"] and "hangs" in child.log()
        assert (await caller.call("/runsync", {"input": SHORT})).said["status"] == "COMPLETED"
