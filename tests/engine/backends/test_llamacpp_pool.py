"""On real llama.cpp: the server has the pool and the context that were planned, and answers as before."""

import re

import aiohttp
import pytest

from engine.models import model_info
from engine.models.needs import Layout, Model, Size
from tests.support import models, sparse
from tests.support.gpus import planned
from tests.support.net import free_port
from tests.support.worker import Child, engine_process, llama_cpp

pytestmark = pytest.mark.real

YARN = "--rope-scaling yarn --rope-scale 2"


def started(model, **env):
    """The launch, and a command that runs it. A later --port wins over the planned one."""
    launch = planned(model, ENGINE_COMMAND=models.llama_server(), **env)
    variables = [f"{name}={value}" for name, value in launch.env.items()]
    return launch, ["env", *variables, *launch.command]


async def post(url, **body):
    async with aiohttp.request("POST", f"{url}/completion", json={"n_predict": 1, **body}) as reply:
        return await reply.json()


async def logged_sizes(command):
    """Slots, the context of each, tokens of cache, whether it is unified, and MiB of it."""
    with Child([*command, "--port", str(free_port()), "--no-warmup", "-lv", "4"]) as server:
        await server.until(lambda: "new slot, n_ctx" in server.log())
        log = server.log()

    def last(pattern):
        return re.findall(pattern, log)[-1]

    context = log.rpartition("constructing llama_context")[2]
    return {
        "slots": int(last(r"n_seq_max += (\d+)")),
        "context": int(last(r"new slot, n_ctx = (\d+)")),
        "pool": int(last(r"llama_context: n_ctx += (\d+)"))
        if last(r"kv_unified += (\w+)") == "true"
        else None,
        "cache_mib": sum(map(float, re.findall(r"KV buffer size = +([\d.]+) MiB", context))),
    }


@pytest.mark.parametrize(
    ("env", "slots", "context", "pool"),
    [
        ({}, 2, 8192, 16384),
        ({"MAX_MODEL_LEN": 1000, "MAX_CONCURRENCY": 5}, 5, 1000, 5120),
        ({"MAX_MODEL_LEN": 16384}, 2, 8192, 16384),
        ({"MAX_MODEL_LEN": 16384, "ENGINE_ARGS": YARN}, 2, 16384, 32768),
        ({"MAX_MODEL_LEN": 12000, "ENGINE_ARGS": YARN}, 2, 12000, 24064),
        ({"MAX_MODEL_LEN": 8192, "ENGINE_ARGS": YARN}, 2, 8192, 16384),
        ({"MAX_MODEL_LEN": 16384, "ENGINE_ARGS": f"{YARN} --no-kv-unified"}, 2, 16384, None),
        (
            {"MAX_MODEL_LEN": 9000, "ENGINE_ARGS": "--override-kv gemma3.context_length=int:9999"},
            2,
            9000,
            18432,
        ),
        ({"ENGINE_ARGS": "-c 5000"}, 2, 5120, 5120),
        ({"ENGINE_ARGS": "-c 256 -np 2 --kv-unified"}, 2, 256, 256),
        ({"ENGINE_ARGS": "-c 4096 -np -1 --no-kv-unified"}, 4, 4096, 4096),
        ({"ENGINE_ARGS": "-c 4096 -kvu -no-kvu"}, 2, 2048, None),
    ],
)
async def test_the_server_allocates_what_was_planned(tmp_path, env, slots, context, pool):
    model = sparse.small_sliding(tmp_path / "m.gguf")
    launch, command = started(model, **env)
    assert (launch.fit.slots, launch.fit.context, launch.fit.pool) == (slots, context, pool)
    counted = Model(model_info.of_disk(model), Layout()).needs(Size(slots, context, pool=pool), [1])[0]
    cache_mib = pytest.approx(counted.cache / (1 << 20), abs=0.02)
    expected = {"slots": slots, "context": context, "pool": pool, "cache_mib": cache_mib}
    assert await logged_sizes(command) == expected


async def test_one_request_may_use_the_whole_pool(tmp_path):
    _, command = started(sparse.small_sliding(tmp_path / "m.gguf"), ENGINE_ARGS="-c 1024", MAX_CONCURRENCY=4)
    with engine_process(*command) as url:
        assert (await post(url, prompt=[100] * 1000))["tokens_evaluated"] == 1000


async def test_a_cap_on_the_context_changes_no_answer():
    """YaRN scales by the original context, which defaults to the key that the cap overrides."""

    async def likeliest(url):
        reply = await post(url, prompt="The colours of the French flag are blue, white and", n_probs=5)
        return {one["id"]: one["logprob"] for one in reply["completion_probabilities"][0]["top_logprobs"]}

    with llama_cpp(*YARN.split(), slots=1, context=256) as url:
        uncapped = await likeliest(url)
    launch, command = started(models.demo_gguf(), MAX_MODEL_LEN=256, ENGINE_ARGS=YARN)
    assert launch.fit.pool == 512
    with engine_process(*command) as url:
        assert await likeliest(url) == pytest.approx(uncapped, abs=0.001)
