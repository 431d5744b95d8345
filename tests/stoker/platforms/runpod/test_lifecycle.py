"""How a queue worker starts, fails to start, loses its engine, is frozen and stops."""

import asyncio
import re
import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import models
from tests.support.fake_engine import words
from tests.support.fake_queue import FakeQueue, events, text
from tests.support.gpus import driver
from tests.support.net import until
from tests.support.worker import FAKE_ENGINE, STOKER, alive, failed_start, queue_worker
from utils.settings import DEMO_MODEL

pytestmark = pytest.mark.processes

OWN_ENGINE = {"ENGINE_COMMAND": FAKE_ENGINE, "ENGINE_ARGS": "-m paced"}
STALLS = {"prompt": "Hi", "stream": True, "fake": {"fault": "stall"}}
SHORT = {"prompt": "Hi", "max_tokens": 1}


def program(source):
    return {**OWN_ENGINE, "ENGINE_COMMAND": shlex.join([sys.executable, "-uc", source])}


def engine_of(worker):
    return psutil.Process(int(re.findall(r"fake engine, pid (\d+)", worker.log())[-1]))


async def test_the_heartbeat_holds_none_of_the_workers_connections(fake):
    async with queue_worker({"ENGINE_URL": fake.url}) as worker:
        await worker.until(lambda: worker.queue.pings)
        port = int(fake.url.rpartition(":")[2])
        held = [one for child in worker.descendants() for one in child.net_connections()]
        assert worker.descendants() and not [one for one in held if one.raddr and one.raddr.port == port]


async def test_no_job_is_taken_before_the_engine_is_ready():
    queue = FakeQueue()
    job = queue.put(SHORT)
    async with queue_worker({**OWN_ENGINE, "ENGINE_ARGS": "-m paced --load 2"}, queue=queue) as worker:
        log = worker.log()
        await worker.until(lambda: job.results)
    assert log.index("Starting the engine") < log.index("SDK imported") < log.index("taking jobs")
    assert log.index("llama.cpp ready") < log.index("taking jobs")
    assert job.output


@pytest.mark.real
@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({"MAX_CONCURRENCY": "many"}, ["MAX_CONCURRENCY='many'"]),
        ({"ENGINE": "sglang"}, ["ENGINE='sglang'", "llama.cpp"]),
        ({"OUTPUT_FORMAT": "token"}, ["OUTPUT_FORMAT='token'"]),
        ({}, ["MODEL_NAME"]),
        (
            {"MODEL_NAME": DEMO_MODEL, "ENGINE_ARGS": "--no-such-flag"},
            ["code 1", "ENGINE_ARGS", "--no-such-flag"],
        ),
        ({"ENGINE_ARGS": "-m /no/such.gguf"}, ["MODEL_NAME", "/no/such.gguf"]),
        ({**OWN_ENGINE, "ENGINE_COMMAND": "no-such-program"}, ["ENGINE_COMMAND", "no-such-program"]),
    ],
)
async def test_a_fault_that_every_worker_shares_fails_one_job_with_the_cause(env, said):
    log, (job,) = await failed_start(env)
    assert job.error["type"] == "configuration_error"
    assert all(part in job.error["message"] and part in log for part in said), job.error


async def test_a_setting_turns_that_report_off():
    assert (await failed_start({"MAX_CONCURRENCY": "many", "REPORT_STARTUP_ERROR": "off"}))[1] == []


@pytest.mark.parametrize(
    ("env", "said"),
    [
        (
            program("print('cudaMalloc failed: out of memory'); exit(3)"),
            ["code 3", "MAX_MODEL_LEN", "cudaMalloc"],
        ),
        (program("print('the flux capacitor is bent'); exit(7)"), ["code 7", "flux capacitor"]),
        (program("print('OSError: No space left on device'); exit(1)"), ["disk is full"]),
        (
            {**program("import time; print('loading'); time.sleep(300)"), "STARTUP_TIMEOUT": 3},
            ["STARTUP_TIMEOUT"],
        ),
    ],
)
async def test_a_fault_that_may_or_may_not_be_the_hosts_fails_one_job_too(env, said):
    log, (job,) = await failed_start(env)
    assert all(part in job.error["message"] and part in log for part in [*said, "last output"]), log


@pytest.mark.parametrize("line", ["CUDA error 803", "CUDA-capable device(s) is/are busy or unavailable"])
async def test_evidence_against_the_host_takes_no_job(line):
    log, taken = await failed_start(program(f"print({line!r}); exit(1)"))
    assert taken == [] and line in log[log.rindex("Error: llama.cpp") :]


async def test_a_failed_fitness_check_takes_no_job_and_leaves_no_engine():
    Path("unfit.py").write_text("""
import pathlib, psutil, runpod
from handler import handler

@runpod.serverless.register_fitness_check
def check():
    pathlib.Path("pids").write_text(" ".join(str(child.pid) for child in psutil.Process().children()))
    raise RuntimeError("unfit")

from stoker.entry import main
main(handler)
""")
    log, taken = await failed_start(OWN_ENGINE, command=[sys.executable, "unfit.py"])
    assert (taken, "unfit" in log) == ([], True)
    pids = [int(pid) for pid in Path("pids").read_text().split()]
    assert pids
    await until(lambda: not alive([p for p in psutil.process_iter() if p.pid in pids]))


