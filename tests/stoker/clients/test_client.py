import json

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from stoker.clients import Client, Reply, RequestFailed, retries
from stoker.clients.errors import from_server
from stoker.clients.framing import Decoder
from tests.stoker.clients.servers import MockGenerate, answer, refusal, sse
from tests.support.fake_engine import words
from tests.support.net import free_port, serve
from utils.errors import ContextOverflow

HI = {"prompt": "Hi"}
VALUES = [{"text": "é\n\0 日本"}, {"text": ["data: [DONE]"]}]
FRAMINGS = {
    "sse": lambda e: f"data: {e}\n\n",
    "sse with CRLF, names and comments": lambda e: f": ping\r\nevent: x\r\ndata:{e}\r\n\r\n",
    "sse over two lines": lambda e: f"data: {e[:1]}\ndata: {e[1:]}\n\n",
    "NUL": lambda e: e + "\0",
    "newline": lambda e: e + "\n",
    "both": lambda e: e + "\n\0",
}


async def complete(url, body=HI, **options):
    async with Client(url, **options) as client:
        await client.find_model()
        return await client.complete(body)


@given(st.sampled_from(sorted(FRAMINGS)), st.lists(st.integers(0, 150)))
def test_events_survive_being_cut_anywhere(framing, cuts):
    raw = "".join(FRAMINGS[framing](json.dumps(v, ensure_ascii=False)) for v in VALUES).encode()
    edges, decoder = [0, *sorted(cuts), 999], Decoder()
    got = [v for i in range(len(edges) - 1) for v in decoder.feed(raw[edges[i] : edges[i + 1]])]
    assert got + decoder.close() == VALUES


async def test_an_indented_reply_with_infinity_is_read(server):
    server.script = lambda body, _: web.Response(
        text=json.dumps({**answer(body), "x": [1, -1e999]}, indent=2)
    )
    assert (await complete(server.url)).texts == ["re: Hi"]


async def test_the_model_is_the_first_listed_unless_given(server, queue):
    await complete(server.url)
    await complete(server.url, model="mine")
    assert [body["model"] for body in server.bodies] == ["paced", "mine"]
    assert server.other_calls == ["/v1/models"]
    await complete(queue.url)
    assert queue.jobs["job-1"] == {
        "openai_route": "/v1/completions",
        "openai_input": {"model": "queued", **HI},
    }


async def test_a_server_that_lists_no_models_is_sent_none(server):
    async with serve([web.post("/v1/completions", server.generate)]) as url:
        await complete(url)
    assert server.bodies == [HI]


async def test_a_stream_split_inside_characters_is_whole(fake):
    reply = await complete(
        fake.url, {**HI, "stream": True, "max_tokens": 3, "fake": {"split": 1, "token": "é"}}
    )
    assert (reply.texts, reply.finish_reasons, len(reply.text_times)) == (["ééé"], ["length"], 3)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("drop", "incomplete_stream"),
        ("reset", "connection_lost"),
        ("error-event", "http_500"),
        ("stall", "timeout"),
    ],
)
async def test_a_broken_stream_fails_and_keeps_what_came(fake, fault, kind):
    reply = Reply()
    async with Client(fake.url, timeout=1 if fault == "stall" else 60) as client:
        with pytest.raises(RequestFailed) as failed:
            await client.send({**HI, "stream": True, "fake": {"fault": fault}}, reply)
    assert (failed.value.type, reply.texts) == (kind, [words(3)])


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{}",
        "[]",
        "null",
        "<html>Sign in</html>",
        '{"choices": []}',
        '{"choices": "x"}',
        '{"choices": [{"text": 5, "finish_reason": "stop"}]}',
        '{"choices": [{"text": "", "finish_reason": null}]}',
        '{"choices": [{"text": "aa", "finish_reason": null}], "usage": {"completion_tokens": 0}}',
        '{"choices": [{"text": "a", "finish_reason": "abort"}]}',
        '{"object": "error", "message": "no", "code": 400}',
        '{"choices": [{"text": "a',
    ],
)
async def test_a_200_without_an_answer_is_an_error(server, text):
    server.script = lambda *_: web.Response(text=text)
    with pytest.raises(RequestFailed):
        await complete(server.url, retries=0)


