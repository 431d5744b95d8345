"""The vLLM backend's own logic. test_vllm_real.py and the conformance suite run it on a real vLLM."""

import logging
import re

import pytest

from engine.backends.vllm import replies, requests
from engine.backends.vllm.backend import Vllm
from engine.calls.profile import Profile
from engine.calls.request import Request
from engine.launch import Launch
from engine.runtime import diagnosis
from utils import deltas
from utils.errors import ConfigError, HostError, InvalidRequest, OutOfMemory
from utils.routes import CHAT, COMPLETIONS
from utils.settings import Settings
from utils.sse import Event

API = "(APIServer pid=1) ERROR 01-01 00:00:00 [serving.py:9] "
CORE = "(EngineCore pid=2) ERROR 01-01 00:00:00 [core.py:9] "
INFO = "(EngineCore pid=2) INFO 01-01 00:00:00 [core.py:1] "


def translated(path=CHAT, reads_guided=False, **body):
    request = Request(path, body)
    requests.translate(request, reads_guided)
    return request.body


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"guided_choice": ["a"]}, {"structured_outputs": {"choice": ["a"]}}),
        ({"guided_grammar": "g", "guided_regex": None}, {"structured_outputs": {"grammar": "g"}}),
        ({"n": 2, "best_of": 2, "temperature": 0}, {"n": 2, "temperature": 1, "top_k": 1}),
        ({"tools": [], "tool_choice": "auto", "best_of": 1, "made_up": 1}, {"made_up": 1}),
        ({"repeat_penalty": 1.2, "max_completion_tokens": 5}, {"repetition_penalty": 1.2, "max_tokens": 5}),
    ],
)
def test_fields_that_vllm_would_ignore_or_refuse_are_translated(given, sent):
    assert translated(**given) == sent


def test_no_limit_on_a_completion_does_not_become_sixteen_tokens():
    assert translated(COMPLETIONS, max_tokens=-1) == {"max_tokens": None}


def test_an_older_vllm_keeps_its_guided_fields():
    assert translated(reads_guided=True, guided_regex="a") == {"guided_regex": "a"}


@pytest.mark.parametrize(
    "body",
    [
        {"best_of": 3, "n": 2},
        {"early_stopping": True},
        {"functions": [{"name": "a"}]},
        {"guided_whitespace_pattern": " "},
        {"guided_regex": "a", "guided_json": {"type": "object"}},
    ],
)
def test_the_rest_are_refused_by_name(body):
    with pytest.raises(InvalidRequest) as caught:
        translated(**body)
    assert caught.value.param == next(iter(body))


QUOTING = [
    API + "Error in create_messages: private",
    API + "Traceback (most recent call last):",
    API + '  File "/lib/vllm/serving.py", line 8, in create',
    API + "ValueError: private is not valid",
    API + "private second line",
    "private, from a library that writes to stderr",
    "(APIServer pid=1) WARNING 01-01 00:00:01 [parser.py:3] Cannot parse 'private'",
    "(APIServer pid=1) INFO 01-01 00:00:02 [request_logger.py:3] Received request a: prompt: 'private'",
    CORE + "Failed to advance for tokens [private]",
    CORE + "RuntimeError: Worker failed with error 'private'",
    CORE + "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB (GPU 0)",
]


def test_the_log_keeps_where_and_what_failed_and_nothing_of_the_job():
    backend = Vllm(Settings())
    log = "\n".join(backend.log_line(line)[1] for line in QUOTING)
    assert "private" not in log
    for kept in ("Error in create_messages", QUOTING[2], "ValueError", "Worker failed with", QUOTING[-1]):
        assert kept in log


def test_the_log_is_whole_on_request_and_routine_lines_are_quiet():
    assert [Vllm(Settings(log_content=True)).log_line(line)[1] for line in QUOTING] == QUOTING
    health = '(APIServer pid=1) INFO:     127.0.0.1:5 - "GET /health HTTP/1.1" 200 OK'
    assert Vllm(Settings()).log_line(health) == (logging.DEBUG, health)


