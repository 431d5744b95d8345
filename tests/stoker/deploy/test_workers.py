"""The test job of `stoker deploy`, on real workers."""

import asyncio
import math
import shutil
import signal
import sys

import pytest
from aiohttp import web

from stoker.clients import retries
from stoker.clients.target import Target
from stoker.deploy import calling
from tests.stoker.deploy.conftest import IMAGE, SMALL, pasted
from tests.support import containers, models
from tests.support.net import serve
from tests.support.worker import HANDLER, ROOT, Child
from utils.routes import CHAT, COMPLETIONS, EMBEDDINGS, MODELS, Task
from utils.settings import DEMO_MODEL

pytestmark = pytest.mark.real

STUCK = containers.running(
    [sys.executable, "-c", "import signal; print('loading \\x1b[2J\\r\\x9b hush-hush'); signal.pause()"]
)
# A test run that a shell has put in the background ignores SIGINT, and so would its children.
INTERRUPTIBLE = "import signal, stoker.cli; signal.signal(2, signal.default_int_handler); stoker.cli.main()"


def cancelled(plane):
    return [reply["status"] for _, path, _, _, reply in plane.exchanges if "/cancel/" in path]


def test_from_a_name_to_an_answer_and_back_to_nothing(deploy, plane):
    name = "it's $(touch pwned) `x` módel"
    plane.fail("POST /v2/ep1/run", 429)
    plane.fail("GET /v2/ep1/status", 503, times=8)
    words, env = (
        (DEMO_MODEL, "--yes", "--env", "FORM"),
        {"OPENAI_SERVED_MODEL_NAME_OVERRIDE": name, "FORM": "json"},
    )
    result = deploy(*words, **env)
    assert "***" not in result.stdout
    assert result.stdout.startswith(f"Base URL: {plane.url}/v2/ep1/openai/v1\n")
    answer = pasted(result)
    assert "Paris" in answer["choices"][0]["message"]["content"]
    assert answer["model"] == name

    again = deploy(*words, **env)
    assert "Nothing to change" in again.stderr and "was answered" in again.stderr
    assert again.stdout == result.stdout and plane.sent("PATCH") == []
    status = deploy(DEMO_MODEL, "--status").stdout
    assert "0 to 2" in status and "is idle" in status and "$0.25 today (UTC) and $7.50 in 30 days" in status
    deploy(DEMO_MODEL, "--delete", "--yes")
    assert plane.endpoints == {}


def test_a_failed_start_stops_the_endpoint_until_a_run_succeeds(deploy, plane):
    for _ in range(2):
        said = deploy(DEMO_MODEL, "--yes", ENGINE_ARGS="--api-key hush-hush --no-such-flag", code=1).stderr
        log, _, cause = said.partition("The log of worker")[2].partition("Error: The test job failed")
        assert "--no-such-flag" in log and "The worker cannot start" in cause and "--no-such-flag" in cause
        assert "cannot bill" in cause and "hush" not in said
        assert plane.endpoint["workers"] == {"min": 0, "max": 0, "idleTimeout": 300}
    assert [body["workers"]["max"] for body in plane.sent("PATCH")] == [0, 2, 0]
    assert "it is stopped" in deploy(DEMO_MODEL, "--status").stdout
    assert "was answered" in deploy(DEMO_MODEL, "--yes").stderr
    assert plane.endpoint["workers"]["max"] == 2
    plane.fail("/run$", 403)
    assert "left running" in deploy(DEMO_MODEL, "--yes", code=1).stderr  # now that it has served
    assert plane.endpoint["workers"]["max"] == 2


@pytest.mark.parametrize(
    ("words", "env", "field"),
    [([models.EMBEDDING_MODEL], {}, "data"), ([], {"RERANK_MODEL": models.RERANK_MODEL}, "results")],
)
@pytest.mark.slow
def test_a_worker_that_cannot_chat_gets_a_job_that_suits_it(deploy, plane, words, env, field):
    shutil.copy(ROOT / "test_input.json", ".")  # the stock question, which only a chat model could answer
    result = deploy(*words, "--yes", **env)
    assert len(plane.sent("/run$")) == 1 and pasted(result)[field]


def test_a_model_of_unknown_kind_is_asked_until_it_answers(deploy, plane):
    """As with a model that only the image holds, whose header the plan cannot read."""
    plane.container = containers.running(["env", f"MODEL_NAME={models.embedding_gguf()}", *HANDLER])
    assert pasted(deploy("org/missing", "--gpu", "L4", "--yes"))["data"]
    assert [job["input"]["openai_route"] for job in plane.sent("/run$")][:3] == [
        CHAT,
        COMPLETIONS,
        EMBEDDINGS,
    ]