@pytest.mark.real
async def test_a_gpu_that_goes_unused_is_a_loud_warning():
    env = {"MODEL_NAME": DEMO_MODEL, "MAX_MODEL_LEN": 256, "ENGINE_COMMAND": models.llama_server()}
    async with queue_worker({**env, **driver((23000, 24576)), "ENGINE_ARGS": "--device none"}) as worker:
        assert re.search(r"WARNING.*ON THE CPU, though this machine has a GPU", worker.log())
        assert "8 slots, context 256 tokens" in worker.log()


async def test_a_dead_engine_fails_its_jobs_is_restarted_and_in_the_end_stops_the_worker():
    async with queue_worker({**OWN_ENGINE, "MAX_RESTARTS": 1, "MAX_CONCURRENCY": 1}) as worker:
        running, queued = worker.queue.put(STALLS), worker.queue.put(SHORT)
        await worker.until(lambda: text(running.sse) == words(3))
        engine_of(worker).kill()
        await worker.until(lambda: running.results and queued.results)
        assert running.error["status"] == 503
        assert events(running.sse)[-1] == {"error": running.error}
        assert queued.output

        engine_of(worker).kill()
        assert await worker.exited() == 1
        assert "MAX_RESTARTS" in worker.log()


async def test_no_job_is_taken_while_the_engine_is_down_and_failed_restarts_are_bounded():
    second_start_hangs = f"""sh -c 'test -e ran && exec sleep 300; touch ran; exec "$@"' sh {FAKE_ENGINE}"""
    env = {**OWN_ENGINE, "ENGINE_COMMAND": second_start_hangs, "STARTUP_TIMEOUT": 6, "MAX_RESTARTS": 1}
    async with queue_worker(env, queue=FakeQueue(hold=300)) as worker:
        engine_of(worker).kill()
        await worker.until(lambda: not worker.queue.open_polls)
        job = worker.queue.put(SHORT)
        assert await worker.exited() == 1
        assert "Giving up after 1 restarts" in worker.log()
    assert job.taken is None


async def test_llama_cpp_is_started_once_more_if_its_error_line_was_lost():
    source = """
import os
print("0.00.031.944 I srv start: binding port")
if os.path.exists("ran"):
    print("0.00.032.000 E error loading model: unknown model architecture")
open("ran", "w").close()
exit(1)
"""
    _, (job,) = await failed_start(program(source))
    assert "does not support the model's architecture" in job.error["message"]


async def test_a_frozen_engine_is_replaced_and_its_job_runs_again():
    async with queue_worker({**OWN_ENGINE, "STALL_TIMEOUT": 2}) as worker:
        frozen = engine_of(worker)
        frozen.suspend()
        assert (await worker.run(SHORT)).output
        assert not alive([frozen])


async def test_an_engine_that_is_healthy_but_generates_nothing_is_replaced_and_then_given_up():
    async with queue_worker(
        {**OWN_ENGINE, "ENGINE_ARGS": "-m paced --ttft 300", "STALL_TIMEOUT": 1, "MAX_RESTARTS": 1}
    ) as worker:
        stuck = engine_of(worker)
        job = worker.queue.put(SHORT)
        assert await worker.exited() == 1 and not alive([stuck])
        assert "generates nothing" in worker.log()
    assert job.taken and (job.posts, job.results) == ([], [])  # so that RunPod gives it to another worker


@pytest.mark.real
async def test_real_llama_cpp_is_restarted_and_sigterm_leaves_nothing():
    async with queue_worker({"MODEL_NAME": DEMO_MODEL, "MAX_MODEL_LEN": 1024}) as worker:
        body = {"prompt": "1, 2,", "max_tokens": 100, "temperature": 0, "stream": True}
        body["stream_options"] = {"include_usage": True}
        job = worker.queue.put({"openai_route": "/v1/completions", "openai_input": body})
        await worker.until(lambda: job.posts)
        (engine,) = [child for child in worker.descendants() if "llama-server" in child.name()]
        engine.kill()
        await worker.until(lambda: job.results)
        assert worker.log().count("llama.cpp ready") == 2
        assert ", ".join(map(str, range(3, 60))).startswith(text(job.sse).strip())
        assert events(job.sse)[-1]["usage"]["completion_tokens"] == 100
        assert (await worker.run(SHORT)).output[0]["model"] == DEMO_MODEL

        children = worker.descendants()
        worker.process.terminate()
        assert await worker.exited() == 0
        await until(lambda: not alive(children))


@pytest.mark.parametrize("loop", ["stoker", "sdk"])
async def test_nothing_outlives_a_killed_worker(loop):
    with_grandchild = {**OWN_ENGINE, "ENGINE_COMMAND": f"""sh -c 'sleep 300 & exec "$@"' sh {FAKE_ENGINE}"""}
    async with queue_worker({**with_grandchild, "WORKER_LOOP": loop}) as worker:
        await worker.until(lambda: worker.queue.pings)
        children = worker.descendants()
        assert "sleep" in [child.name() for child in children]
        worker.process.kill()
        await until(lambda: not alive(children), explain=lambda: alive(children))


