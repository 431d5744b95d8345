"""A real vLLM, set up as a worker-vllm endpoint would be. `make test-vllm` runs these."""

import contextlib
import json
import re
import shlex

import psutil
import pytest

from engine.backends.vllm import flags as vllm_flags
from engine.backends.vllm import variables as vllm_variables
from engine.models import find_folder
from stoker.all_settings import GROUPS
from tests.support import models
from tests.support.fake_queue import events, text
from tests.support.net import until
from tests.support.peft import peft_folder
from tests.support.serving import calling, program
from tests.support.vllm import vllm_command, vllm_env
from tests.support.worker import alive, queue_worker
from tests.system.conformance.rig import QUESTION, chat, running
from utils import deltas
from utils.errors import ConfigError
from utils.settings import DEMO_MODEL, Settings, other_workers

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

# What RunPod's form fills in for someone who changes nothing.
FORM = (
    "TOKENIZER_MODE=auto SKIP_TOKENIZER_INIT=False KV_CACHE_DTYPE=auto DISTRIBUTED_EXECUTOR_BACKEND=mp "
    "RAY_WORKERS_USE_NSIGHT=False PIPELINE_PARALLEL_SIZE=1 TENSOR_PARALLEL_SIZE=1 "
    "MAX_PARALLEL_LOADING_WORKERS=1 ENABLE_PREFIX_CACHING=False DISABLE_SLIDING_WINDOW=False SEED=0 "
    "MAX_NUM_BATCHED_TOKENS=None MAX_LOGPROBS=20 DISABLE_LOG_STATS=False QUANTIZATION= ENABLE_LORA=False "
    "MAX_LORAS=1 MAX_LORA_RANK=16 LORA_DTYPE=auto FULLY_SHARDED_LORAS=False DEVICE=auto "
    "SCHEDULER_DELAY_FACTOR=0 ENABLE_CHUNKED_PREFILL=True SWAP_SPACE=4 ENABLE_LOG_REQUESTS=False "
    "DISABLE_CUSTOM_ALL_REDUCE=False DEFAULT_BATCH_SIZE=50 RAW_OPENAI_OUTPUT=True "
    "OPENAI_RESPONSE_ROLE=assistant ENABLE_EXPERT_PARALLEL=False ENABLE_AUTO_TOOL_CHOICE=False"
)


def test_the_installed_flags_clash_with_no_setting_and_none_is_called_retired():
    table = vllm_flags.installed(shlex.split(vllm_command()), models.CACHE, derive=True)
    assert (table["dtype"], table["enforce-eager"], table["disable-log-stats"]) == ("value", "pair", "switch")
    variables = {flag.upper().replace("-", "_") for flag in table}
    own = {name.upper() for group in GROUPS for name in group.model_fields}
    assert variables & own <= vllm_variables.RESERVED
    assert not variables & other_workers.RETIRED.keys()


async def test_an_adapter_as_the_model_answers_by_default_on_its_base(tmp_path):
    env = {**vllm_env(), "MODEL_NAME": str(peft_folder(tmp_path / "tuned"))}
    async with running(env):
        replies = [await chat(model=name, max_tokens=8) for name in (None, "tuned")]
    assert [reply["model"] for reply in replies] == ["tuned", "tuned"]
    unnamed, named = (reply["choices"][0]["message"]["content"] for reply in replies)
    assert unnamed == named and "Paris" not in named


async def test_a_worker_vllm_endpoint_works_with_only_its_image_changed():
    env = {**vllm_env(), **dict(pair.split("=") for pair in FORM.split())}
    env |= {"OPENAI_SERVED_MODEL_NAME_OVERRIDE": "mine", "TRUST_REMOTE_CODE": "1", "QUANTIZATION": "None"}
    env |= {"VLLM_EXTRA_ARGS": "--max-logprobs 3", "HF_TOKEN": "hf_private", "LOG_LEVEL": "debug"}
    async with queue_worker(env, wait=False) as worker:
        await worker.until(lambda: worker.queue.polls, 800)

        async def result(job_input):
            return json.dumps((await worker.run(job_input)).results)

        answer = await result({"messages": QUESTION, "sampling_params": {"temperature": 0, "max_tokens": 8}})
        assert "Paris" in answer and "mine" in answer
        assert "max allowed: 3" in await result({"prompt": "1,", "sampling_params": {"logprobs": 5}})
        tools = {"input": "Hi", "max_output_tokens": 1, "tools": [{"type": "function", "name": "a"}]}
        assert "TOOL_CALL_PARSER" in await result({"route": "/v1/responses", "body": tools})
        assert "RUNNER" in await result({"route": "/v1/embeddings", "body": {"input": "Hi"}})
        assert "private" in await result({"messages": QUESTION, "guided_regex": "private(", "stream": True})

        await worker.until(lambda: "VLLMValidationError" in worker.log())
        assert "private" not in worker.log()
        assert "'trust_remote_code': True" in worker.log() and worker.log().count("SWAP_SPACE, ") == 1
        engine = worker.descendants()
        sockets = [one for process in engine for one in process.net_connections()]
        assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        worker.process.kill()
        await until(lambda: not alive(engine))


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"ENGINE_ARGS": "--no-such-flag"}, "unknown flag.*ENGINE_ARGS.*--no-such-flag"),
        ({"MAX_MODEL_LEN": "999999"}, "Lower MAX_MODEL_LEN.*8192"),
        ({"MODEL_NAME": "nobody/nothing", "LOAD_FORMAT": "dummy"}, "model is missing.*MODEL_NAME"),
    ],
    ids=["flag", "context", "model"],
)
async def test_a_failed_start_names_its_cause(env, cause):
    async with running({**vllm_env(), **env}) as supervisor:
        with pytest.raises(ConfigError, match=f"(?s){cause}"):
            await supervisor.link.ready()


