"""A job's scope: its slots are free when it ends, and its outcome is the one that the caller saw."""

import asyncio
import contextlib
import contextvars
import gc
import logging
import re

import pytest
from aiohttp import web

from engine import LlamaCPPEngine
from engine.engines import Engines
from handler import handler as stock_handler
from stoker.jobs import Job
from tests.support.fake_engine import words
from tests.support.fake_queue import text
from tests.support.net import serve, until
from tests.support.serving import served
from tests.support.worker import queue_worker
from utils import JobInput, jsonio, sse
from utils.errors import EngineError, EngineUnavailable, InvalidRequest, StokerError
from utils.job import Shape
from utils.routes import COMPLETIONS
from utils.settings import Settings

STALLS = {"prompt": "Hi", "stream": True, "fake": {"fault": "stall"}}


@contextlib.asynccontextmanager
async def running(url, slots):
    async with Engines(Settings(engine_url=url, max_concurrency=slots)) as engines:
        await engines.ready()
        yield engines


@pytest.fixture
async def engines(fake):
    gc.disable()  # a slot must not wait for the collector
    async with running(fake.url, 1) as engines:
        yield engines
    gc.enable()


@pytest.fixture
def job_lines(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("stoker"), "propagate", True)
    caplog.set_level(logging.INFO, "stoker.jobs")
    return lambda: [line for line in caplog.messages if ": total " in line]


def generate(fields):
    return LlamaCPPEngine().generate(JobInput(fields))


async def answer(engines, handler, fields):
    with Job({"id": "j", "input": fields}, engines) as job:
        return [output async for output in job.outputs(handler)]


async def kept_in_a_cycle(job):
    holder = {"outputs": generate(job["input"])}
    holder["self"] = holder
    yield await anext(holder["outputs"])


async def read_by_a_task_left_behind(job):
    outputs = generate(job["input"])
    yield await anext(outputs)

    async def read_on():
        return [output async for output in outputs]

    job["input"]["task"] = asyncio.create_task(read_on())
    await asyncio.sleep(0)


async def fails_with_several_open(job):
    first, second = generate(job["input"]), generate(job["input"])
    yield await anext(first)
    job["input"]["task"] = asyncio.ensure_future(anext(second))  # it waits for the slot
    await asyncio.sleep(0)
    raise RuntimeError


@pytest.mark.parametrize("handler", [kept_in_a_cycle, read_by_a_task_left_behind, fails_with_several_open])
async def test_whatever_a_handler_leaves_open_ends_with_its_job(engines, fake, handler, job_lines):
    fields = dict(STALLS)
    with contextlib.suppress(StokerError):
        await answer(engines, handler, fields)
    assert (engines.link().scheduler.running, engines.link().scheduler.waiting) == (0, 0)
    assert " tokens/s" in job_lines()[0]
    await until(lambda: fake.calls[0].cut)
    if "task" in fields:
        assert "The job ended" in str(await fields["task"])


@pytest.mark.parametrize("route", ["/generate", "/generate_stream"])
async def test_a_stop_string_in_a_dialect_frees_the_slot_and_counts_the_tokens(
    engines, fake, route, job_lines
):
    kept = []

    async def handler(job):
        kept.append(generate(job["input"]))
        async for output in kept[0]:
            yield output

    body = {"inputs": "Hi", "parameters": {"stop": ["w1"], "max_new_tokens": 1000}}
    fake.gap = 0.05
    last = (await answer(engines, handler, {"route": route, "body": body}))[-1]
    assert (jsonio.loads(last[6:]) if isinstance(last, str) else last)["generated_text"] == " w0 w1"
    assert engines.link().scheduler.running == 0
    assert 2 <= int(re.search(r"(\d+) tokens,", job_lines()[0])[1]) < 1000
    await until(lambda: fake.calls[0].cut)


