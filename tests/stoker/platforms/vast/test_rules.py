"""Unwrapping, workload, permanent failures and the benchmark's plan."""

import dataclasses
import functools
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.backends.llamacpp import LlamaCpp
from engine.backends.tgi import Tgi
from engine.backends.vllm import Vllm
from engine.calls.profile import Profile
from engine.runtime.machine import Machine
from stoker.dialects import errors
from stoker.platforms.vast import benchmark, failures
from stoker.platforms.vast.payload import unwrap, workload
from stoker.platforms.vast.settings import VastSettings
from tests.support.vast import CHAT, COMPLETIONS
from utils.errors import EngineError, EngineUnavailable, HandlerError, IncompleteStream
from utils.routes import Dialect
from utils.settings import Settings

DEFAULTS = VastSettings()


@pytest.mark.parametrize(
    ("route", "payload", "body"),
    [
        (COMPLETIONS, {"input": {"prompt": "a"}}, {"prompt": "a"}),
        (
            COMPLETIONS,
            {"input": {"prompt": "a", "n": 1}, "n": 2, "seed": 3},
            {"prompt": "a", "n": 1, "seed": 3},
        ),
        ("/generate", {"input": {"inputs": "a"}}, {"inputs": "a"}),
        ("/v1/embeddings", {"input": {"input": ["a"]}}, {"input": ["a"]}),
        ("/v1/responses", {"input": {"input": "a"}}, {"input": "a"}),
    ],
)
def test_a_wrapped_body_is_unwrapped(route, payload, body):
    assert unwrap(route, payload) == body


@pytest.mark.parametrize(
    ("route", "payload"),
    [
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/embeddings", {"input": {"prompt_string": "a"}}),
        ("/v1/responses", {"input": [{"role": "user", "content": "a"}]}),
        (CHAT, {"messages": [], "input": {"tenant": 1}}),
        ("/an/extra/route", {"input": {"prompt": "a"}}),
    ],
)
def test_a_body_keeps_an_input_of_its_own(route, payload):
    assert unwrap(route, dict(payload)) == payload


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        ({"max_tokens": 10}, 10),
        ({"max_completion_tokens": 10, "n": 3}, 30),
        ({"parameters": {"max_new_tokens": 10, "best_of": 2}}, 20),
        ({"max_tokens": 10, "prompt": ["a", "b"]}, 20),
        ({"max_tokens": 10, "prompt": [5, 6]}, 10),
        ({"max_tokens": None, "n": 2}, 512),
        ({"max_tokens": -1}, 256),
        ({"max_tokens": True}, 256),
        ({"max_tokens": 10**400}, 8192),
    ],
)
def test_workload_is_the_tokens_asked_for(body, tokens):
    assert workload(COMPLETIONS, body, DEFAULTS) == tokens


KEYS = st.sampled_from(["input", "parameters", "prompt", "n", "max_tokens", "max_new_tokens"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@given(st.dictionaries(KEYS, VALUES))
def test_any_payload_has_a_workload_within_the_cap(payload):
    assert 1 <= workload(CHAT, unwrap(CHAT, payload), DEFAULTS) <= 8192


def test_only_a_retry_of_the_same_request_makes_a_passing_failure_permanent():
    status, together = (
        functools.partial(failures.Failures().status, EngineUnavailable(""), 503, False),
        time.monotonic(),
    )
    assert [status(b"a", together) for _ in range(3)] == [503] * 3
    assert status(b"b", time.monotonic() + 1) == 503
    assert status(b"a", time.monotonic() + 1) == 424
    assert status(b"a", time.monotonic() + failures.REMEMBER_S + 1) == 503


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        (EngineError("bad grammar"), 424),
        (EngineError("CUDA out of memory"), 500),
        (IncompleteStream(""), 500),
        (HandlerError("The handler raised OutOfMemoryError: CUDA out of memory"), 500),
    ],
)
def test_tgi_routes_get_the_same_verdicts(error, verdict):
    shared = Vllm(Settings()).hits_every_request(error)
    shown, _ = errors.reply(Dialect.TGI, error)
    assert failures.Failures().status(error, shown, shared, b"a", time.monotonic()) == verdict


def test_the_benchmark_fits_the_context():
    assert benchmark.plan(DEFAULTS, Vllm(Settings()), 1024, 10) == benchmark.Plan(
        COMPLETIONS, 250, 500, 10, 3, True
    )
    small = benchmark.plan(DEFAULTS, Vllm(Settings()), 512, 10)
    assert 400 < small.words * 1.25 + small.tokens < 512


@pytest.mark.parametrize(
    ("backend", "slots", "asked", "sent"),
    [
        (LlamaCpp, 1, None, 1),
        (LlamaCpp, 8, None, 8),
        (LlamaCpp, 32, None, 32),
        (LlamaCpp, 8, 10, 10),
        (Vllm, 4096, None, 256),
        (Tgi, 64, None, 50),
        (Tgi, 16, None, 16),
    ],
)
def test_the_benchmark_fills_the_slots_once_unless_told_otherwise(backend, slots, asked, sent):
    settings = VastSettings(vast_benchmark_concurrency=asked)
    assert benchmark.plan(settings, backend(Settings()), None, slots).concurrency == sent


def test_a_score_belongs_to_one_model_engine_gpu_and_plan():
    plan = benchmark.plan(DEFAULTS, Vllm(Settings()), None, 8)
    same = {
        "plan": plan,
        "settings": Settings(model_name="org/a"),
        "engine": "vLLM",
        "profile": Profile({"m": "m"}, 8, listing=[{"id": "m", "created": 1}]),
        "machine": Machine(("RTX 4090",), 1),
    }
    path = benchmark.score_file(**same)
    path.write_text("12.5")
    restarted = Profile({"m": "m"}, 8, listing=[{"id": "m", "created": 2}])
    assert benchmark.score_file(**{**same, "profile": restarted}).read_text() == "12.5"
    for change in (
        {"settings": Settings(model_name="org/b")},
        {"settings": Settings(model_name="org/a", engine_args="--quantization fp8")},
        {"profile": Profile({"m": "m"}, 8, listing=[{"id": "m", "root": "org/b"}])},
        {"engine": "TGI"},
        {"machine": Machine(("H100",), 1)},
        {"machine": Machine(("RTX 4090",) * 2, 2)},
        {"plan": dataclasses.replace(plan, tokens=9)},
    ):
        assert not benchmark.score_file(**{**same, **change}).exists(), change
    for damaged in ("", "0", "nan"):
        path.write_text(damaged)
        assert not benchmark.score_file(**same).exists()
