"""A real worker process between a fake queue and a fake engine."""

import asyncio
import contextlib
import json
import types
from pathlib import Path

import pytest

from stoker.platforms.runpod import queue as protocol
from tests.support.fake_engine import words
from tests.support.fake_queue import FakeQueue, events, text
from tests.support.net import serve
from tests.support.worker import STOKER, queue_worker

pytestmark = pytest.mark.processes

STALLS = {"prompt": "Hi", "stream": True, "fake": {"fault": "stall"}}


def stream(tokens, **fake):
    return {"prompt": "Hi", "max_tokens": tokens, "stream": True, "fake": fake}


@pytest.fixture
async def worker(fake):
    async with queue_worker({"ENGINE_URL": fake.url, "MAX_CONCURRENCY": 2, "POST_TIMEOUT": 2}) as child:
        yield child


async def test_wrong_jobs_fail_once_and_the_worker_goes_on(worker):
    for job_input, said in [
        ({"prompt": {"a": 1}}, "`prompt`"),
        ({}, "`input`"),
        ({"openai_route": "/slots"}, "EXTRA_ROUTES"),
        ({"prompt": "Hi", "fake": {"fault": "refuse"}}, "the template does not parse"),
    ]:
        job = await worker.run(job_input)
        assert said in job.error["message"]
        assert (job.error["status"], job.posts) == (400, [])
    job = await worker.run({"prompt": "\ud83d", "max_tokens": 2})
    assert job.output == job.posts
    assert job.output[0]["choices"][0]["text"] == words(2)


async def test_a_broken_stream_posts_an_error_event_and_then_fails(worker):
    for fault, tokens in [("error-event", 3), ("drop", 3), ("reset", 3), ("refuse", 0)]:
        job = await worker.run(stream(9, fault=fault, gap=0.01))
        assert text(job.sse) == words(tokens)
        assert events(job.sse)[-1] == {"error": job.error}
        assert "[DONE]" not in job.sse


async def test_the_first_token_goes_at_once_and_the_rest_merge_behind_it(worker, fake):
    worker.queue.faults["stream"].append(held := asyncio.Event())
    job = worker.queue.put(stream(20, gap=0.02))
    await worker.until(lambda: fake.calls and fake.calls[0].ended)
    await worker.run({"prompt": "Hi", "max_tokens": 1})  # by its end, the worker has read the first answer
    held.set()
    await worker.until(lambda: job.results)
    assert len(job.posts) == 2
    assert text(job.sse) == words(20)
    assert job.sse.endswith("data: [DONE]\n\n")
    assert job.output == job.posts

    capped = await worker.run({**stream(20), "max_batch_size": 3})
    assert max(post.count("data: ") for post in capped.posts) <= 3
    assert text(capped.sse) == words(20)


async def test_a_slot_is_free_before_its_upload_ends(worker, fake):
    held = asyncio.Event()
    worker.queue.faults["stream"].extend([held] * 6)
    jobs = [worker.queue.put({"prompt": "Hi", "max_tokens": 1}) for _ in range(6)]
    await worker.until(lambda: len(fake.calls) == 6)
    held.set()
    await worker.until(lambda: all(job.results for job in jobs))


async def test_the_concurrency_cap_holds_with_jobs_taken_ahead(fake):
    async with queue_worker({"ENGINE_URL": fake.url, "MAX_CONCURRENCY": 1, "PREFETCH": 3}) as worker:
        jobs = [worker.queue.put(stream(2, gap=0.01)) for _ in range(20)]
        await worker.until(lambda: all(job.results for job in jobs))
    assert fake.most_inside == 1


async def test_jobs_stay_queued_behind_long_ones_and_a_stop_frees_only_its_own_slot(worker, fake):
    first, second, third = (worker.queue.put(STALLS) for _ in range(3))
    await worker.until(lambda: {first.id, second.id} <= worker.queue.pinged)
    assert (fake.inside, third.taken) == (2, None)
    worker.queue.stop(first)
    await worker.until(lambda: third.posts)
    await worker.until(lambda: first.id not in worker.queue.pings[-1].get("job_id", ""))
    assert sorted(call.cut for call in fake.calls) == [False, False, True]
    assert first.results == []


async def test_a_stop_that_overtakes_its_job_still_stops_it(worker, fake):
    worker.queue.hand_over = asyncio.Event()
    job = worker.queue.put(STALLS)
    await worker.until(lambda: job.taken)

    def stop_polls():
        return sum("job-stop" in request[1] for request in worker.queue.requests)

    await worker.until(stop_polls)
    before = stop_polls()
    worker.queue.stop(job)
    await worker.until(lambda: stop_polls() > before and worker.queue.stops.empty())
    worker.queue.hand_over.set()
    await worker.until(lambda: f"job {job.id} cancelled" in worker.log())
    assert fake.inside == 0


