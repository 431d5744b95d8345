"""Adapters on demand and several models, on real vLLM."""

import asyncio

import psutil
import pytest

from tests.engine.loading.test_real_engine import SEEDS, listed, said, worker
from tests.support.net import until
from tests.support.peft import peft_folder
from tests.support.vllm import vllm_env
from tests.system.conformance.rig import failure

pytestmark = [pytest.mark.real, pytest.mark.vllm]


@pytest.fixture
def env(monkeypatch):
    for name, value in vllm_env().items():
        monkeypatch.setenv(name, value)
    return {"MAX_MODEL_LEN": "256"}


async def test_adapters_are_loaded_with_no_restart_and_outlive_a_crash(env, tmp_path):
    for name, seed in zip("abc", SEEDS, strict=True):
        peft_folder(tmp_path / name, seed)
    peft_folder(tmp_path / "wide", r=128)
    async with worker(**env, LORA_SOURCES=str(tmp_path), MAX_LOADED_ADAPTERS="2") as engines:
        process = engines.main._process
        first = {name: await said(name) for name in ("base", "a", "b", "c")}
        assert len(set(first.values())) == 4 and await listed() == ["base", "b", "c"]
        names = ["a", "base", "c", "b"]
        assert await asyncio.gather(*map(said, names)) == [first[name] for name in names]
        refusal = await failure(said("wide"))
        assert refusal.status == 400 and "rank" in refusal.message and engines.main._process is process

        await said("a")
        psutil.Process(process.pid).kill()
        await until(lambda: engines.main.restarts)
        assert await said("a") == first["a"]
        engines.main.restarts = 0


async def test_a_fine_tune_and_its_base_are_swapped(env, tmp_path):
    extra = {"EXTRA_MODELS": f"tuned={peft_folder(tmp_path / 'tuned', SEEDS[0])}"}
    async with worker(**env, **extra, EXTRA_MODEL_ARGS="--dtype bfloat16 --enforce-eager") as engines:
        before = await said("base")
        assert await said("tuned") != before == await said("base")
        assert await listed() == ["base", "tuned"] and engines.loader.models.swaps == 2