def test_the_job_takes_a_route_that_is_allowed():
    for allowed, route in (([COMPLETIONS, EMBEDDINGS], COMPLETIONS), (["/tokenize"], MODELS)):
        assert [job["openai_route"] for job in calling.inputs_for([Task.GENERATION], allowed)] == [route]


def test_a_time_out_cancels_the_job_and_leaves_a_live_endpoint_running(deploy, create, plane):
    plane.container = STUCK
    create()
    said = deploy(SMALL, "--yes", "--timeout", "10", LOG_LEVEL="debug", code=1).stderr
    assert "no answer after 10 s" in said and "rolled back" in said and "left running" in said
    assert "LOG_LEVEL" not in plane.endpoint["env"]
    assert plane.endpoint["workers"]["max"] == 2
    assert cancelled(plane) == ["CANCELLED"]
    assert plane.sent("/run$")[0]["policy"] == {"ttl": 70_000}


@pytest.mark.parametrize(("health_is_known", "workers"), [(True, 0), (False, 2)])
def test_an_endpoint_that_appeared_late_is_new_to_the_next_run(deploy, plane, health_is_known, workers):
    plane.container = STUCK
    plane.fail("POST /v2/serverless$", lands_after=6)
    assert "has not appeared" in deploy(SMALL, "--yes", code=1).stderr
    plane.fail("/run$", 403)
    if not health_is_known:
        plane.fail("/health$", 404)
    assert "Nothing to change" in deploy(SMALL, "--yes", code=1).stderr
    assert plane.endpoint["workers"]["max"] == workers


def test_jobs_whose_receipts_were_lost_are_purged_or_named(deploy, plane):
    plane.container = STUCK
    plane.fail("/run$", 502, took_effect=True, times=math.inf)
    said = deploy(SMALL, "--yes", code=1).stderr
    assert "did not take the test job (502)" in said and "may wait" not in said
    assert [reply["removed"] for _, path, *_, reply in plane.exchanges if "purge" in path] == [7]
    assert "may wait in the queue" in deploy(SMALL, "--yes", code=1).stderr
    assert len(plane.sent("purge")) == 1  # an older endpoint's queue may hold the jobs of others


async def test_a_job_whose_submission_is_interrupted_is_named():
    arrived = asyncio.Event()

    async def take(request):
        arrived.set()
        await asyncio.wait([asking])
        return web.json_response({"id": "job"})

    async with serve([web.post("/v2/ep1/run", take)]) as url:
        caller = calling.QueueCaller(Target.parse(f"{url}/v2/ep1"), None)
        asking = asyncio.create_task(caller.ask({"prompt": "Hi"}, 60))
        await arrived.wait()
        asking.cancel()
        await asyncio.wait([asking])
        assert "may wait in the queue" in await caller.withdraw(is_new=False)


def test_an_endpoint_that_is_still_paused_is_waited_for(deploy, plane):
    plane.fail("/run$", 409, times=10)
    assert "was answered" in deploy(DEMO_MODEL, "--yes").stderr


def test_a_long_rate_limit_does_not_leave_an_endpoint_running(deploy, plane, monkeypatch):
    monkeypatch.setattr(retries, "MAX_DELAY_S", 0.01)
    plane.fail("/run$", 403)
    plane.fail("PATCH", 429, headers={"Retry-After": 61})
    assert "cannot bill" in deploy(SMALL, "--yes", code=1).stderr and plane.endpoint["workers"]["max"] == 0


def test_an_endpoint_that_cannot_be_stopped_is_said_to_bill(deploy, plane):
    plane.fail("/run$", 403)
    plane.fail("PATCH", 500, times=math.inf)
    assert "(ep1) COULD NOT BE STOPPED AND MAY BE BILLING" in deploy(SMALL, "--yes", code=1).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
async def test_an_interrupted_wait_shows_the_log_and_stops_the_endpoint(plane, user_env, number):
    plane.container, plane.holds_logs_open = STUCK, number == signal.SIGINT
    command = [
        sys.executable,
        "-c",
        INTERRUPTIBLE,
        "deploy",
        SMALL,
        "--image",
        IMAGE,
        "--api-url",
        plane.url,
        "--yes",
    ]
    with Child(command, user_env | {"ENGINE_API_KEY": "hush-hush"}) as child:
        await child.until(lambda: plane.sent("/status/") and "hush-hush" in plane.log())
        looks = len(plane.sent("/workers$"))
        await child.until(lambda: len(plane.sent("/workers$")) >= looks + 2)  # it has read the log by then
        child.process.send_signal(number)
        assert await child.exited() == 1
        assert r"| loading \x1b[2J\r\x9b ***" in child.log() and "it was interrupted" in child.log()
    assert plane.endpoint["workers"]["max"] == 0
    assert cancelled(plane) == ["CANCELLED"]
