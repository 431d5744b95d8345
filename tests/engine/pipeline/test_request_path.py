"""The engine classes against a fake server: routing, passing through, and faults."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web

from engine import LlamaCPPEngine, LlamaCPPOpenAIEngine
from tests.support import pictures
from tests.support.fake_engine import FakeEngine, words
from tests.support.fake_queue import text
from tests.support.net import free_port, serve, until
from utils import JobInput

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def _attach(fake, monkeypatch):
    monkeypatch.setenv("ENGINE_URL", fake.url)


async def generate(job_input, kind=LlamaCPPEngine):
    return [output async for output in kind().generate(JobInput(job_input))]


async def test_text_goes_to_completions_and_messages_to_chat(fake):
    (completion,), (chat,) = await generate({"prompt": "Hi", "max_tokens": 2}), await generate({"prompt": HI})
    assert completion["choices"][0]["text"] == words(2)
    assert chat["object"] == "chat.completion"
    assert [call.path for call in fake.calls] == ["/v1/completions", "/v1/chat/completions"]


async def test_the_model_is_looked_up_once_and_not_while_building(fake):
    LlamaCPPEngine(), LlamaCPPOpenAIEngine()
    await asyncio.gather(*(generate({"prompt": "Hi"}) for _ in range(5)))
    assert fake.other_calls == ["/v1/models"]
    assert {call.body["model"] for call in fake.calls} == {"paced"}


async def test_everything_else_reaches_the_engine_untouched(fake):
    image = [pictures.asking(pictures.part(pictures.saved(pictures.drawing())))]
    extras = {"tools": [{"type": "function"}], "reasoning_effort": "low", "mirostat": 2, "user": "ada"}
    await generate({"messages": image, **extras, "sampling_params": {"top_k": 4}, "max_batch_size": 2})
    assert fake.calls[0].body == {"messages": image, **extras, "top_k": 4, "model": "paced", "stream": False}


async def test_the_callers_body_is_not_changed():
    body = {"prompt": "Hi"}
    await generate({"openai_route": "/v1/completions", "openai_input": body}, LlamaCPPOpenAIEngine)
    assert body == {"prompt": "Hi"}


async def test_only_completions_get_a_default_limit(fake):
    for job_input in ({"prompt": "Hi"}, {"prompt": "Hi", "max_tokens": 200}, {"messages": HI}):
        await generate(job_input)
    assert [call.body.get("max_tokens") for call in fake.calls] == [1024, 200, None]


async def test_the_default_limit_never_causes_a_context_error(monkeypatch):
    async def complete(request):
        asked = (await request.json())["max_tokens"]
        if asked + 90 <= 100:
            return web.json_response({"choices": [], "asked": asked})
        message = f"maximum context length is 100 tokens. However, you requested {asked + 90} tokens "
        message += f"(90 in the messages, {asked} in the completion)."
        return web.json_response({"error": {"message": message}}, status=400)

    async with serve([web.post("/v1/completions", complete)]) as url:
        monkeypatch.setenv("ENGINE_URL", url)
        assert (await generate({"prompt": "Hi"}))[0]["asked"] == 10
        assert (await generate({"prompt": "Hi", "max_tokens": 50}))[0]["type"] == "context_length_exceeded"


async def test_a_stream_is_one_compact_string_per_event_however_its_bytes_are_cut():
    job_input = {"prompt": "Hi", "stream": True, "max_tokens": 3, "fake": {"split": True, "token": "é😀"}}
    *events, last = await generate(job_input)
    assert last == "data: [DONE]"
    assert text("".join(events)) == "é😀" * 3
    for event in events:
        compact = json.dumps(json.loads(event[6:]), separators=(",", ":"), ensure_ascii=False)
        assert event == f"data: {compact}\n\n"


@pytest.mark.parametrize(
    ("fault", "events", "status", "kind", "cause"),
    [
        ("refuse", 0, 400, "invalid_request_error", "the template does not parse"),
        ("error-event", 3, 500, "engine_error", "out of memory"),
        ("drop", 3, 502, "incomplete_stream", "ended early"),
        ("reset", 3, 503, "engine_unavailable", "closed the connection"),
        ("stall", 3, 503, "engine_timeout", "STALL_TIMEOUT"),
        ("silent", 0, 503, "engine_timeout", "STALL_TIMEOUT"),
    ],
)
async def test_a_broken_stream_ends_in_an_error_with_the_cause(
    fake, monkeypatch, fault, events, status, kind, cause
):
    monkeypatch.setenv("STALL_TIMEOUT", "1")
    *before, error = await generate({"prompt": "Hi", "stream": True, "fake": {"fault": fault, "gap": 0.01}})
    assert text("".join(before)) == words(events)
    assert (error["status"], error["type"]) == (status, kind)
    assert cause in error["error"]
    await until(lambda: fake.inside == 0)


FINISHED = 'data: {"choices":[{"text":"a","finish_reason":"stop"}]}\n\n'


@pytest.mark.parametrize(
    ("sent", "outcome"),
    [
        ('data: {"object":"error","message":"no memory"}\n\n', "no memory"),
        ('{"error":{"message":"no stream here"}}', "no stream here"),
        ('data: {"choices":[{"finish_reason":"error"}]}\n\ndata: [DONE]\n\n', "gave up"),
        ('data: {"choices":[null]}\n\n', "`choices`"),
        ("data: <html>\n\n", "not JSON"),
        (": ping\n\n", "STALL_TIMEOUT"),
        (f"data:\n\n{FINISHED}data: [DONE]\n\n", None),
    ],
)
async def test_odd_streams_from_a_minimal_server_that_pings_for_ever(monkeypatch, sent, outcome):
    async def complete(request):
        reply = web.StreamResponse()
        await reply.prepare(request)
        await reply.write(sent.encode())
        while not sent.startswith("{"):
            await asyncio.sleep(0.05)
            await reply.write(b": ping\n\n")
        return reply

    async def unknown(_):
        return web.Response(status=501)

    async with serve([web.post("/v1/completions", complete), web.get("/v1/models", unknown)]) as url:
        monkeypatch.setenv("ENGINE_URL", url)
        monkeypatch.setenv("STALL_TIMEOUT", "1")
        outputs = await generate({"prompt": "Hi", "stream": True})
    assert outcome in outputs[-1]["error"] if outcome else outputs == [FINISHED, "data: [DONE]"]


async def test_parameters_beside_a_routes_body_count_unless_it_names_them(fake):
    body = {"prompt": "Hi", "top_k": 1}
    await generate(
        {"route": "/v1/completions", "body": body, "top_k": 2, "sampling_params": {"max_tokens": 5.0}}
    )
    assert fake.calls[0].body == {**body, "max_tokens": 5, "model": "paced"}


async def test_a_plain_request_that_is_never_answered_fails_and_frees_its_slot(monkeypatch):
    monkeypatch.setenv("STALL_TIMEOUT", "1")
    monkeypatch.setenv("MAX_CONCURRENCY", "1")
    silent, good = await asyncio.gather(
        generate({"prompt": "Hi", "fake": {"fault": "silent"}}), generate({"prompt": "Hi", "max_tokens": 1})
    )
    assert silent[0]["type"] == "engine_timeout"
    assert good[0]["choices"][0]["text"] == words(1)


@pytest.mark.parametrize(
    "route",
    [
        "/slots",
        "/v1/models/",
        "/V1/MODELS",
        "/v1/models?x=1",
        "/v1/../props",
        "//127.0.0.1/x",
        "@127.0.0.1/",
        "x",
    ],
)
async def test_routes_match_exactly(fake, route):
    assert await generate({"openai_route": route, "openai_input": {"a": 1}}) == [{"error": "invalid route"}]
    assert fake.other_calls == []


async def test_extra_routes_open_a_route_but_never_for_managing_the_engine(fake, monkeypatch):
    monkeypatch.setenv("EXTRA_ROUTES", "/health, /detokenize, /lora-adapters")
    assert await generate({"route": "/health"}) == [{"status": "ok"}]
    (missing,) = await generate({"route": "/detokenize", "body": {"tokens": [1]}})
    assert (missing["status"], "does not serve /detokenize" in missing["error"]) == (404, True)
    assert (
        "manages the engine" in (await generate({"route": "/lora-adapters", "body": {"id": 0}}))[0]["error"]
    )
    assert fake.other_calls == ["/v1/models", "/detokenize"]


async def test_redirects_and_proxies_are_not_followed(fake, monkeypatch):
    async def redirect(_):
        raise web.HTTPTemporaryRedirect(f"{fake.url}/v1/completions")

    async with serve([web.post("/v1/completions", redirect)]) as url:
        monkeypatch.setenv("ENGINE_URL", url)
        monkeypatch.setenv("http_proxy", fake.url)
        assert "redirect" in (await generate({"prompt": "Hi"}))[0]["error"]
    assert fake.calls == fake.other_calls == []


@pytest.mark.parametrize(
    ("job_input", "field"),
    [
        ({}, "prompt"),
        ({"prompt": "Hi", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "Hi", "temperature": "hot"}, "temperature"),
        ({"prompt": "Hi", "top_p": float("nan")}, "top_p"),
        ({"prompt": "Hi", "max_tokens": 2**32 + 1}, "max_tokens"),
        ({"messages": [{"content": "Hi"}]}, "messages"),
        ({"prompt": "Hi", "n": 1000}, "n"),
        ({"openai_route": "/v1/chat/completions"}, "openai_input"),
        ({"openai_route": "/v1/chat/completions", "openai_input": {"prompt": "Hi"}}, "messages"),
    ],
)
async def test_a_wrong_request_never_reaches_the_engine(fake, job_input, field):
    (error,) = await generate(job_input)
    assert (error["status"], error["param"]) == (400, field)
    assert fake.calls == []


async def test_dotenv_gives_the_url_the_key_and_the_served_name(fake, monkeypatch):
    monkeypatch.delenv("ENGINE_URL")
    Path(".env").write_text(f"ENGINE_URL={fake.url}/v1\nENGINE_API_KEY=k\nSERVED_MODEL_NAME=mine\n")
    assert (await generate({"prompt": "Hi", "model": "mine"}))[0]["model"] == "mine"
    assert (fake.calls[0].headers["Authorization"], fake.calls[0].body["model"]) == ("Bearer k", "paced")
    assert [model["id"] for model in (await generate({"openai_route": "/v1/models"}))[0]["data"]] == ["mine"]


async def test_a_missing_engine_is_an_error_that_names_its_address(monkeypatch):
    monkeypatch.setenv("ENGINE_URL", url := f"http://127.0.0.1:{free_port()}")
    (error,) = await generate({"prompt": "Hi"})
    assert error["status"] == 503
    assert url in error["error"]


async def test_a_program_with_its_own_server_on_3098_needs_only_the_import(monkeypatch):
    monkeypatch.delenv("ENGINE_URL")
    program = """
