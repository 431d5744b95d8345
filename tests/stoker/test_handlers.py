"""What a handler is given to work with, in every form of job, on the scripted engine."""

import asyncio
import importlib
import json

import pytest

from engine import Engine, LlamaCPPEngine
from examples import own_answer, redact, system_prompt
from handler import handler as plain
from stoker import hooks
from stoker.testing import ScriptedEngine
from tests.support.fake_queue import events
from tests.support.forms import CHAT, FORMS, jobs
from utils import JobInput
from utils.errors import EngineError

every_form = pytest.mark.parametrize(("form", "stream"), FORMS)
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def own_hooks(monkeypatch):
    monkeypatch.setattr(hooks, "_lifespans", {})
    monkeypatch.setattr(hooks, "_recorders", {})


@pytest.fixture
def retrieving(own_hooks):
    """That example registers a lifespan, which other tests in this process must not get."""
    return importlib.reload(importlib.import_module("examples.retrieve")).handler


@every_form
def test_a_system_prompt_and_the_rewritten_text_reach_the_engine(form, stream):
    engine = ScriptedEngine("Hello.")
    assert engine.run(system_prompt.handler, jobs("I am a@b.test", stream)[form]).text.endswith("Hello.")
    (sent,) = map(json.dumps, engine.requests)
    assert sent.count("Your name is Ada") == 1 and sent.index("Ada") < sent.index("I am [e-mail]")
    assert "a@b" not in sent


@pytest.mark.parametrize(
    "job",
    [
        {"messages": [{"role": "system", "content": [{"type": "text", "text": "Be brief."}]}, *HI]},
        {"route": "/v1/messages", "body": {"system": "Be brief.", "messages": HI}},
        {"route": "/v1/messages/count_tokens", "body": {"system": "Be brief.", "messages": HI}},
        {"route": "/v1/responses", "body": {"instructions": "Be brief.", "input": HI}},
    ],
)
def test_it_joins_the_callers_own_system_prompt(job):
    engine = ScriptedEngine()
    engine.run(system_prompt.handler, job)
    system, user = engine.requests[0]["messages"]
    assert 0 < json.dumps(system).index("Ada") < json.dumps(system).index("Be brief.") and user == HI[0]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/embeddings", {"input": ["a@b.test"]}),
        ("/v2/rerank", {"query": "a@b.test", "documents": ["a@b.test", {"text": "a@b.test"}]}),
        ("/tokenize", {"content": "a@b.test"}),
        ("/v1/chat/completions", {"messages": [{"role": "User", "content": "a@b.test"}]}),
        (
            "/v1/responses",
            {
                "input": [
                    {
                        "role": "user",
                        "content": [
                            {"type": "input_file", "file_data": "data:text/plain;base64,YUBiLnRlc3Q="}
                        ],
                    }
                ]
            },
        ),
        *(
            ("/v1/messages", {"messages": [{"role": "user", "content": [block]}]})
            for block in (
                {"type": "document", "title": "a@b.test", "source": {"type": "text", "data": "a@b.test"}},
                {
                    "type": "document",
                    "source": {"type": "base64", "media_type": "text/plain", "data": "YUBiLnRlc3Q="},
                },
                {
                    "type": "search_result",
                    "title": "",
                    "source": "",
                    "content": [{"type": "text", "text": "a@b.test"}],
                },
            )
        ),
        ("/v1/completions", {"prompt": ["Hi", "a@b.test"]}),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_text", "text": "a@b.test"}]}]},
        ),
    ],
)
def test_the_users_text_is_rewritten_wherever_it_stands(route, body):
    engine = ScriptedEngine()
    assert not engine.run(system_prompt.handler, {"route": route, "body": body}).error
    assert "[e-mail]" in str(engine.requests) and "a@b" not in str(engine.requests)


@pytest.mark.parametrize(
    "job", [{"prompt": [1, 2]}, {"route": "/infill", "body": {"input_prefix": "a@b.test"}}]
)
def test_what_the_handler_cannot_read_is_refused(job):
    engine = ScriptedEngine(settings={"EXTRA_ROUTES": "/infill"})
    assert (engine.run(system_prompt.handler, job).error.status, engine.requests) == (400, [])


def test_messages_can_be_read_as_turns_on_responses_too():
    async def handler(job):
        job_input = JobInput(job["input"])
        job_input.messages.insert(
            0, {"role": "system", "content": str([m["role"] for m in job_input.messages])}
        )
        async for output in LlamaCPPEngine().generate(job_input):
            yield output

    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    items = [*HI, call, {"type": "function_call_output", "call_id": "1", "output": "7"}]
    engine = ScriptedEngine()
    engine.run(handler, {"route": "/v1/responses", "body": {"input": items}})
    assert engine.requests[0]["messages"][0]["content"] == "['user', 'assistant', 'tool']"


@every_form
def test_a_match_that_spans_chunks_is_rewritten(form, stream):
    result = ScriptedEngine("Call 555-0199 or 555-0100").run(redact.handler, jobs("Hi", stream)[form])
    assert result.text.removeprefix("Hi") == "Call [number] or [number]" and "555-" not in str(result.outputs)


