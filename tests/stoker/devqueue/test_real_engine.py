"""`stoker dev` with no settings: Stoker's workers on llama.cpp, called by the official clients."""

import asyncio
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import aiohttp
import openai
import pytest
import runpod

import handler
from tests.stoker.devqueue.process import KEY, started, wait_for
from tests.support.net import free_port
from tests.support.worker import alive
from utils import sse
from utils.settings import DEMO_MODEL

pytestmark = pytest.mark.real

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
CHAT = {"messages": MESSAGES, "max_tokens": 12, "temperature": 0}
ENDLESS = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def dev(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    (project / "utils.py").write_text("raise ImportError('the project has a utils of its own')")
    with started(project, "--workers", "2", "--latency-ms", "10") as running:
        endpoint = running.ready().endpoint()
        wait_for(lambda: endpoint.health()["workers"]["ready"] == 2, running.log)
        yield running
        assert running.stop() == 0
        assert "Traceback" not in running.log()


@pytest.fixture
def client(dev):
    with openai.OpenAI(base_url=f"{dev.url}/v2/any-id/openai/v1", api_key=KEY, max_retries=0) as opened:
        yield opened


def engines(dev):
    return [process for process in dev.descendants() if process.name() == "llama-server"]


def text_of(chunks):
    events = [event.data for chunk in chunks for event in sse.parse(chunk)]
    assert events.pop() == b"[DONE]"
    return "".join(c["delta"].get("content") or "" for data in events for c in json.loads(data)["choices"])


def test_the_printed_curl_line_works(dev):
    line = re.search(r"curl .*", dev.log())[0]
    assert KEY not in line
    shell = subprocess.run(
        line, shell=True, env=os.environ | {"API_KEY": KEY}, capture_output=True, check=True
    )
    assert json.loads(shell.stdout)["output"][0]["choices"][0]["message"]["content"]


def test_endpoint_runs_and_streams(dev):
    endpoint = dev.endpoint()
    job = endpoint.run(CHAT | {"stream": True})
    assert "Paris" in endpoint.run_sync(CHAT)[0]["choices"][0]["message"]["content"]
    assert "Paris" in text_of(job.stream())
    assert job.status() == "COMPLETED"


async def test_asyncio_endpoint_spreads_jobs_over_workers_that_each_have_an_engine(dev):
    dev.endpoint()
    async with aiohttp.ClientSession() as session:
        endpoint = runpod.AsyncioEndpoint("any-id", session, api_key=KEY)
        jobs = [await endpoint.run(CHAT) for _ in range(4)]
        streamed = await endpoint.run(CHAT | {"stream": True})
        outputs = await asyncio.gather(*(job.output(timeout=120) for job in jobs))
        assert all("Paris" in output[0]["choices"][0]["message"]["content"] for output in outputs)
        assert "Paris" in text_of([chunk async for chunk in streamed.stream()])
        assert await endpoint.purge_queue() == {"removed": 0, "status": "completed"}
        assert (await endpoint.health())["jobs"]["inQueue"] == 0
    statuses = [dev.endpoint().rp_client.get(f"any-id/status/{job.job_id}") for job in jobs]
    assert len({status["workerId"] for status in statuses}) == 2
    assert len({engine.ppid() for engine in engines(dev)}) == 2


def test_cancelled_jobs_free_their_slots(dev):
    endpoint = dev.endpoint()
    jobs = [endpoint.run(ENDLESS) for _ in range(2)]
    assert next(jobs[0].stream()).startswith("data: ")
    assert [job.cancel()["status"] for job in jobs] == ["CANCELLED"] * 2
    assert endpoint.run_sync(CHAT, timeout=30)[0]["usage"]["completion_tokens"]


def test_openai_client(client):
    assert [model.id for model in client.models.list()] == [DEMO_MODEL]
    assert "Paris" in client.chat.completions.create(model=DEMO_MODEL, **CHAT).choices[0].message.content
    chunks = client.chat.completions.create(model=DEMO_MODEL, stream=True, **CHAT)
    assert "Paris" in "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_openai_client_retries_its_own_mistake_because_the_gateway_says_500(dev, client):
    failed = dev.endpoint().health()["jobs"]["failed"]
    with pytest.raises(openai.InternalServerError, match="invalid_request_error"):
        client.with_options(max_retries=1).chat.completions.create(
            model=DEMO_MODEL, messages=[{"role": "user"}]
        )
    assert dev.endpoint().health()["jobs"]["failed"] == failed + 2


def test_a_wrong_key_is_refused_in_each_clients_own_way(dev, client):
    dev.endpoint()
    with pytest.raises(RuntimeError, match="401"):
        runpod.Endpoint("any-id", api_key="wrong").health()
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_a_killed_workers_job_is_answered_and_its_engine_ends(dev):
    endpoint, before = dev.endpoint(), engines(dev)
    job = endpoint.run(ENDLESS | {"max_tokens": 100})
    status = f"any-id/status/{job.job_id}"
    worker_id = wait_for(lambda: endpoint.rp_client.get(status).get("workerId"))
    os.kill(int(re.search(rf"{worker_id} started as process (\d+)", dev.log())[1]), signal.SIGKILL)
    assert job.output(timeout=120)[-1].endswith("data: [DONE]\n\n")
    assert endpoint.rp_client.get(status)["retries"] == 1
    wait_for(lambda: len(alive(before)) == 1, dev.log)


async def test_rp_serve_api_serves_the_edited_handler(tmp_path, fake):
    source = Path(handler.__file__).read_text()
    (tmp_path / "mine.py").write_text(source.replace("yield output", "yield {'mine': output}"))
    port = free_port()
    flags = ("--rp_serve_api", "--rp_api_host", "127.0.0.1", "--rp_api_port", str(port))

    def call():
        with started(tmp_path, *flags, program=["mine.py"], ENGINE_URL=fake.url) as dev:
            assert dev.ready().url == f"http://127.0.0.1:{port}"
            return dev.endpoint().run_sync(CHAT)

    assert (await asyncio.to_thread(call))[0]["mine"]["choices"]


def test_an_engine_that_cannot_start_ends_the_command(tmp_path):
    with started(tmp_path, ENGINE_ARGS="--no-such-flag") as dev:
        assert dev.process.wait(240) == 1
        *_, cause, last_words = dev.log().split("\nError: ")
        assert "--no-such-flag" in cause and "has given up" in last_words
        assert "Traceback" not in dev.log() and "Ready at" not in dev.log()