async def test_fewer_answers_than_n_is_an_error(fake):
    with pytest.raises(RequestFailed, match="1 of the 2"):
        await complete(fake.url, {**HI, "n": 2})


async def test_passing_failures_are_retried_with_back_off(server, monkeypatch):
    def script(_, request):
        if len(server.bodies) == 3:
            request.transport.close()
        return {1: refusal(429, "slow", {"Retry-After": "7"}), 2: refusal(503, "x")}.get(len(server.bodies))

    class Clock:
        @staticmethod
        async def sleep(seconds):
            waits.append(seconds)

    waits, server.script = [], script
    monkeypatch.setattr(retries, "asyncio", Clock)
    assert (await complete(server.url)).texts == ["re: Hi"]
    assert waits[0] == 7 and len(waits) == 3 and waits[1] < waits[2]


@pytest.mark.parametrize(("status", "attempts"), [(400, 1), (501, 1), (500, 4)])
async def test_retries_are_bounded_and_only_for_passing_failures(server, status, attempts):
    server.script = lambda *_: refusal(status, "the cause")
    with pytest.raises(RequestFailed, match="the cause"):
        await complete(server.url, retries=3)
    assert len(server.bodies) == attempts


@pytest.mark.parametrize("route", ["/v1", "/v2/abc", "/generate"])
async def test_a_dead_address_is_named(route):
    with pytest.raises(RequestFailed, match=r"Cannot reach http://127\.0\.0\.1"):
        await complete(f"127.0.0.1:{free_port()}{route}")


async def test_a_refusal_says_how_to_give_a_key_and_never_shows_it(server):
    server.script = lambda _, request: refusal(401, f"bad \x1b[2J{request.headers.get('Authorization')}")
    with pytest.raises(RequestFailed, match=f"No key was sent.*--api-key.*OPENAI_BASE_URL to {server.url}"):
        await complete(server.url)
    with pytest.raises(RequestFailed, match=r"bad \[2JBearer \*\*\*.*--api-key"):
        await complete(server.url, api_key="a-long-secret")


async def test_a_redirect_is_not_followed(server):
    server.script = lambda *_: web.Response(status=307, headers={"Location": f"{server.url}/moved"})
    with pytest.raises(RequestFailed, match=r"redirects to .*/moved"):
        await complete(server.url, model="m")
    assert server.other_calls == []


LONG = "This model's maximum context length is 1000 tokens"


@pytest.mark.parametrize(
    ("message", "asked", "fits"),
    [
        (ContextOverflow.of(1000, 700, 500).message, 500, 300),
        (ContextOverflow.of(1000, 999, 500).message, 500, 1),
        (ContextOverflow.of(1000, 1000, 500).message, 500, None),
        (ContextOverflow.of(1000, None).message, 500, None),
        (ContextOverflow.of(1000, None, 500).message, 500, 400),
        (ContextOverflow.of(1000, None, 9000).message, 9000, 900),
        (
            f"{LONG}. However, you requested 1010 tokens (510 in the messages, 500 in the completion).",
            500,
            490,
        ),
        (
            f"{LONG}. However, you requested 1200 tokens (700 in your prompt; 500 for the completion).",
            500,
            300,
        ),
        (f"{LONG}. However, your messages resulted in 1300 tokens.", 500, None),
        (f"'max_tokens' is too large: 500. {LONG} and your request has 650 input tokens.", 500, 350),
        (f"{LONG}. However, your prompt contains at least 501 input tokens.", 500, 400),
        (f"{LONG}. However, your prompt contains at least 1001 input tokens.", 500, None),
        ("max_tokens=5000 cannot be greater than max_model_len=max_total_tokens=1000.", 5000, 900),
        ("max_tokens is too large: 9000. This model supports at most 4096 completion tokens", 9000, 4096),
        (
            "request (1531 tokens) exceeds the available context size (1024 tokens), try increasing it",
            500,
            None,
        ),
        ("`inputs` tokens + `max_new_tokens` must be <= 1000. Given: 800 `inputs` tokens and 500", 500, 200),
        ("`max_new_tokens` must be <= 256. Given: 500", 500, 256),
        ("`inputs` must have less than 1000 tokens. Given: 1200", 500, None),
        ("maximum context length", 500, 400),
        ("maximum context length", 100, None),
        ("maximum context length", None, None),
        ("out of memory", 500, None),
    ],
)
def test_what_fits_is_read_from_each_engines_words(message, asked, fits):
    assert retries.lowered(RequestFailed(message), asked) == fits