@pytest.mark.parametrize("guard", [contextlib.nullcontext, asyncio.Lock], ids=["freely", "behind-a-lock"])
@pytest.mark.parametrize(("slots", "jobs", "n"), [(1, 1, 1), (2, 2, 1), (2, 9, 1), (1, 3, 2)])
async def test_a_handler_may_call_the_engine_while_its_own_stream_is_open(fake, slots, jobs, n, guard):
    shared = guard()

    async def handler(job):
        async for output in generate(job["input"]):
            async with shared:
                asides = [generate({"prompt": "Is this safe?", "max_tokens": 1}) for _ in range(n)]
                for aside in await asyncio.gather(*map(anext, asides)):
                    assert aside["choices"][0]["text"] == words(1)
            yield output

    async with running(fake.url, slots) as engines:
        fields = {"prompt": "Hi", "max_tokens": 4, "stream": True}
        answers = await asyncio.gather(*(answer(engines, handler, fields) for _ in range(jobs)))
    assert [text("".join(outputs)) for outputs in answers] == [words(4)] * jobs
    assert fake.most_inside <= slots


async def test_a_nested_call_finishes_on_real_llama_cpp(llama_url):
    async def handler(job):
        outputs = generate(job["input"])
        yield await anext(outputs)
        (aside,) = [reply async for reply in generate({"prompt": "1, 2, 3,", "max_tokens": 2})]
        assert aside["usage"]["completion_tokens"] == 2
        async for output in outputs:
            yield output

    fields = {"prompt": "Once", "max_tokens": 12, "temperature": 0, "stream": True, "cache_prompt": False}
    async with running(llama_url, 1) as engines:
        nested, plain = await answer(engines, handler, fields), await answer(engines, stock_handler, fields)
    assert text("".join(nested)) == text("".join(plain)) != ""


async def test_errors_and_events_pass_the_handler_with_their_types(engines, monkeypatch):
    with pytest.raises(InvalidRequest):
        await answer(engines, stock_handler, {"prompt": "Hi", "n": 0})
    parsed, parse = [], sse.parse
    monkeypatch.setattr(sse, "parse", lambda text: (parsed.append(text), parse(text))[1])
    body = {"inputs": "Hi", "parameters": {"max_new_tokens": 2, "details": True}}
    (reply,) = await answer(engines, stock_handler, {"route": "/generate", "body": body})
    assert (reply["generated_text"], parsed) == (words(2), ["data: [DONE]\n\n"])


async def test_an_error_that_the_handler_changes_counts_as_changed(engines):
    async def handler(job):
        item = EngineUnavailable("secret").as_item()
        item.update(error="masked", status=418)
        yield item

    with pytest.raises(StokerError) as caught:
        await answer(engines, handler, {})
    assert (caught.value.message, caught.value.status) == ("masked", 418)


@pytest.mark.parametrize("flag", [1, 0, 1.0, "true", "False", "yes", "0", True, None])
@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "Hi"},
        {"prompt": "Hi", "body": {"stream": False}},
        {"route": COMPLETIONS, "body": {"prompt": "Hi"}, "sampling_params": {"stream": False}},
        {"openai_input": {"messages": [{"role": "user", "content": "Hi"}]}},
        {"route": "/v1/embeddings", "body": {"input": "Hi"}},
    ],
)
async def test_the_entry_point_and_the_engine_agree_on_whether_a_job_streams(engines, fields, flag):
    fields = {**fields, "stream": flag}
    wanted = flag in (1, "true", "yes")
    streamed = isinstance((await answer(engines, stock_handler, fields))[0], str)
    assert JobInput(fields).stream is wanted
    assert Shape(fields).stream is streamed is (wanted and "embeddings" not in fields.get("route", ""))


@pytest.mark.parametrize("stream", [False, True])
async def test_an_http_500_is_logged_and_counted_as_one(fake, stream, job_lines):
    async def handler(job):
        if stream:
            yield sse.frame({})
        yield {"a set": {1}}

    async with served(fake.url, handler) as server:
        assert (await server.call(COMPLETIONS, {"prompt": "Hi"})).status == (200 if stream else 500)
        assert (await server.metrics())[f"stoker_requests_total {COMPLETIONS} 500"] == 1
    (line,) = job_lines()
    assert " failed (500 handler_error)" in line