async def test_posts_are_sent_again_in_order(worker):
    worker.queue.faults["stream"].extend(["busy", None, "busy", 429, None, 429])
    worker.queue.faults["done"].extend(["drop", 502, 429])
    job = await worker.run(stream(60, gap=0.02))
    assert text(job.sse) == words(60)
    assert job.output == job.posts


async def test_a_chunk_that_the_queue_may_have_taken_is_never_sent_again(worker):
    for fault in ("cut", "drop", "bad gateway", 500, 503):
        worker.queue.faults["stream"].extend([None, fault])
        job = await worker.run({**stream(5), "max_batch_size": 1})
        assert text(job.sse) == words(2 if fault in ("cut", "bad gateway") else 1)
        assert job.error["type"] == "delivery_error"
        assert events(job.sse)[-1] == {"error": job.error}

        worker.queue.faults["stream"].append(fault)
        plain = await worker.run({"prompt": "Hi", "max_tokens": 2})
        assert plain.output[0]["choices"][0]["text"] == words(2)
        assert plain.posts == (plain.output if fault in ("cut", "bad gateway") else [])


async def test_a_result_in_doubt_is_sent_again_and_stands_if_the_queue_refuses_the_repeat(worker):
    for faults in (["cut"], ["cut", 400], ["bad gateway", 429, 404]):
        worker.queue.faults["done"].extend(faults)
        job = await worker.run(stream(5))
        await worker.until(lambda: f"job {job.id} completed" in worker.log())  # noqa: B023
        assert job.results == [{"output": job.posts}]

    worker.queue.faults["done"].extend(["drop", 413])
    assert "status 413" in (await worker.run({"prompt": "Hi"})).error["message"]


async def test_a_finished_answer_outlasts_minutes_of_outage(monkeypatch):
    queue, waited_s, sleep = FakeQueue(), [], asyncio.sleep
    job = queue.put({})
    queue.faults["done"].extend([503] * 30)
    async with serve(queue.routes()) as url:
        for name, value in queue.worker_env(url).items():
            monkeypatch.setenv(name, value)
        stub = types.SimpleNamespace(sleep=lambda seconds: sleep(waited_s.append(seconds) or 0))
        monkeypatch.setattr(protocol, "asyncio", stub)
        monkeypatch.setattr(protocol.runpod_sdk, "credentials", lambda: ("w1", {}))
        async with contextlib.aclosing(protocol.QueueClient()) as client:
            await client.post_result(job.id, b'{"output":[1]}')
    assert job.output == [1] and sum(waited_s) > 300


async def test_a_job_of_millions_of_values_is_refused_alone(worker):
    wide, plain = (worker.queue.put({"prompt": "Hi", "more": [0] * count}) for count in (3_000_000, 1))
    await worker.until(lambda: wide.results and plain.results)
    assert wide.error["status"] == 413 and "2,000,000" in wide.error["message"] and plain.output


async def test_a_post_that_times_out_fails_a_stream_but_not_a_plain_job(worker):
    worker.queue.faults["stream"].append("hang")
    streamed = await worker.run(stream(5))
    assert "POST_TIMEOUT" in streamed.error["message"]
    assert words(5).startswith(text(streamed.sse))

    worker.queue.faults["stream"].append("hang")
    assert len((await worker.run({"prompt": "Hi"})).output) == 1


async def test_a_refused_result_is_replaced_by_a_short_failure(worker):
    worker.queue.faults["done"].append(400)
    job = await worker.run({"prompt": "Hi"})
    assert job.error["type"] == "delivery_error"
    assert "status 400" in job.error["message"]

    worker.queue.faults["done"].append(400)
    assert "`prompt`" in (await worker.run({"prompt": 7})).error["message"]


async def test_an_oversize_reply_fails_naming_size_and_limit(worker):
    job = await worker.run({"route": "/v1/embeddings", "body": {"input": "x", "dimensions": 2_500_000}})
    assert "30.0 MB" in job.error["message"]
    assert "20 MB" in job.error["message"]
    assert job.posts == []


@pytest.mark.slow
async def test_a_stream_too_large_to_repeat_completes_with_its_deltas_joined(worker):
    job = await worker.run(stream(20_000, token="x" * 300, padding="p" * 700))
    assert len(job.sse) > 20_000_000
    assert max(job.post_sizes) < 1_000_000
    assert len(json.dumps(job.output)) < 12_000_000
    assert text("".join(job.output)) == text(job.sse) == "x" * 6_000_000
    assert job.output[-1].endswith("data: [DONE]\n\n")


