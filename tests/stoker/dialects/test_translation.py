"""The job that the handler sees, and what is refused before it."""

import pytest

from tests.stoker.dialects.rig import Scripted, answer
from tests.support.fake_queue import events
from utils.errors import StokerError
from utils.settings import Settings

SCHEMA = {"type": "object", "properties": {}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}


def tgi(parameters, route="/generate", **more):
    return {"route": route, "body": {"inputs": "Hi", "parameters": parameters, **more}}


def test_the_handler_sees_a_completions_job_and_its_own_keys():
    handler = Scripted([" there"])
    outputs = answer(handler, {**tgi({"max_new_tokens": 7, "top_k": None, "unknown": 1}), "user": "u1"})
    body = {"prompt": "Hi", "max_tokens": 7, "temperature": 0, "top_p": 1, "stream": False}
    assert handler.inputs == [{"user": "u1", "openai_route": "/v1/completions", "openai_input": body}]
    assert outputs == [{"generated_text": " there"}]


@pytest.mark.parametrize(
    ("parameters", "engine", "expected"),
    [
        (None, None, {"temperature": 1}),
        ({"temperature": 1.0}, None, {"temperature": 0}),
        ({"temperature": 0.5}, None, {"temperature": 0.5}),
        ({"top_p": 0.9}, None, {"temperature": 1, "top_p": 0.9}),
        ({"do_sample": True}, "llama.cpp", {"temperature": 1, "top_k": 0, "min_p": 0}),
        ({"seed": 2**64 - 1}, None, {"seed": 3}),
        ({"adapter_id": "sql", "repetition_penalty": 1.2}, None, {"model": "sql", "repetition_penalty": 1.2}),
        ({"details": True}, "vLLM", {"logprobs": 1}),
        ({"details": True}, "OpenAI-compatible server", {"logprobs": None}),
        ({"truncate": 1}, "vLLM", {"truncate_prompt_tokens": 1}),
        ({"truncate": 100}, "Ollama", {"truncate_prompt_tokens": None, "prompt": "Hi"}),
        ({"grammar": {"type": "json", "value": SCHEMA}}, None, {"response_format": FORMAT}),
        (
            {"grammar": {"type": "json_schema", "value": {"schema": SCHEMA}}},
            None,
            {"response_format": FORMAT},
        ),
        ({"grammar": {"type": "regex", "value": "a+"}}, None, {"guided_regex": "a+"}),
    ],
)
def test_tgi_parameters(parameters, engine, expected):
    handler = Scripted(["a"])
    answer(handler, tgi(parameters), engine)
    assert {name: handler.body.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (tgi({"temperature": 0}), "temperature"),
        (tgi({"top_p": 1}), "top_p"),
        (tgi({"max_new_tokens": 0}), "max_new_tokens"),
        (tgi({"max_new_tokens": True}), "max_new_tokens"),
        (tgi({"stop": "."}), "stop"),
        (tgi({"stop": ["."] * 17}), "stop"),
        (tgi({"stop": ["." * 1001]}), "stop"),
        (tgi({"best_of": 2}), "best_of"),
        (tgi({"best_of": 2, "do_sample": True}, "/generate_stream"), "best_of"),
        (tgi({"watermark": True}), "watermark"),
        (tgi({"decoder_input_details": True}), "decoder_input_details"),
        (tgi({"typical_p": 0.5}), "typical_p"),
        (tgi({"truncate": 1}), "truncate"),
        (tgi({"grammar": {"type": "json", "value": "{"}}), "grammar"),
        (tgi([]), "parameters"),
        (tgi({}, inputs=""), "inputs"),
        ({"route": "/generate_stream", "body": {"prompt": "Hi"}}, "inputs"),
        ({"route": "/generate"}, "body"),
        ({"route": "/generate", "body": {"prompt": ["Hi"]}}, "prompt"),
        ({"route": "/generate", "body": {"prompt": "Hi", "n": 10**9}}, "n"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, param):
    handler = Scripted(["a"])
    with pytest.raises(StokerError) as refused:
        answer(handler, fields, "Ollama")
    assert (refused.value.status, refused.value.param, handler.inputs) == (400, param, [])
    assert param in refused.value.message


def test_the_root_route_answers_with_a_list_and_the_prompt():
    assert answer(Scripted([" a"]), tgi({}, "/")) == [[{"generated_text": "Hi a"}]]
    streamed = events("".join(answer(Scripted([" a"]), tgi({"return_full_text": False}, "/", stream=True))))
    assert streamed[-1]["generated_text"] == " a"
    assert answer(Scripted([" a"]), tgi({}, stream=True)) == [{"generated_text": " a"}]


def test_the_last_event_carries_the_last_token_or_an_end_token():
    at_limit = events("".join(answer(Scripted("ab"), tgi({"max_new_tokens": 2}, "/generate_stream"))))
    assert [event["token"]["text"] for event in at_limit] == ["a", "b"]
    ended = events("".join(answer(Scripted("ab", "stop"), tgi({}, "/generate_stream"))))
    assert [event["token"]["special"] for event in ended] == [False, False, True]


def test_best_of_picks_the_likelier_answer():
    scores = iter([("poor", -3.0), ("good", -1.0)])

    async def handler(job):
        text, score = next(scores)
        yield {"choices": [{"text": text, "logprobs": {"tokens": [text], "token_logprobs": [score]}}]}

    (reply,) = answer(handler, tgi({"best_of": 2, "do_sample": True, "details": True}))
    assert reply["generated_text"] == "good"
    assert [other["generated_text"] for other in reply["details"]["best_of_sequences"]] == ["poor"]


def test_text_that_a_handler_redacted_does_not_return_through_the_details():
    async def handler(job):
        scores = {"tokens": ["secret"], "token_logprobs": [-1.0], "top_logprobs": [{"secret": -1.0}]}
        yield {"choices": [{"text": "***", "logprobs": scores}]}

    (reply,) = answer(handler, tgi({"details": True, "top_n_tokens": 1}))
    assert reply["generated_text"] == "***" and "secret" not in str(reply)


def test_old_vllm_clients_defaults_are_dropped_and_other_fields_pass():
    handler = Scripted([" a"])
    body = {"prompt": "Hi", "use_beam_search": False, "top_k": -1, "best_of": 1, "stop": ".", "min_p": 0.1}
    assert answer(handler, {"openai_route": "/generate", "openai_input": body}, "vLLM") == [
        {"text": ["Hi a"]}
    ]
    kept = {"prompt": "Hi", "stop": ".", "min_p": 0.1}
    assert handler.body == {**kept, "temperature": 1, "top_p": 1, "stream": False}


@pytest.mark.parametrize("stream", [False, True])
def test_a_server_that_ignores_n_does_not_pass_the_bare_prompt_off_as_an_answer(stream):
    with pytest.raises(StokerError, match="1 of 2 answers") as failed:
        answer(Scripted([" a"]), {"route": "/generate", "body": {"prompt": "Hi", "n": 2, "stream": stream}})
    assert (failed.value.status, failed.value.param) == (400, "n")


def test_a_grammar_in_a_string_is_held_to_the_limit_on_values():
    grammar = {"type": "json", "value": '{"enum": [' + "0," * 2_000_000 + "0]}"}
    with pytest.raises(StokerError, match="must be a JSON schema"):
        answer(Scripted([" a"]), tgi({"grammar": grammar}))


@pytest.mark.parametrize("output", ["plain text", {"answer": 1}, {"choices": [1]}])
def test_a_handler_that_yields_no_completions_fails_the_job(output):
    with pytest.raises(StokerError) as failed:
        answer(lambda job: output, tgi({}))
    assert failed.value.type == "handler_error"


def test_output_format_leaves_routed_jobs_and_a_handlers_own_outputs_alone(monkeypatch):
    monkeypatch.setenv("OUTPUT_FORMAT", "Tokens")
    (reply,) = answer(Scripted(["a"]), {"openai_route": "/v1/completions", "openai_input": {"prompt": "Hi"}})
    assert reply["choices"][0]["text"] == "a"
    assert answer(lambda job: {"answer": 1}, {"prompt": "Hi"}) == [{"answer": 1}]
    monkeypatch.setenv("OUTPUT_FORMAT", "token")
    with pytest.raises(StokerError, match="OUTPUT_FORMAT='token' is not accepted"):
        Settings.load()
