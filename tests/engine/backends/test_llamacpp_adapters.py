"""On real llama.cpp: the base model and its adapters answer for themselves, under any of their names."""

import pytest

from tests.support import models
from tests.support.worker import llama_cpp
from tests.system.conformance.rig import complete, failure, running, text
from utils.settings import DEMO_MODEL

pytestmark = pytest.mark.real

PROMPT = "The three colours of the French flag, from the left to the right, are blue,"
OTHER = "1, 2, 3,"


async def first_logprobs(prompt=PROMPT, **fields):
    reply = await complete(prompt=prompt, max_tokens=1, logprobs=1, **fields)
    return text(reply), round(reply["choices"][0]["logprobs"]["token_logprobs"][0], 1)


async def assert_no_prompt_crosses(base, tuned):
    """Another prompt in between moves the adapter's out of the only slot, and into the server's cache."""
    with_adapter = await first_logprobs(**tuned)
    await first_logprobs(OTHER, **base)
    assert await first_logprobs(**base) == await first_logprobs(**base, cache_prompt=False) != with_adapter


def environment(**more):
    return {"MODEL_NAME": DEMO_MODEL, "MAX_CONCURRENCY": 1, "MAX_MODEL_LEN": 256, **more}


async def test_the_users_cache_is_off_beside_adapters_and_every_name_finds_the_base(tmp_path):
    adapter = models.lora_gguf(tmp_path)
    env = environment(
        LORA_ADAPTERS=f"tuned={adapter}",
        ENGINE_ARGS="--alias new,old --cache-ram 500",
        LLAMA_ARG_CACHE_RAM=500,
    )
    async with running(env):
        await assert_no_prompt_crosses({}, {"model": "tuned"})
        usual = await first_logprobs()
        for name in ("new", "OLD", "stoker"):
            assert await first_logprobs(model=name) == usual
        assert (await failure(complete(model="tunde"))).status == 404
        assert "`prompt[1]`" in (await failure(complete(prompt=["Hi", "word " * 300]))).message


async def test_an_adapter_in_the_flags_applies_beside_those_that_a_job_can_name(tmp_path):
    adapter = models.lora_gguf(tmp_path)
    off = [{"id": 0, "scale": 0}, {"id": 1, "scale": 0}]
    flags = f"--lora {models.lora_gguf(tmp_path / 'always')}"
    async with running(environment(LORA_ADAPTERS=f"tuned={adapter}", ENGINE_ARGS=flags)):
        assert await first_logprobs() != await first_logprobs(lora=off)
    async with running(environment(ENGINE_ARGS=flags)):
        await assert_no_prompt_crosses({"lora": off[:1]}, {})


async def test_a_running_server_with_an_adapter_gives_no_request_another_ones_prompt(tmp_path):
    with llama_cpp("--lora", models.lora_gguf(tmp_path), slots=1, context=256) as url:
        async with running({"ENGINE_URL": url}):
            await assert_no_prompt_crosses({"lora": [{"id": 0, "scale": 0}]}, {})