async def test_max_tokens_is_lowered_at_most_ten_times(server):
    server.script = lambda *_: refusal(500, "too long", code="context_length_exceeded")
    with pytest.raises(RequestFailed, match="too long"):
        await complete(server.url, {**HI, "max_completion_tokens": 2000})
    assert [body["max_completion_tokens"] for body in server.bodies] == list(range(2000, 999, -100))


@pytest.mark.parametrize(
    ("error", "kind", "status"),
    [
        ('{"message": "why", "type": "overloaded", "status": 429}', "overloaded", 429),
        ({"error": json.dumps({"message": "why", "type": "t", "status": 400})}, "t", 400),
        ("{'message': 'why', 'type': 'worker_error', 'code': None}", "worker_error", 500),
        ({"error": "why", "error_type": "validation"}, "validation", 422),
        ({"error": 'Job 1 failed: {"message": "why", "type": "t", "status": 400}'}, "t", 400),
        ({"detail": "why"}, "http_500", 500),
        ("why", "http_500", 500),
    ],
)
def test_errors_are_unwrapped(error, kind, status):
    assert from_server(error, 500).details() == {"message": "why", "type": kind, "status": status}


@pytest.mark.parametrize("stream", [False, True])
async def test_tgi_is_spoken_in_its_own_terms(stream):
    tgi = MockGenerate(tgi=True)
    async with serve(tgi.routes()) as url:
        body = {
            **HI,
            "max_tokens": 9,
            "temperature": 0,
            "top_p": 1,
            "stop": ["END"],
            "n": 2,
            "stream": stream,
        }
        reply = await complete(f"{url}/generate", body)
    assert (reply.texts, reply.finish_reasons) == ([" é two"] * 2, ["stop"] * 2)
    assert reply.usage == {"prompt_tokens": 4, "completion_tokens": 6, "total_tokens": 10}
    sent = {
        "max_new_tokens": 9,
        "stop": ["END"],
        "details": True,
        "do_sample": False,
        "return_full_text": False,
    }
    assert tgi.bodies == [{"inputs": "Hi", "parameters": sent}] * 2


@pytest.mark.parametrize("tgi", [False, True])
async def test_a_cut_generate_stream_fails(tgi):
    mock = MockGenerate(tgi=tgi)
    mock.cut = True
    async with serve(mock.routes()) as url:
        with pytest.raises(RequestFailed) as failed:
            await complete(f"{url}/generate", {**HI, "stream": True}, retries=0)
    assert failed.value.type == "incomplete_stream"


async def test_a_failed_poll_does_not_submit_the_job_again(queue):
    queue.poll_faults = [429, 502, 500]
    reply = await complete(queue.url, model="m")
    assert (reply.texts, reply.queue_delay_ms, queue.prompts) == (["re: Hi"], 40, ["Hi"])


async def test_a_queue_stream_is_checked_against_the_jobs_status(queue):
    text = sse({"choices": [{"text": "a"}]}, {"choices": [{"text": "b", "finish_reason": "stop"}]}, "[DONE]")
    queue.script = lambda _: {"status": "COMPLETED", "output": [text[:20], text[20:]]}
    assert (await complete(queue.url, {**HI, "stream": True})).texts == ["ab"]
    queue.script = lambda _: {"status": "FAILED", "error": "executionTimeout exceeded", "output": [text]}
    with pytest.raises(RequestFailed, match="executionTimeout"):
        await complete(queue.url, {**HI, "stream": True})


@pytest.mark.parametrize("status", ["COMPLETED", "FAILED", "CANCELLED", "TIMED_OUT"])
async def test_a_job_that_ends_with_no_output_is_an_error(queue, status):
    queue.script = lambda _: {"status": status}
    with pytest.raises(RequestFailed):
        await complete(queue.url, retries=0)


async def test_a_job_that_never_starts_times_out_and_is_cancelled(queue):
    queue.held = {"Hi"}
    with pytest.raises(RequestFailed, match="no progress"):
        await complete(queue.url, model="m", timeout=1)
    assert queue.cancelled == list(queue.jobs) == ["job-0"]