@pytest.mark.parametrize(
    ("flags", "printed", "named"),
    [
        ("--cpu-offload-gb 0", "device_config=cuda", None),
        ("", "device_config=cpu", "CPU build"),
        ("--cpu-offload-gb=0.5", "device_config=cuda", "CPU_OFFLOAD_GB"),
        ("", "non-default args: {'cpu_offload_gb': 10.0}", "CPU_OFFLOAD_GB"),
    ],
)
def test_any_use_of_the_cpu_is_noticed(flags, printed, named):
    share = Vllm(Settings()).why_on_cpu(Launch(["vllm", *flags.split()]), [INFO + printed], Profile({}, 1))
    assert named in share if named else share is None


@pytest.mark.parametrize(
    ("line", "kind", "setting"),
    [
        ("Please pass the argument `trust_remote_code=True` to allow", ConfigError, "TRUST_REMOTE_CODE"),
        ("KeyError: 'invalid tool call parser: nope", ConfigError, "TOOL_CALL_PARSER"),
        ("ValidationError: 1 validation error for CacheConfig", ConfigError, "ENGINE_ARGS"),
        ("but Transformers does not recognize this architecture", ConfigError, "MODEL_NAME or ENGINE"),
        (CORE + "ValueError: No available memory for the cache blocks.", OutOfMemory, "MAX_MODEL_LEN"),
        (CORE + "AssertionError: something new", HostError, "something new"),
    ],
)
def test_a_failed_start_shows_its_cause_from_under_the_tracebacks(line, kind, setting):
    notes = [INFO + "config: trust_remote_code=True", INFO + "If you run out of memory, lower the share"]
    error = diagnosis.diagnose("vLLM", 1, [*notes, line, *["  a frame"] * 50], Vllm.patterns)
    assert type(error) is kind and setting in error.message and line in error.message


@pytest.mark.parametrize(
    ("limit", "context", "reasons"),
    [
        (20, None, ["length", "tool_calls", "stop"]),
        (None, 30, ["length", "tool_calls", "stop"]),
        (50, 30, ["length", "tool_calls", "stop"]),
        (21, 100, ["tool_calls", "tool_calls", "stop"]),
        (None, None, ["tool_calls", "tool_calls", "stop"]),
    ],
)
async def test_a_call_that_the_limit_or_the_context_cut_ends_with_length(limit, context, reasons):
    request = Request(CHAT, {"tools": [{}], "max_tokens": limit})
    written = [("tool_calls", 20), ("tool_calls", 19), ("stop", 20)]

    choices = [{"finish_reason": reason, "token_ids": [7] * tokens} for reason, tokens in written]
    replies.mark_cut_calls({"choices": choices, "usage": deltas.usage(10, 59)}, request, context)
    assert [choice["finish_reason"] for choice in choices] == reasons

    async def ask(body):
        for reason, tokens in written:
            yield Event(None, {"choices": [{"finish_reason": reason}], "usage": deltas.usage(10, tokens)})

    events = Vllm(Settings()).finish(ask, request, Profile({}, 1, context))
    assert [event.data["choices"][0]["finish_reason"] async for event in events] == reasons


@pytest.mark.parametrize(
    "pattern", ["@", r"\S", r"\.com$", "^jane", "^(jane|joe)@", "^x|[|^$]|com$", r"^\w+@[^$]+$", r"\$|@"]
)
def test_a_pattern_may_match_anywhere_though_vllm_matches_the_whole_string(pattern):
    schema = {"properties": {"pattern": {"type": "string", "pattern": pattern}}}
    tool = {"function": {"name": "f", "strict": True, "parameters": schema}}
    body = translated(guided_json=schema, tools=[tool])
    for sent in (
        body["response_format"]["json_schema"]["schema"],
        body["tools"][0]["function"]["parameters"],
    ):
        for text in ("jane@example.com", "x jane", "", "com."):
            whole = re.fullmatch(sent["properties"]["pattern"]["pattern"], text)
            assert bool(whole) == bool(re.search(pattern, text)), text
    assert schema["properties"]["pattern"]["pattern"] == pattern