async def test_sigterm_finishes_running_jobs_and_one_that_is_being_handed_over(fake):
    async with queue_worker({"ENGINE_URL": fake.url}) as worker:
        running = worker.queue.put({"prompt": "Hi", "max_tokens": 100, "stream": True, "fake": {"gap": 0.03}})
        await worker.until(lambda: running.posts)
        worker.queue.hand_over = asyncio.Event()
        arriving = worker.queue.put(SHORT)
        await worker.until(lambda: arriving.taken)
        worker.process.terminate()
        await worker.until(lambda: "Stopping" in worker.log())
        worker.queue.hand_over.set()
        await worker.until(lambda: arriving.results)
        late = worker.queue.put(SHORT)
        assert await worker.exited() == 0
    assert text("".join(running.output)) == words(100)
    assert arriving.output
    assert late.taken is None


async def test_at_the_shutdown_deadline_a_begun_stream_fails_and_other_jobs_are_left_for_another_worker(fake):
    async with queue_worker({"ENGINE_URL": fake.url, "SHUTDOWN_TIMEOUT": 0.2}) as worker:
        silent = {"prompt": "Hi", "fake": {"fault": "silent"}}
        begun = worker.queue.put(STALLS)
        others = [worker.queue.put(silent), worker.queue.put({**silent, "stream": True})]
        await worker.until(lambda: begun.posts and fake.inside == 3)
        worker.process.terminate()
        assert await worker.exited() == 0
        assert worker.log().count("is left for another worker") == 2
    assert (begun.error["status"], "SHUTDOWN_TIMEOUT" in begun.error["message"]) == (503, True)
    assert [(job.posts, job.results) for job in others] == [([], []), ([], [])]


async def test_sigterm_while_loading_stops_the_engine():
    async with queue_worker({**OWN_ENGINE, "ENGINE_ARGS": "-m x --load 300"}, wait=False) as worker:
        await worker.until(lambda: "fake engine, pid" in worker.log())
        engine = engine_of(worker)
        worker.process.terminate()
        assert await worker.exited() == 0
    assert not alive([engine])


async def test_a_worker_that_was_frozen_past_its_deadlines_carries_on(fake):
    env = {"ENGINE_URL": fake.url, "STALL_TIMEOUT": 2, "POST_TIMEOUT": 2}
    async with queue_worker(env, command=[*STOKER, "worker"], queue=FakeQueue(hold=300)) as worker:
        job = worker.queue.put({"prompt": "Hi", "max_tokens": 40, "stream": True, "fake": {"gap": 0.1}})
        await worker.until(lambda: job.posts and worker.queue.open_polls)
        worker.process.send_signal(signal.SIGSTOP)
        await until(lambda: fake.calls[0].ended)  # nearly four seconds
        polls = worker.queue.polls
        worker.process.send_signal(signal.SIGCONT)
        await worker.until(lambda: job.results and worker.queue.polls > polls)
        assert text("".join(job.output)) == words(40)
        assert (await worker.run(SHORT)).output


@pytest.mark.parametrize("loop", ["stoker", "sdk"])
@pytest.mark.slow
async def test_either_loop_counts_tokens_as_health(fake, loop):
    async with queue_worker({"ENGINE_URL": fake.url, "WORKER_LOOP": loop, "STALL_TIMEOUT": 1}) as worker:
        job = worker.queue.put({"prompt": "Hi", "max_tokens": 400, "stream": True, "fake": {"gap": 0.02}})
        await worker.until(lambda: job.posts)
        fake.health_fault = 503  # the stream outlasts the next check and its patience
        await worker.until(lambda: job.results)
        fake.health_fault = None
        assert text(job.sse) == words(400) and "health check" not in worker.log()


async def test_the_sdk_loop_frees_the_slot_of_a_cancelled_job(fake):
    async with queue_worker({"ENGINE_URL": fake.url, "WORKER_LOOP": "sdk"}) as worker:
        job = worker.queue.put(STALLS)
        await worker.until(lambda: job.posts)
        worker.queue.stop(job)
        await worker.until(lambda: fake.calls[0].cut and f"job {job.id} cancelled" in worker.log())


@pytest.mark.parametrize("loop", ["stoker", "sdk"])
async def test_the_handler_runs_on_the_thread_that_imported_it(fake, tmp_path, loop):
    source = "import sqlite3\ndb = sqlite3.connect('')\nhandler = lambda _: next(db.execute('select 7'))[0]"
    (tmp_path / "handler.py").write_text(source)
    async with queue_worker(
        {"ENGINE_URL": fake.url, "WORKER_LOOP": loop}, command=[*STOKER, "worker"]
    ) as worker:
        assert (await worker.run(SHORT)).output == [7]
        worker.process.terminate()
        assert await worker.exited() == 0 and "Traceback" not in worker.log()
