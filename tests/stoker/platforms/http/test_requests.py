"""Statuses, streams and limits, on the fake engine."""

import asyncio
import gzip
import json

import pytest

from tests.support.fake_engine import words
from tests.support.fake_queue import events, text
from tests.support.net import until
from tests.support.serving import served

COMPLETIONS = "/v1/completions"
HI = {"prompt": "Hi", "max_tokens": 5}


async def test_a_reply_and_a_stream_carry_the_same_text(fake):
    async with served(fake.url) as server:
        plain = await server.call(COMPLETIONS, HI)
        stream = await server.call(COMPLETIONS, {**HI, "stream": True})
    assert plain.said["choices"][0]["text"] == text(stream.said) == words(5)
    assert stream.content_type == "text/event-stream"
    assert stream.said.endswith("data: [DONE]\n\n")


async def test_events_arrive_while_the_engine_still_generates(fake):
    body = {**HI, "stream": True, "fake": {"fault": "stall", "at": 1}}
    async with served(fake.url) as server, server.open(COMPLETIONS, body) as response:
        assert text((await response.content.readline()).decode()) == " w0"
        assert fake.inside == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_a_refusal_by_the_engine_keeps_its_status(fake, stream):
    async with served(fake.url) as server:
        response = await server.call(COMPLETIONS, {**HI, "stream": stream, "fake": {"fault": "refuse"}})
    assert response.status == 400
    assert response.said["error"]["message"] == "the template does not parse"


@pytest.mark.parametrize(("fault", "status"), [("drop", 502), ("error-event", 500), ("reset", 503)])
async def test_a_broken_stream_ends_with_an_error_event(fake, fault, status):
    async with served(fake.url) as server:
        response = await server.call(
            COMPLETIONS, {**HI, "stream": True, "fake": {"fault": fault, "gap": 0.01}}
        )
        assert (await server.metrics())[f"stoker_requests_total {COMPLETIONS} {status}"] == 1
    assert text(response.said) == words(3)
    assert events(response.said)[-1]["error"]["status"] == status
    assert "[DONE]" not in response.said


async def test_each_dialect_gets_its_own_error_body(fake):
    async with served(fake.url, API_KEY="k") as server:
        said = {
            route: (await server.call(route, HI)).said for route in (COMPLETIONS, "/v1/messages", "/generate")
        }
    assert said[COMPLETIONS]["error"]["code"] == "authentication_error"
    assert (said["/v1/messages"]["type"], said["/v1/messages"]["error"]["type"]) == (
        "error",
        "authentication_error",
    )
    assert set(said["/generate"]) == {"error", "error_type"}


async def test_only_listed_routes_reach_the_engine(fake):
    async with served(fake.url, EXTRA_ROUTES="/detokenize,/slots") as server:
        fake.other_calls.clear()
        assert (await server.call("/props")).status == 404
        assert (await server.call("/slots", {"action": "erase"})).status == 400
        wrong = await server.call(COMPLETIONS)
        assert (wrong.status, wrong.headers["Allow"]) == (405, "POST")
        assert fake.other_calls == []
        await server.call("/detokenize", {"tokens": [1]})
        assert fake.other_calls == ["/detokenize"]
        assert (await server.metrics())["stoker_requests_total other 404"] == 1


async def test_a_route_that_cannot_stream_answers_in_json(fake):
    async with served(fake.url) as server:
        response = await server.call("/v1/embeddings", {"input": "a", "stream": True})
    assert len(response.said["data"][0]["embedding"]) == 4


async def test_bad_bodies_are_refused_by_cause(fake):
    async def endless():
        for _ in range(200):
            yield b" " * 10_000

    cases = [
        ({"data": b"{"}, 400, "not JSON"),
        ({"data": b"[]"}, 400, "JSON object"),
        ({"data": b"{}"}, 400, "no fields"),
        ({"data": b'{"a":' + b"[" * 20_000 + b"]" * 20_000 + b"}"}, 400, "100 levels"),
        ({"data": b" " * 100_001}, 413, "100,000 bytes"),
        ({"data": endless()}, 413, "100,000 bytes"),
        (
            {"data": gzip.compress(b" " * 10**6), "headers": {"Content-Encoding": "gzip"}},
            413,
            "100,000 bytes",
        ),
        ({"data": b'{"prompt": {"a": 1}}'}, 400, "`prompt`"),
    ]
    async with served(fake.url, MAX_BODY_MB=0.1) as server:
        for options, status, cause in cases:
            response = await server.call(COMPLETIONS, **options)
            assert response.status == status and cause in response.said["error"]["message"]
        assert fake.calls == []
        assert (await server.call(COMPLETIONS, data=json.dumps(HI).encode("utf-16"))).status == 200