import asyncio
from engine import LlamaCPPEngine
from utils import JobInput
engine = LlamaCPPEngine()
async def main():
    async for reply in engine.generate(JobInput({"prompt": "Hi", "max_tokens": 1})):
        print(reply["choices"][0]["text"])
asyncio.run(main())
asyncio.run(main())
"""
    async with serve(FakeEngine().routes(), port=3098):
        command = [sys.executable, "-W", "error::ResourceWarning", "-c", program]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (" w0\n w0\n", "")


@pytest.mark.parametrize(
    ("reused", "works_s", "sent"), [(True, 0, 2), (True, 0.5, 1), (False, 0, 1), (False, 0.5, 1)]
)
@pytest.mark.parametrize("stream", [False, True])
async def test_only_a_reused_connection_that_fails_at_once_is_tried_again(
    fake, monkeypatch, stream, reused, works_s, sent
):
    arrivals = []

    async def complete(request):
        if (await request.json())["prompt"] == "cut":
            arrivals.append(request)
            await asyncio.sleep(works_s)
            request.transport.abort()
        reply = web.json_response({"choices": []})
        if not reused:
            reply.force_close()
        return reply

    async with serve([web.post("/v1/completions", complete)]) as url:
        monkeypatch.setenv("ENGINE_URL", url)
        await generate({"prompt": "first"})
        (error,) = await generate({"prompt": "cut", "stream": stream})
    assert (error["type"], len(arrivals)) == ("engine_unavailable", sent)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", {"messages": HI, "tool_choice": {"type": "none"}}),
    ],
)
@pytest.mark.parametrize(
    "choice", [{}, {"delta": None}, {"delta": {"tool_calls": [{}]}}, {"delta": "secret"}]
)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_malformed_chunk_is_the_engines_error(monkeypatch, route, body, choice, stream):
    async def chat(_):
        return web.Response(text=f"data: {json.dumps({'choices': [choice]})}\n\n{FINISHED}")

    async with serve([web.post("/v1/chat/completions", chat)]) as url:
        monkeypatch.setenv("ENGINE_URL", url)
        monkeypatch.setenv("ENGINE", "llama.cpp")
        error = (await generate({"route": route, "body": {**body, "stream": stream}}))[-1]
    assert (error["status"], error["type"]) == (502, "engine_error") and "secret" not in error["error"]