async def test_an_edited_handler_runs_under_the_loop_and_its_faults_fail_one_job(fake):
    Path("mine.py").write_text("""
async def handler(job):
    yield {"seen": job["input"]["n"]}
    if job["input"]["n"] == 1:
        raise KeyError("private words")
    if job["input"]["n"] == 2:
        yield object()
    if job["input"]["n"] == 3:
        yield {"error": "no"}
""")
    async with queue_worker(
        {"ENGINE_URL": fake.url}, command=[*STOKER, "worker", "--handler", "mine.py"]
    ) as worker:
        raised, unsendable, bare, good = [await worker.run({"n": n}) for n in (1, 2, 3, 4)]
        assert "private words" not in worker.log().replace('KeyError("private words")', "")
    assert (raised.error["status"], "KeyError" in raised.error["message"]) == (500, True)
    assert "JSON" in unsendable.error["message"]
    assert bare.error == {"message": "no", "type": "invalid_request_error", "status": 400}
    assert good.output == [{"seen": 4}]


async def test_a_handler_that_goes_wrong_fails_its_own_job_and_gives_the_slot_back(fake):
    Path("mine.py").write_text("""
import asyncio, sys
from engine import LlamaCPPEngine
from utils import JobInput

async def handler(job):
    outputs, count = LlamaCPPEngine().generate(JobInput(job["input"])), {"n": 0}
    async for output in outputs:
        for count["n"] in range(3):
            yield count
        match job["input"].get("then"):
            case "raise":
                raise ValueError
            case "exit":
                sys.exit("bad input")
            case "cancel":
                raise asyncio.CancelledError
""")
    env, command = {"ENGINE_URL": fake.url, "MAX_CONCURRENCY": 1}, [*STOKER, "worker", "--handler", "mine.py"]
    async with queue_worker(env, command=command) as worker:
        for then in ("raise", "exit", "cancel"):
            assert (await worker.run({**STALLS, "then": then})).error["type"] == "handler_error"
        assert (await worker.run({"prompt": "Hi"})).output == [{"n": 0}, {"n": 1}, {"n": 2}]

        # Several outputs are a stream to whoever reads /stream, though the job asked for none.
        for faults, posts in ((["drop"], []), ([None, "drop"], [{"n": 0}])):
            worker.queue.faults["stream"].extend(faults)
            job = await worker.run({"prompt": "Hi"})
            assert (job.error["type"], job.posts) == ("delivery_error", posts)


async def test_a_job_of_many_choices_counts_as_that_many_slots(fake):
    env = {"ENGINE_URL": fake.url, "ENGINE": "llama.cpp", "MAX_CONCURRENCY": 3}
    async with queue_worker(env, queue=FakeQueue(hold=0.05)) as worker:
        wide = worker.queue.put({**STALLS, "n": 3})
        await worker.until(lambda: fake.inside == 3 and not worker.queue.open_polls)
        pings = len(worker.queue.pings)
        await worker.until(lambda: len(worker.queue.pings) > pings + 1)
        behind = worker.queue.put(STALLS)
        await worker.until(lambda: len(worker.queue.pings) > pings + 2)
        assert behind.taken is None
        worker.queue.stop(wide)
        await worker.until(lambda: behind.posts)


@pytest.mark.parametrize("log_content", [False, True])
async def test_the_log_has_timings_and_content_only_on_request(fake, log_content):
    env = {
        "ENGINE_URL": fake.url,
        "ENGINE_API_KEY": "sesame-key",
        "LOG_CONTENT": log_content,
        "LOG_LEVEL": "debug",
    }
    async with queue_worker(env) as worker:
        job = await worker.run({**stream(3, token="answer-word"), "prompt": "prompt-word"})
        await worker.until(lambda: f"job {job.id} completed" in worker.log())
        log = worker.log()
    (line,) = [line for line in log.splitlines() if f"job {job.id} completed" in line]
    assert all(part in line for part in ("wait", "first token", "tokens/s"))
    assert log.count("Start-up:") == 3
    assert ("prompt-word" in log, "answer-word" in log, "sesame-key" in log) == (
        log_content,
        log_content,
        False,
    )


async def test_on_real_llama_cpp(llama_url):
    ask = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    async with queue_worker({"ENGINE_URL": llama_url}) as worker:
        plain = await worker.run({**ask, "max_tokens": 8})
        streamed = await worker.run({**ask, "max_tokens": 8, "stream": True})
        assert "2 slots, context 1024" in worker.log()
    assert "Paris" in plain.output[0]["choices"][0]["message"]["content"]
    assert "Paris" in text(streamed.sse)


@pytest.mark.parametrize("most", [1, 3])
async def test_no_more_polls_are_open_than_the_setting_allows(fake, most):
    class Counting(FakeQueue):
        def handed_over(self, job):
            seen.append(self.open_polls)

    seen, env = [], {"ENGINE_URL": fake.url, "MAX_CONCURRENCY": 16, "MAX_POLLS": most}
    async with queue_worker(env, queue=Counting(rtt=0.2)) as worker:
        jobs = [worker.queue.put(stream(1 + number % 16, gap=0.02)) for number in range(64)]
        await worker.until(lambda: all(job.results for job in jobs))
    assert max(seen) == most
