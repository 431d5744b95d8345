"""Other engines. The recipes are read from docs/vast.md, and only the port and the log's place change."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from engine.backends.vllm.log import PATTERNS
from engine.models.install import ensure_program
from tests.support import models
from tests.support.net import free_port, serve, until
from tests.support.tgi import ANSWER, StandIn
from tests.support.vast import CHAT, COMPLETIONS, QUICK, vast_worker
from tests.support.vllm import vllm_env
from tests.support.worker import ROOT, Child, alive

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TGI_BODY = {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 8}}


def recipe(engine, usual_port, port):
    page = (ROOT / "docs/vast.md").read_text()
    block = re.search(rf"### A template's own {engine}\s+```sh\n(.*?)```", page, re.DOTALL)[1]
    assert f":{usual_port}\n" in block
    env = dict(word.split("=", 1) for word in shlex.split(block.replace(str(usual_port), str(port))))
    return {**env, "VAST_LOG_FILE": Path(env["VAST_LOG_FILE"]).name}


def as_the_template_starts(command, env, **own):
    """A server that reads the recipe's variables, and writes to the recipe's log."""
    log = Path(env["VAST_LOG_FILE"])
    log.touch()
    return Child(["sh", "-c", 'exec "$@" >"$0" 2>&1', log, *command], {**env, **own})


async def leaves_the_engine_to_the_template(vast, server):
    assert not vast.child.descendants()
    assert "share the GPU" not in vast.child.log()
    vast.child.process.terminate()
    assert await vast.child.exited() == 0
    assert server.process.poll() is None


async def answers_the_four_routes(vast):
    greedy = {"max_tokens": 12, "temperature": 0}
    chat = await vast.ask(CHAT, {"messages": QUESTION, **greedy})
    assert "Paris" in chat["response"]["choices"][0]["message"]["content"]
    payload = {"input": {"prompt": TGI_BODY["inputs"], "stream": True, **greedy}}
    events = (await vast.ask(COMPLETIONS, payload, stream=True))["response"]
    assert "Paris" in "".join(event["choices"][0]["text"] for event in events)
    assert "Paris" in (await vast.ask("/generate", TGI_BODY))["response"]["generated_text"]
    events = (await vast.ask("/generate_stream", TGI_BODY, stream=True))["response"]
    assert "Paris" in events[-1]["generated_text"]
    assert "no load line" not in vast.child.log()


@pytest.mark.real
async def test_a_templates_own_llama_cpp():
    env = recipe("llama.cpp", 18000, free_port())
    # The template's `-hf MODEL_NAME` also names the model after it.
    model = ["-m", models.demo_gguf(), "--alias", env["MODEL_NAME"]]
    command = [models.llama_server(), *model, *env["LLAMA_ARGS"].split(), "--offline"]
    quick = {**QUICK, "VAST_BENCHMARK_CONCURRENCY": None, "LLAMA_MODEL": env["MODEL_NAME"]}
    with as_the_template_starts(command, env) as server:
        async with vast_worker({**env, **quick}) as vast:
            assert "8 at once" in vast.child.log()
            await answers_the_four_routes(vast)
            await leaves_the_engine_to_the_template(vast, server)


async def test_a_templates_own_vllm_is_benchmarked_at_its_own_limit(fake):
    env = recipe("vLLM", 18000, fake.url.rpartition(":")[2])
    flags = env["VLLM_ARGS"].split()
    host, port, sequences = (flags[flags.index(f) + 1] for f in ("--host", "--port", "--max-num-seqs"))
    assert env["ENGINE_URL"] == f"http://{host}:{port}"
    Path(env["VAST_LOG_FILE"]).write_text("INFO:     Application startup complete.\n")
    async with vast_worker({**env, **QUICK, "VAST_BENCHMARK_CONCURRENCY": None}) as vast:
        assert len(fake.calls) == 1 + int(sequences)
        assert not vast.child.descendants()


@pytest.mark.real
async def test_a_templates_own_ollama(tmp_path):
    port = free_port()
    env = recipe("Ollama", 11434, port)
    ollama = shutil.which("ollama") or ensure_program("ollama", "ollama", models.CACHE, cuda=False)
    own = {
        "HOME": str(tmp_path),
        "OLLAMA_MODELS": str(tmp_path / "models"),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
    }
    log = Path(env["VAST_LOG_FILE"])
    Path("Modelfile").write_text(f"FROM {models.demo_gguf()}\nPARAMETER num_thread 1\n")
    with as_the_template_starts([ollama, "serve"], env, **own) as server:
        await server.until(lambda: "Listening on" in log.read_text())
        # The demo model takes the recipe's name, so that nothing is pulled.
        subprocess.run([ollama, "create", env["MODEL_NAME"]], env=own, check=True, capture_output=True)
        assert f"OLLAMA_NUM_PARALLEL:{env['MAX_CONCURRENCY']} " in log.read_text()
        async with vast_worker({**env, **QUICK, "OLLAMA_MODEL": env["MODEL_NAME"]}) as vast:
            await answers_the_four_routes(vast)
            await leaves_the_engine_to_the_template(vast, server)


async def test_a_templates_own_tgi_that_starts_late_and_dies():
    port, tgi = free_port(), StandIn(max_total_tokens=2048)
    env = recipe("TGI", 5001, port)
    log = Path(env["VAST_LOG_FILE"])
    log.write_text('{"level":"INFO","fields":{"message":"Download file: model.safetensors"}}\n')
    async with vast_worker(env, wait=False) as vast:
        await vast.child.until(lambda: "Download file" in vast.child.log())
        async with serve(tgi.routes(), port):
            with log.open("a") as file:
                file.write(
                    '{"level":"INFO","message":"Connected","target":"text_generation_router::server"}\n'
                )
            await vast.ready()
            calls = [call for call in tgi.calls if call[0] != "/tokenize"]  # the probe for vision
            sent = [(path, len(body["inputs"].split()), body["parameters"]) for path, body in calls]
            assert sent == [("/generate", 250, {"max_new_tokens": 128, "details": True})] * (1 + 3 * 50)

            await answers_the_four_routes(vast)
            assert ("/generate", TGI_BODY) in tgi.calls
            assert (await vast.ask("/generate", TGI_BODY))["response"] == {"generated_text": "".join(ANSWER)}
            refused = await vast.ask("/generate_stream", {"inputs": ""}, stream=True)
            assert (refused["status"], refused["response"]["error_type"]) == (422, "validation")
        with log.open("a") as file:
            file.write("Error: ShardFailed\n")
        assert "Error: ShardFailed" in await vast.failure()


@pytest.mark.vllm
@pytest.mark.timeout(900)
async def test_a_vllm_that_stoker_starts():
    async with vast_worker({**vllm_env(), **QUICK}, wait=False) as vast:
        await vast.child.until(lambda: vast.scaler.latest("max_perf"), timeout=800)
        for lines in (PATTERNS.load, PATTERNS.info):
            assert re.search("|".join(lines), vast.child.log())
        assert not re.search("|".join(PATTERNS.error), vast.child.log())
        await answers_the_four_routes(vast)
        engines = vast.child.descendants()
        vast.child.process.terminate()
        assert await vast.child.exited() == 0
        await until(lambda: not alive(engines))
