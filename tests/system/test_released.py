"""What the user docs of a release show keeps working."""

import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest

from engine.backends import kind
from engine.backends.base import Backend
from stoker import cli, entry
from stoker.all_settings import GROUPS
from tests.support.serving import served
from tests.support.worker import ROOT
from utils import JobInput

NAMES = [
    line for line in Path(__file__).with_name("released_names.txt").read_text().splitlines() if line[0] != "#"
]
SETTINGS = """
    MODEL_NAME EMBEDDING_MODEL RERANK_MODEL MODEL_REVISION HF_TOKEN SERVED_MODEL_NAME LORA_ADAPTERS
    TRUST_REMOTE_CODE MAX_MODEL_LEN GPU_MEMORY_GB ALLOW_CPU ENGINE ENGINE_COMMAND ENGINE_ARGS ENGINE_URL
    EMBEDDING_ARGS EMBEDDING_URL RERANK_ARGS RERANK_URL ENGINE_API_KEY MAX_CONCURRENCY SHARE_PREFIXES
    NGRAM_SPECULATION PRELOAD_WEIGHTS PREFETCH MAX_POLLS DEFAULT_MAX_TOKENS EXTRA_ROUTES ALLOWED_ROUTES
    OUTPUT_FORMAT GENERATE_DELIMITER STARTUP_TIMEOUT STALL_TIMEOUT REQUEST_TIMEOUT POST_TIMEOUT
    SHUTDOWN_TIMEOUT MAX_RESTARTS REPORT_STARTUP_ERROR WORKER_LOOP STOKER_CACHE LOG_LEVEL LOG_FORMAT
    LOG_CONTENT API_KEY ALLOW_NO_KEY HOST PORT ENDPOINT_TYPE PORT_HEALTH HEALTH_CHECK_PATH CORS_ORIGINS
    MAX_WAITING WAIT_TIMEOUT KEEP_ALIVE MAX_BODY_MB ERROR_LINGER VAST_MAX_QUEUE_TIME VAST_TGI_MAX_QUEUE_TIME
    VAST_DEFAULT_WORKLOAD VAST_MAX_WORKLOAD VAST_BENCHMARK_ROUTE VAST_BENCHMARK_WORDS VAST_BENCHMARK_TOKENS
    VAST_BENCHMARK_CONCURRENCY VAST_BENCHMARK_RUNS VAST_LOG_FILE VAST_LOG_LOAD VAST_LOG_ERROR VAST_LOG_INFO
"""
CLIENT_FLAGS = (
    "--chat --embed --extra-body --model --api-key --dialect --timeout --format --column --encoding"
)
COMMANDS = {
    "batch": f"{CLIENT_FLAGS} --url --output -o --template --schema --choices --id-column --limit "
    "--dry-run --concurrency --system --system-column --n --max-tokens --temperature --stop "
    "--batch-size --openai-batch --price-per-hour --price-per-million --keep-going --retries",
    "bench": f"{CLIENT_FLAGS} --concurrency --rate --requests --input-tokens --output-tokens "
    "--length-spread --shared-prefix-tokens --prefixes --batch-size --prompts --seed --warmup "
    "--ignore-eos --best-of --logprobs --max-ttft-ms --max-tpot-ms --price-per-hour --json "
    "--plot --compare",
    "check": "--gpu --json --all --handler",
    "deploy": "--image --name --gpu --gpu-count --max-workers --disk --min-cuda --registry --env "
    "--send-hf-token --hf-secret --no-test --timeout --yes -y --dry-run --status --delete "
    "--api-url",
    "dev": "--host --port --workers --latency-ms --command --handler",
    "fetch": "--token-file",
    "run": "--chat --stream --handler",
    "serve": "--host --port --handler",
    "vast": "--handler",
    "worker": "--handler",
}
HANDLER_FLAGS = "--test_input --rp_serve_api --rp_api_host --rp_api_port --rp_api_concurrency --rp_log_level"
POSTS = """
    /v1/chat/completions /v1/completions /v1/embeddings /v1/responses /v1/messages /v1/messages/count_tokens
    /v1/rerank /rerank /v2/rerank /tokenize /generate /generate_stream /
"""
GETS = "/v1/models /info /health /ping /metrics /"
METRICS = """
    requests_total prompt_tokens_total completion_tokens_total wait_seconds_count first_token_seconds_count
    request_seconds_count requests_active requests_waiting slots engine_ready engine_restarts_total
    model_slots model_running model_ready model_restarts_total
"""
TARGETS = """
    run test lint docs pins test-conformance test-dialects lint-dockerfile image-test bench soak test-vast
    test-vllm test-offload test-frameworks bench-bare
"""


@pytest.mark.parametrize("line", NAMES)
def test_a_name_takes_the_arguments_that_it_took(line):
    place, *released = line.split()
    module, _, path = place.partition(":")
    found = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    if not released:
        return
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    now = [
        stars.get(one.kind, "") + one.name + "?" * (one.default is not one.empty)
        for one in inspect.signature(found).parameters.values()
        if one.name != "self"
    ]
    assert now[: len(released)] == released
    assert all(added.endswith("?") or added.startswith("*") for added in now[len(released) :])


def test_settings_flags_engines_and_make_targets():
    assert set(SETTINGS.split()) <= {name.upper() for group in GROUPS for name in group.model_fields}
    for name, flags in COMMANDS.items():
        assert set(flags.split()) <= {
            flag for one in cli.main.get_command(None, name).params for flag in one.opts
        }
    assert set(HANDLER_FLAGS.split()) <= set(re.findall(r"--\w+", entry._parser().format_usage()))
    assert all(issubclass(kind(name), Backend) for name in ("llama.cpp", "vllm", "ollama", "tgi"))
    assert set(TARGETS.split()) <= set(
        re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    )


def test_a_job_input_has_its_attributes():
    names = ("llm_input", "params", "openai_route", "openai_input", "stream", "messages")
    job = JobInput({"prompt": "Hi", "top_k": 1})
    assert [getattr(job, name) for name in names] == ["Hi", {"top_k": 1}, None, None, False, None]


async def test_routes_and_metrics(fake):
    async def handler(job):
        yield {"choices": [{"text": "a"}], "data": []}

    async with served(fake.url, handler) as server:
        for route in POSTS.split():
            assert (await server.call(route, {"inputs": "Hi"})).status == 200, route
        for route in GETS.split():
            assert (await server.call(route)).status == 200, route
        metrics = {name.split()[0] for name in await server.metrics()}
    assert {f"stoker_{name}" for name in METRICS.split()} <= metrics