async def test_a_429_after_waiting_is_logged_as_one(fake, job_lines):
    async with served(fake.url, MAX_CONCURRENCY=1, WAIT_TIMEOUT=0.2) as server:
        async with server.open(COMPLETIONS, STALLS):
            assert (await server.call(COMPLETIONS, {"prompt": "Hi"})).status == 429
        await until(lambda: len(job_lines()) == 2)
    assert [line.split(" ", 2)[2].partition(": total")[0] for line in job_lines()] == [
        "failed (429 overloaded)",
        "cancelled",
    ]


async def test_a_result_that_the_queue_refuses_is_logged_as_a_failure_and_once(fake):
    async with queue_worker({"ENGINE_URL": fake.url}) as worker:
        worker.queue.faults["done"].append(400)
        job = await worker.run({"prompt": "Hi"})
        (line,) = [line for line in worker.log().splitlines() if f"job {job.id}" in line]
    assert job.error["type"] == "delivery_error" and " failed (502 delivery_error" in line


async def test_truncate_reaches_llama_cpp_only_by_way_of_the_handler(llama_url, monkeypatch):
    async def redacts(job):
        body = job["input"]["openai_input"]
        body["prompt"] = body["prompt"].replace("Rumpelstiltskin", "a word")
        async for output in stock_handler(job):
            yield output

    async with served(llama_url, redacts) as server:
        sent, open_request = [], server.link.client._open
        monkeypatch.setattr(
            server.link.client,
            "_open",
            lambda *call, **more: (sent.append(call), open_request(*call, **more))[1],
        )
        inputs = "Rumpelstiltskin " * 600 + "1, 2, 3, 4,"
        reply = await server.call(
            "/generate", {"inputs": inputs, "parameters": {"truncate": 9, "max_new_tokens": 2}}
        )
    assert (reply.said, reply.headers["x-prompt-tokens"]) == ({"generated_text": " 5"}, "9")
    assert "a word" in str(sent) and "Rumpel" not in str(sent)


async def test_a_task_that_outlives_its_job_and_calls_again_does_not_keep_the_job_open(engines, fake):
    async def insists():
        while "error" in (await anext(generate({"prompt": "Hi", "fake": {"fault": "silent"}}))):
            pass

    async def handler(job):
        job["input"]["task"] = asyncio.create_task(insists())
        await until(lambda: fake.inside)
        yield "done"

    fields = {}
    assert await answer(engines, handler, fields) == ["done"]
    await until(lambda: len(fake.calls) == 2)
    fields["task"].cancel()
    assert [call.cut for call in fake.calls] == [True, False]


async def test_a_task_started_outside_every_job_serves_them_all(engines):
    async def handler(job):
        call = anext(generate({"prompt": "Hi", "max_tokens": 2, "fake": {"gap": 0.05}}))
        job["input"]["task"] = contextvars.Context().run(asyncio.ensure_future, call)
        await until(lambda: engines.link().scheduler.running)
        yield "done"

    await answer(engines, handler, fields := {})
    assert (await fields["task"])["choices"][0]["text"] == words(2)


@pytest.mark.parametrize(
    "reply", [{"id": "x"}, {"choices": None}, [1], {"choices": [{"text": "a", "logprobs": "x"}]}]
)
@pytest.mark.parametrize("body", [{"inputs": "Hi"}, {"prompt": "Hi"}, {"prompt": "Hi", "stream": True}])
async def test_a_dialect_blames_a_malformed_reply_on_the_engine(reply, body):
    async def complete(request):
        streams = (await request.json())["stream"]
        return web.Response(text=sse.frame(reply)) if streams else web.json_response(reply)

    async with serve([web.post(COMPLETIONS, complete)]) as url, running(url, 1) as engines:
        with pytest.raises(EngineError) as caught:
            await answer(engines, stock_handler, {"route": "/generate", "body": body})
    assert caught.value.status == 502