def test_rewritten_responses_are_numbered_without_a_gap():
    result = ScriptedEngine("555-0199").run(redact.handler, jobs("Hi", True)["/v1/responses"])
    sent = events("".join(result.outputs))
    assert [event["sequence_number"] for event in sent] == list(range(len(sent)))
    assert sent[-1]["response"]["output"][0]["content"][0]["text"] == "[number]"


@pytest.mark.parametrize("stream", [False, True])
def test_the_older_output_format_is_rewritten_too(stream):
    engine = ScriptedEngine("Call 555-0199", settings={"OUTPUT_FORMAT": "tokens"})
    assert engine.run(redact.handler, {"prompt": "Hi", "stream": stream}).text == "Call [number]"


@every_form
def test_an_answer_without_the_model_has_the_callers_form(form, stream):
    engine, job = ScriptedEngine(["Please write to our support team."]), jobs("A Refund?", stream)[form]
    own, models = (
        engine.run(own_answer.handler, job),
        ScriptedEngine([own_text := "Please write to our support team."]).run(plain, job),
    )
    assert own.text == models.text and own.text.endswith(own_text)
    assert (len(own.outputs), engine.requests, own.record.completion_tokens) == (len(models.outputs), [], 0)


def test_a_route_that_writes_no_text_gets_that_answer_as_a_refusal():
    result = ScriptedEngine().run(
        own_answer.handler, {"route": "/v1/embeddings", "body": {"input": "refund"}}
    )
    assert (result.error.status, result.error.message) == (400, "Please write to our support team.")


@every_form
def test_the_best_note_is_retrieved_and_every_call_is_counted(retrieving, form, stream):
    engine = ScriptedEngine()
    result = engine.run(retrieving, jobs("Where is lunch served?", stream)[form])
    assert [sent["route"] for sent in engine.requests[:3]] == ["/v1/embeddings"] * 2 + ["/v1/rerank"]
    assert "in the attic" in str(engine.requests[3]) and result.record.completion_tokens == 2


def test_a_chat_inside_the_handler_gives_text_and_its_failure_fails_the_job():
    async def handler(job):
        return await Engine().chat("Hi", stream=True) + await Engine().chat(HI)

    assert ScriptedEngine("a", "b").run(handler, {}).outputs == ["ab"]
    assert ScriptedEngine("a", EngineError("It broke.")).run(handler, {}).error.message == "It broke."


def test_hooks_run_on_the_jobs_loop_in_order_and_a_recorder_fails_no_job(own_hooks, caplog):
    seen = []

    @hooks.lifespan
    async def opened():
        await asyncio.sleep(0.01)
        seen.append(asyncio.get_running_loop())
        yield
        seen.append("closed")

    @hooks.on_job_end
    def broken(job):
        raise ValueError("a prompt")

    @hooks.on_job_end
    async def slow(job):
        await asyncio.sleep(0.01)
        seen.append((job.user, job.headers, job.outcome))

    result = ScriptedEngine().run(
        lambda _: seen == [asyncio.get_running_loop()], {"user": "ann"}, {"X-A": "b"}
    )
    assert result.outputs == [True] and seen[1:] == [("ann", {"x-a": "b"}, "completed"), "closed"]
    assert "on_job_end raised ValueError" in caplog.text and "raised ValueError: a prompt" not in caplog.text


def test_a_lifespan_that_fails_closes_the_earlier_ones_and_fails_the_job(own_hooks):
    closed = []

    @hooks.lifespan
    async def first():
        yield
        closed.append(True)

    @hooks.lifespan
    async def second():
        raise OSError("no database")
        yield

    error = ScriptedEngine().run(plain, {"prompt": "Hi"}).error
    assert closed and error.message == "The handler's lifespan second raised OSError: no database"
    with pytest.raises(TypeError, match="one `yield`"):
        hooks.lifespan(lambda: None)


def test_the_prompt_of_several_choices_is_charged_once_as_the_reply_says():
    result = ScriptedEngine("abcdef").run(plain, {"prompt": "one two", "n": 3})
    usage = result.outputs[0]["usage"]
    assert result.record.tokens_by_model == {"scripted": (usage["prompt_tokens"], usage["completion_tokens"])}


@every_form
def test_only_the_allowed_routes_are_open(retrieving, form, stream):
    engine = ScriptedEngine(settings={"ALLOWED_ROUTES": "V1/chat/completions/"})
    error = engine.run(retrieving, jobs("Hi", stream)[form]).error  # its own calls are not limited
    assert (
        error is None if form in (CHAT, "messages") else (error.type, error.status) == ("invalid_route", 400)
    )


def test_a_value_in_a_routes_stream_is_an_event_and_in_other_jobs_a_value():
    def outputs(job):
        return ScriptedEngine().run(lambda _: {"type": "note"}, job).outputs

    streams = jobs("Hi", True)
    assert outputs(streams[CHAT]) == ['data: {"type":"note"}\n\n']
    assert outputs(streams["/v1/messages"]) == ['event: note\ndata: {"type":"note"}\n\n']
    assert outputs(streams["prompt"]) == outputs(jobs("Hi", False)[CHAT]) == [{"type": "note"}]