async def test_what_a_handler_returns_or_raises_is_the_answer(fake):
    async def custom(job):
        body = job["input"]["openai_input"]
        for output in body["outputs"]:
            yield output
        if body.get("raises"):
            raise KeyError("x")

    async with served(fake.url, custom) as server:
        assert (await server.call(COMPLETIONS, {"outputs": [{"a": 1}, 2]})).said == [{"a": 1}, 2]
        assert (
            await server.call(COMPLETIONS, {"outputs": [{"a": 1}], "stream": True})
        ).said == 'data: {"a":1}\n\n'
        assert (await server.call(COMPLETIONS, {"outputs": [{"error": "no"}]})).status == 400
        raised = await server.call(COMPLETIONS, {"outputs": [{"a": 1}], "raises": True})
    assert (raised.status, raised.said["error"]["type"]) == (500, "handler_error")


async def test_requests_past_the_waiting_room_get_429_at_once(fake):
    silent = {**HI, "fake": {"fault": "silent"}}
    async with served(fake.url, MAX_CONCURRENCY=1, MAX_WAITING=2) as server:
        held = [asyncio.create_task(server.call(COMPLETIONS, silent)) for _ in range(3)]
        await until(lambda: server.link.scheduler.waiting == 2 and fake.inside == 1)
        refused = await server.call(COMPLETIONS, HI)
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert (await server.call("/v1/models")).status == (await server.call("/ping")).status == 200
        metrics = await server.metrics()
        assert (metrics["stoker_requests_active"], metrics["stoker_requests_waiting"]) == (3, 2)
        for task in held:
            task.cancel()
        await until(lambda: not server.link.scheduler.waiting and not fake.inside)
        assert (await server.call(COMPLETIONS, HI)).status == 200


async def test_waiting_ends_at_its_deadline_and_running_does_not(fake):
    async with served(fake.url, MAX_CONCURRENCY=1, WAIT_TIMEOUT=0.25) as server:
        running = asyncio.create_task(server.call(COMPLETIONS, {**HI, "fake": {"fault": "silent"}}))
        await until(lambda: fake.inside)
        late = await server.call(COMPLETIONS, HI)
        assert late.status == 429 and "WAIT_TIMEOUT" in late.said["error"]["message"]
        assert not running.done() and len(fake.calls) == 1
        running.cancel()


async def test_a_request_waits_for_an_engine_that_loads(fake):
    fake.ready_at = float("inf")
    async with served(fake.url, wait=False) as server:
        early = asyncio.create_task(server.call(COMPLETIONS, HI))
        assert [(await server.call(route)).status for route in ("/ping", "/health", "/")] == [204, 503, 503]
        fake.ready_at = 0
        assert (await early).status == 200
        assert [(await server.call(route)).status for route in ("/ping", "/health", "/")] == [200] * 3
    fake.ready_at = float("inf")
    async with served(fake.url, wait=False, WAIT_TIMEOUT=0.25) as server:
        late = await server.call(COMPLETIONS, HI)
        assert (late.status, late.headers["Retry-After"]) == (503, "1")


async def test_metrics_count_requests_tokens_and_first_tokens(fake):
    async with served(fake.url) as server:
        await server.call(COMPLETIONS, HI)
        await server.call(COMPLETIONS, {**HI, "stream": True, "stream_options": {"include_usage": True}})
        await server.call("/ping")
        metrics = await server.metrics()
    assert {k: v for k, v in metrics.items() if k.startswith("stoker_requests_total")} == {
        f"stoker_requests_total {COMPLETIONS} 200": 2
    }
    assert metrics["stoker_prompt_tokens_total"] == metrics["stoker_completion_tokens_total"] == 10
    assert (metrics["stoker_first_token_seconds_count"], metrics["stoker_request_seconds_count"]) == (1, 2)
    assert (metrics["stoker_engine_ready"], metrics["stoker_slots"]) == (1, 8)
