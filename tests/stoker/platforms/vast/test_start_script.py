"""The worker as Vast starts it: Python 3.10, requirements.txt and then the SDK, `python -m worker`."""

import asyncio
import subprocess

import psutil
import pytest

from tests.stoker.platforms.vast import environment
from tests.support import models
from tests.support.vast import CALLER_KEY, CHAT, COMPLETIONS, MASTER_TOKEN, QUICK, vast_worker
from tests.support.worker import alive

pytestmark = pytest.mark.real

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
OPENING = "The capital of France is"


@pytest.fixture(scope="module")
def prepared():
    return environment.prepared()


def test_the_sdk_moves_no_pin_and_conflicts_with_none(prepared):
    python, before = prepared
    after = environment.installed(python)
    assert any(pin.startswith("runpod==") for pin in before)
    assert before - after == set()
    assert {pin.partition("==")[0] for pin in after - before} & {"vastai", "stoker"} == {"vastai"}
    environment.uv("pip", "check", "--python", python)


def test_every_module_imports_on_python_3_10(prepared, tmp_path):
    folder = environment.clone(tmp_path)
    names = [".".join(path.relative_to(folder).with_suffix("").parts) for path in folder.rglob("*.py")]
    names = [name.removesuffix(".__init__") for name in names if not name.endswith("__main__")]
    needs_openpyxl = [f"stoker.clients.inputs.{name}" for name in ("formats", "workbook", "worksheet")]
    names = [name for name in names if name not in needs_openpyxl]  # no worker installs the `tables` extra
    program = f"import sys; assert sys.version_info[:2] == (3, 10); import {', '.join(names)}"
    done = subprocess.run([prepared[0], "-c", program], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


async def test_a_clone_serves_the_official_client_from_llama_cpp(prepared, tmp_path):
    folder = environment.clone(tmp_path)
    handler = folder / "handler.py"
    edit = '    if job_input.messages:\n        job_input.openai_input["stop"] = ["."]\n    engine = '
    handler.write_text(handler.read_text().replace("    engine = ", edit, 1))
    env = {
        **QUICK,
        "MODEL_NAME": models.demo_gguf(),
        "ENGINE_COMMAND": models.llama_server(),
        "MAX_CONCURRENCY": 1,
        "MAX_MODEL_LEN": 4096,
        "PYTHONPATH": None,
    }
    async with vast_worker(env, command=[prepared[0], "-m", "worker"], cwd=folder) as vast:
        assert vast.scaler.latest("mtoken") == MASTER_TOKEN and vast.scaler.latest("loadtime") > 0
        engines = vast.child.descendants()
        ports = [c for p in (psutil.Process(vast.child.pid), *engines) for c in p.net_connections()]
        listening = {c.laddr for c in ports if c.status == psutil.CONN_LISTEN}
        assert {ip for ip, _ in listening} == {"127.0.0.1"}
        assert {vast.scaler.port, vast.scaler.second_port} <= {port for _, port in listening}

        await _answers_every_route(vast)
        await _refuses_for_good(vast)

        # The engine has one slot, so the second request is answered only if the first has let it go.
        endless = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True}
        async with vast.post(COMPLETIONS, endless) as response:
            assert (await response.content.readline()).startswith(b"data: {")
            response.close()
        await vast.child.until(lambda: " cancelled: " in vast.child.log())
        assert (
            await asyncio.wait_for(vast.status(COMPLETIONS, {"prompt": "Once", "max_tokens": 1}), 30) == 200
        )

        assert any("llama" in process.name() for process in engines)
        vast.child.process.terminate()
        assert await vast.child.exited() == 0, vast.child.log()
        assert not [process for process in alive(engines) if "llama" in process.name()]
        for private in ("France", "Paris", CALLER_KEY, MASTER_TOKEN[:7], "Traceback"):
            assert private not in vast.child.log()


async def _answers_every_route(vast):
    greedy = {"max_tokens": 12, "temperature": 0}
    chat = await vast.ask(CHAT, {"input": {"messages": QUESTION, **greedy}})
    # No full stop: the clone's handler.py has added one as `stop`.
    assert chat["response"]["choices"][0]["message"]["content"] == f"{OPENING} Paris"
    events = await vast.ask(COMPLETIONS, {"prompt": OPENING, "stream": True, **greedy}, stream=True)
    pieces = [event["choices"][0]["text"] for event in events["response"]]
    assert len(pieces) > 1 and "Paris" in "".join(pieces)

    tgi = {"inputs": OPENING, "parameters": {"max_new_tokens": 3}}
    text = (await vast.ask("/generate", tgi))["response"]["generated_text"]
    assert "Paris" in text
    assert (await vast.ask("/generate_stream", tgi, stream=True))["response"][-1]["generated_text"] == text
    legacy = await vast.ask("/generate", {"prompt": OPENING, "stream": True, **greedy}, stream=True)
    assert legacy["response"][-1]["text"][0].startswith(f"{OPENING} Paris")


async def _refuses_for_good(vast):
    jobs = vast.child.log().count(" job ")
    forged = vast.scaler.auth_data(signer="someone else")
    assert await vast.status(CHAT, {"messages": QUESTION}, auth_data=forged) == 401
    assert vast.child.log().count(" job ") == jobs
    assert forged["signature"] not in vast.child.log()

    routed = vast.scaler.routed
    too_long = await vast.ask(COMPLETIONS, {"prompt": "word " * 5000})
    assert too_long["status"] == 400 and "maximum context length" in too_long["text"]
    no_embeddings = await vast.ask("/v1/embeddings", {"input": "Hi"})
    assert 400 <= no_embeddings["status"] < 500 and "embeddings" in no_embeddings["text"]
    assert vast.scaler.routed == routed + 2
