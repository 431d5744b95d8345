"""Adapters on demand and several models, on real llama.cpp."""

import asyncio
import contextlib
import os

import psutil
import pytest

from engine.engines import Engines
from engine.launch import Launch
from engine.scheduler import policy
from tests.engine.models.helpers import tiny_llama
from tests.support import models
from tests.support.fake_queue import FakeQueue
from tests.support.net import until
from tests.support.peft import peft_files, peft_folder
from tests.support.worker import queue_worker
from tests.system.conformance.rig import complete, failure, joined, outputs, text
from utils.routes import MODELS
from utils.settings import DEMO_MODEL, Settings

pytestmark = pytest.mark.real

SMALL = {
    "MODEL_NAME": DEMO_MODEL,
    "SERVED_MODEL_NAME": "base",
    "MAX_MODEL_LEN": "256",
    "MAX_CONCURRENCY": "2",
}
ROOM_FOR_ONE = "1.5"
SEEDS = (4, 5, 0)  # of adapters whose first tokens differ, each by a clear margin
LONG = {"prompt": "1, 2, 3, 4, 5, 6, 7, 8, 9,", "max_tokens": 40}
COUNTED = "".join(f" {number}," for number in range(10, 20))


@contextlib.asynccontextmanager
async def worker(**env):
    async with Engines(Settings.load({**os.environ, **SMALL, **env})) as engines:
        await engines.ready()
        yield engines
        assert not any(supervisor.restarts for supervisor in engines.supervisors)


def other_model(tmp_path):
    """The demo model with an adapter always on stands for another model."""
    flags = f"--lora {models.lora_gguf(tmp_path, seed=SEEDS[0])}"
    return {"EXTRA_MODELS": f"other={DEMO_MODEL}", "EXTRA_MODEL_ARGS": flags}


async def said(model):
    reply = await complete(model=model, max_tokens=1)
    assert reply["model"] == model
    return text(reply)


async def listed():
    (reply,) = await outputs({"openai_route": MODELS})
    return [entry["id"] for entry in reply["data"]]


def servers():
    return [child for child in psutil.Process().children() if {"base", "other"} & set(child.cmdline())]


def kill_the_next_start(monkeypatch):
    start = Launch.start

    def killed(launch, label):
        monkeypatch.setattr(Launch, "start", start)
        process = start(launch, label)
        psutil.Process(process.pid).kill()
        return process

    monkeypatch.setattr(Launch, "start", killed)


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(policy, "TURN_TOKENS", 4)


async def test_adapters_come_and_go_and_each_always_answers_for_itself(tmp_path):
    for name, seed in zip("abc", SEEDS, strict=True):
        models.lora_gguf(tmp_path, name, seed)
    async with worker(LORA_SOURCES=str(tmp_path), MAX_LOADED_ADAPTERS="2"):
        first = {name: await said(name) for name in ("base", "a", "b", "a")}
        first["c"] = await said("c")
        assert len(set(first.values())) == 4
        assert await listed() == ["base", "a", "c"]
        names = ["b", "base", "c", "a", "b"]  # more than stay loaded
        assert await asyncio.gather(*map(said, names)) == [first[name] for name in names]

        refusal = await failure(said("d"))
        assert refusal.status == 404 and "base, or an adapter in LORA_SOURCES" in refusal.message
        assert (await failure(complete(lora=[{"id": 0, "scale": 1}]))).param == "lora"
        assert text(await complete(model="b", max_tokens=1, lora=[])) == first["b"]
        models.lora_gguf(tmp_path, "a", SEEDS[1])
        assert await said("a") == first["b"]


async def test_peft_adapters_come_from_a_folder_and_from_a_hub_owner_and_from_nowhere_else(tmp_path, hub):
    peft_folder(tmp_path / "adapters/local", SEEDS[0])
    peft_folder(tmp_path / "adapters/dora", use_dora=True)
    hub.add("acme/remote", peft_files(SEEDS[0]))
    hub.add("acme/whole-model", tiny_llama())
    hub.add("stranger/remote", peft_files())
    async with worker(
        MODEL_NAME=str(models.demo_gguf()), LORA_SOURCES="./adapters,acme", STOKER_CACHE="cache"
    ):
        refused = ["dora", "acme/none", "acme/whole-model", "stranger/remote"]
        local, remote, *refusals = await asyncio.gather(
            said("local"), said("acme/remote"), *(failure(said(name)) for name in refused)
        )
        assert local == remote != await said("base")
        assert [refusal.status for refusal in refusals] == [400, 404, 404, 404]
        assert "DoRA" in refusals[0].message
    assert [path.name for path in (tmp_path / "cache/hub").glob("models--*")] == ["models--acme--remote"]