async def test_it_embeds_and_reranks_beside_its_chat_model():
    sides = {"EMBEDDING_MODEL": models.EMBEDDING_MODEL, "RERANK_MODEL": models.RERANK_MODEL}
    find_folder(models.RERANK_MODEL, Settings(stoker_cache=models.CACHE))
    flags = dict.fromkeys(("EMBEDDING_ARGS", "RERANK_ARGS"), "--enforce-eager --dtype float32")
    long, documents = "many words " * 300, ["Cats sleep a lot.", "Paris is the capital of France."]
    async with program({**vllm_env(), **sides, **flags}) as server:
        await server.child.until(lambda: "Ready at" in server.child.log(), 800)
        assert len((await server.call("/v1/models")).said["data"]) == 3
        cut = await server.call("/v1/embeddings", {"input": ["Hi", long], "truncate": True, "dimensions": 8})
        assert [len(entry["embedding"]) for entry in cut.said["data"]] == [8, 8], cut.said
        assert "`input[1]`" in str((await server.call("/v1/embeddings", {"input": ["Hi", long]})).said)
        body = {"query": "What is the capital of France?", "documents": [*documents, long], "top_n": 2}
        best, second = (await server.call("/v2/rerank", body)).said["results"]
        assert best == {"index": 1, "relevance_score": pytest.approx(0.9998, abs=1e-3)}
        assert 0 < second["relevance_score"] < 0.01
        assert (await server.call("/v1/completions", {"prompt": "Hi", "max_tokens": 1})).status == 200


async def test_vllm_that_imported_during_its_download_serves_and_speculates(hub, tmp_path):
    folder = find_folder(DEMO_MODEL, Settings(stoker_cache=models.CACHE)).path
    hub.add("o/r", {file.name: file for file in folder.iterdir() if file.is_file()})
    env = {**vllm_env(), "MODEL_NAME": "o/r", "STOKER_CACHE": tmp_path / "cache", "NGRAM_SPECULATION": "on"}
    env["ENGINE_API_KEY"] = "the-engines-key"
    refrain = "red fish blue fish one fish two fish, " * 6
    async with queue_worker({**env, "HF_HUB_OFFLINE": None}, wait=False) as worker:
        job = await worker.run({"prompt": refrain, "max_tokens": 24, "temperature": 0}, timeout=600)
        assert job.output[0]["choices"][0]["text"].strip()[:40] in refrain
        assert any("-c" in child.cmdline() and "serve" in child.cmdline() for child in worker.descendants())
        port = re.search(r"--port (\d+)", worker.log())[1]
        async with calling(f"http://127.0.0.1:{port}") as engine:
            for route in ("/v1/completions", "/invocations", "/tokenize"):
                assert (await engine.call(route, {"prompt": "Hi"})).status == 401
            engine.session.headers["Authorization"] = "Bearer the-engines-key"
            assert any(
                count for name, count in (await engine.metrics()).items() if "accepted_tokens_total" in name
            )


async def test_streams_outlive_a_crash_and_one_under_a_grammar_fails():
    numbers = "".join(f" {number}," for number in range(1, 9))
    begun = {"role": "assistant", "content": numbers}
    chat = {"continue_final_message": True, "add_generation_prompt": False}
    chat["messages"] = [{"role": "user", "content": "Count."}, begun]
    bodies = [
        {"prompt": numbers, "logprobs": 1, "min_tokens": 40},
        {"prompt": numbers, "stop": ", 17, 18"},
        {**chat, "logprobs": True},
        {**chat, "stop": ", 17, 18"},
    ]
    common = {"temperature": 0, "max_tokens": 48, "stream": True, "stream_options": {"include_usage": True}}

    def put(body):
        route = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
        return worker.queue.put({"route": route, "body": common | body})

    def joined(job):
        chunks = events(job.sse)
        assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1 and "token_ids" not in job.sse
        whole = {}
        for chunk in chunks:
            deltas.add(whole, chunk)
        (choice,) = whole["choices"]
        logprobs = choice.get("logprobs") or {}
        tokens = logprobs.get("text_offset") or [entry["token"] for entry in logprobs.get("content", ())]
        counts = (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"])
        return deltas.choice_text(choice), choice["finish_reason"], tokens, counts

    async with queue_worker({**vllm_env(), "MAX_CONCURRENCY": "5"}, wait=False) as worker:
        unbroken = list(map(put, bodies))
        await worker.until(lambda: all(job.results for job in unbroken), 800)
        constrained = put({"prompt": numbers, "guided_regex": "[0-9, ]+", "max_tokens": 900})
        await worker.until(lambda: "10," in text(constrained.sse))
        broken = list(map(put, bodies))
        await worker.until(lambda: all("10," in text(job.sse) for job in broken))
        for process in worker.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "EngineCore" in process.name() + "".join(process.cmdline()):
                    process.kill()
        assert not any(job.results for job in broken)
        await worker.until(lambda: all(job.results for job in (constrained, *broken)), 800)
        assert not [job.error for job in broken if "error" in job.results[0]]
        assert list(map(joined, broken)) == list(map(joined, unbroken))
        assert constrained.error["status"] == 503