async def test_a_stream_outlives_a_load_and_a_broken_adapter_fails_only_its_own_jobs(tmp_path):
    whole = models.lora_gguf(tmp_path, "good", SEEDS[0]).read_bytes()
    (tmp_path / "cut.gguf").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "odd.gguf").write_bytes(whole.replace(b"weight.lora_b", b"weight.lora_c"))
    (tmp_path / "other.gguf").write_bytes(
        whole.replace(b"\x04" + bytes(7) + b"lora", b"\x04" + bytes(7) + b"dora")
    )
    async with worker(LORA_SOURCES=str(tmp_path)) as engines:
        scheduler = engines.link().scheduler
        stream = asyncio.create_task(complete(joined, **LONG))
        await until(lambda: scheduler.running)
        broken = (failure(said(name)) for name in ("cut", "odd", "other"))
        good, *refusals = await asyncio.gather(said("good"), *broken)
        assert good != await said("base")
        assert [refusal.status for refusal in refusals] == [400, 400, 400]
        assert "does not start with it" in refusals[-1].message
        assert not any("/" in refusal.message for refusal in refusals[::2])
        assert (text(await stream), (await stream)["usage"]["completion_tokens"]) == (COUNTED, 40)
        assert scheduler.preemptions

        process = engines.main._process
        assert (await failure(said("other"))).status == 400 and engines.main._process is process


async def test_an_adapter_outlives_a_failed_load_a_crash_and_damage_to_its_file(tmp_path, monkeypatch):
    path = models.lora_gguf(tmp_path, "kept", SEEDS[0])
    async with worker(LORA_SOURCES=str(tmp_path)) as engines:
        kill_the_next_start(monkeypatch)
        before = await said("kept")
        stream = asyncio.create_task(complete(model="kept", max_tokens=1))
        await until(lambda: engines.loader.adapters.entries[0].needs or stream.done())
        psutil.Process(engines.main._process.pid).kill()
        await until(lambda: engines.main.restarts)
        path.write_bytes(b"a copy in progress")
        assert text(await stream) == before
        assert (await failure(said("kept"))).status == 400 and await said("base") != before
        engines.main.restarts = 0


async def test_models_that_fit_together_are_loaded_together(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_MODEL", str(models.demo_gguf()))  # the main model's alone
    async with worker(**other_model(tmp_path), GPU_MEMORY_GB="8") as engines:
        await until(lambda: engines.links[1].profile)
        assert await said("base") != await said("other")
        assert sorted("LLAMA_ARG_MODEL" in server.environ() for server in servers()) == [False, True]
        assert not engines.loader.models.swaps
        refusal = await failure(said("gpt-4"))
        assert refusal.status == 404 and "base, other" in refusal.message


async def test_models_that_do_not_fit_together_take_turns_and_no_answer_is_lost(tmp_path, monkeypatch):
    async with worker(**other_model(tmp_path), GPU_MEMORY_GB=ROOM_FOR_ONE, SWAP_WAIT="0") as engines:
        assert await listed() == ["base", "other"] and not engines.loader.models.swaps
        await until(lambda: engines.loader.models.entries[0].is_loaded)
        engines.loader.models.entries[0].changed_at = 0  # it has had its turn
        stream = asyncio.create_task(complete(joined, **LONG))
        await until(lambda: engines.link().scheduler.running)
        other = await said("other")
        assert len(servers()) == 1 and not stream.done() and engines.is_open
        kill_the_next_start(monkeypatch)
        assert text(await stream) == COUNTED
        assert (engines.main.restarts, engines.link().scheduler.slots) == (1, 2)
        engines.main.restarts = 0
        assert other != await said("base") and engines.loader.models.swaps == 2


async def test_a_model_that_cannot_start_fails_only_its_own_jobs():
    env = {"EXTRA_MODELS": f"other={DEMO_MODEL}", "EXTRA_MODEL_ARGS": "--no-such-flag"}
    async with worker(**env, GPU_MEMORY_GB=ROOM_FOR_ONE) as engines:
        refusal = await failure(said("other"))
        assert refusal.status == 503 and "EXTRA_MODELS (other)" in refusal.message
        await until(lambda: engines.intake.room(fetch_s=0))  # a queue worker goes on taking jobs
        assert await said("base") and not engines.failure


async def test_a_queue_worker_groups_jobs_that_alternate(tmp_path):
    queue = FakeQueue(rtt=0.03)
    names = ["base", "other"] * 12
    jobs = [
        queue.put({"prompt": "1, 2, 3, 4,", "max_tokens": 1, "temperature": 0, "model": name})
        for name in names
    ]
    env = {**SMALL, **other_model(tmp_path), "GPU_MEMORY_GB": ROOM_FOR_ONE}
    async with queue_worker(env, queue=queue) as child:
        await child.until(lambda: all(job.results for job in jobs))
        assert 1 <= child.log().count("Swapping") <= 2
    assert [job.output[0]["model"] for job in jobs] == names
    assert len({(job.output[0]["model"], text(job.output[0])) for job in jobs}) == 2
