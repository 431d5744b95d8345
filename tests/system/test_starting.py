"""A queue worker whose model is too large, too new, or starts only when it is made smaller."""

import json
import re
import shlex
import shutil
from pathlib import Path

import gguf
import pytest

from engine.models.install import ensure_program
from engine.runtime.machine import has_avx2
from tests.support import models, sparse
from tests.support.gpus import driver, script
from tests.support.worker import FAKE_ENGINE, failed_start, queue_worker

pytestmark = pytest.mark.real

MB = 1_000_000
PARIS = {"prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}
Types = gguf.GGMLQuantizationType


@pytest.fixture
def env(tmp_path):
    """The demo model on a real llama-server, with an empty cache."""
    own = {"MODEL_NAME": models.demo_gguf(), "ENGINE_COMMAND": models.llama_server()}
    return {**own, "STOKER_CACHE": tmp_path / "cache"}


def starts(log):
    """The slots and the whole context of each start."""
    return [tuple(map(int, found)) for found in re.findall(r"Starting the engine.* -np (\d+) -c (\d+)", log)]


def before(program, source):
    """`program`, behind a script that sees its arguments first."""
    return script("wrapper", f'{source}\nexec {program} "$@"')


async def answers(worker):
    return (await worker.run(PARIS)).output[0]["choices"][0]["text"] == " Paris"


@pytest.mark.parametrize("engine", ["llama.cpp", "ollama"])
async def test_a_model_that_cannot_fit_fails_the_waiting_job_before_its_download(env, hub, tmp_path, engine):
    vocabulary = {"tokenizer.ggml.merges": [f"token{number} more" for number in range(300_000)]}
    kinds = {"Q8_0": Types.Q8_0, "Q5_0": Types.Q5_0, "Q4_0": Types.Q4_0}
    files = [
        sparse.model(
            tmp_path, "qwen3-32b", f"m-{tag}.gguf", kind=kind, extra=vocabulary if tag == "Q8_0" else None
        )
        for tag, kind in kinds.items()
    ]
    hub.add("org/m-GGUF", {file.name: file for file in files})
    hub.hold_from = 64 * MB
    _, (job,) = await failed_start(
        {**env, "ENGINE": engine, "MODEL_NAME": "org/m-GGUF:Q8_0", "GPU_MEMORY_GB": 22}
    )
    said = r"needs 34\.8 GB .* 22\.0 GB is free.* would do is 48 GB.* one that fits: :Q4_0\.$"
    assert re.search(said, job.error["message"]) and job.error["type"] == "configuration_error"
    assert 7 * MB < hub.bytes_served < 16 * MB and not list(env["STOKER_CACHE"].rglob("*.gguf*"))


@pytest.mark.parametrize("novelty", ["architecture", "tokenizer", "tensor type"])
@pytest.mark.slow
async def test_an_engine_that_is_too_old_says_so_before_the_download(env, hub, tmp_path, novelty):
    architecture, *rest = sparse.MODELS["llama-8b"]
    tokenizer = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "novel",
        "tokenizer.ggml.merges": ["a b"],
    }
    extra = tokenizer if novelty == "tokenizer" else None
    path = sparse.write(
        tmp_path / "m.gguf", "novel" if novelty == "architecture" else architecture, *rest, extra=extra
    )
    if novelty == "tensor type":
        with path.open("r+b") as file:
            name = b"output_norm.weight"
            file.seek(file.read(MB).index(name) + len(name) + 12)  # past its one dimension
            file.write(bytes([200]))
    hub.add("org/m", {"m.gguf": path})
    hub.hold_from = MB
    no_device = "ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected"
    env["ENGINE_COMMAND"] = before(models.llama_server(), f"echo {no_device}")  # as a CUDA build says here
    for name in ("org/m", path):  # on disk, the engine's own start finds it out
        _, (job,) = await failed_start({**env, "MODEL_NAME": name})
        assert re.search("the engine is too old.*newer BASE_IMAGE", job.error["message"]), job.error


async def test_a_model_from_the_hub_passes_that_trial_and_starts(env, hub):
    hub.add("org/m", {"m.gguf": models.demo_gguf()})
    async with queue_worker({**env, "MODEL_NAME": "org/m", "GPU_MEMORY_GB": 2}) as worker:
        assert await answers(worker)
        ((slots, pool),) = starts(worker.log())
        fitted = (
            f"Fitted to 2.0 GB: a pool of {pool:,} tokens for 64 slots, up to 8,192 a request; weights 0.1"
        )
        assert slots == 64 and fitted in worker.log()
        assert f"64 slots, context 8192 tokens per request in a pool of {pool}," in worker.log()


async def test_a_header_that_could_not_be_read_is_fitted_after_the_download(env, hub):
    hub.add("org/m", {"m.gguf": models.demo_gguf()})
    hub.cuts = 3
    async with queue_worker({**env, "MODEL_NAME": "org/m", "GPU_MEMORY_GB": 1.6}) as worker:
        ((_, pool),) = starts(worker.log())
        assert "not fitted" in worker.log() and 8192 < pool < 16384


async def test_flags_that_a_newer_engine_has_replaced_still_start_it(env):
    async with queue_worker({**env, "ENGINE_ARGS": "--no-mmap --mlock", "MAX_MODEL_LEN": 256}) as worker:
        assert await answers(worker)


@pytest.mark.slow
async def test_an_engine_that_runs_out_of_memory_starts_smaller_and_remembers(env):
    env["MAX_CONCURRENCY"] = 32
    # The pool takes 5.6 GB of cache, and the address space has room for half of that.
    env |= {"ENGINE_COMMAND": before(models.llama_server(), "ulimit -v 5500000"), "GPU_MEMORY_GB": 24}
    env["MALLOC_ARENA_MAX"] = 1  # else each of the server's threads may reserve 64 MB
    async with queue_worker(env) as worker:
        assert await answers(worker) and "ran out of memory, and is started smaller" in worker.log()
        assert starts(worker.log()) == [(32, 262144), (16, 131072)]
    async with queue_worker(env) as worker:
        assert starts(worker.log()) == [(16, 131072)]


LOADING = "echo '0.00.056.262 I srv main: loading model'"


@pytest.mark.parametrize(
    ("last_line", "notice"),
    [
        ("", "engine crashed as if it ran out of memory"),
        (
            "0.00.305.639 E ggml_aligned_malloc: insufficient memory (attempted to allocate 5760.00 MB)",
            "engine ran out",
        ),
    ],
)
async def test_a_crash_that_loses_its_last_lines_still_leads_to_a_smaller_start(env, last_line, notice):
    """The real server does so only now and then, when its logging thread is behind."""
    crash = f"""case "$*" in *"-np 64"*) {LOADING}; echo '{last_line}'; kill -SEGV $$;; esac"""
    async with queue_worker(
        {**env, "ENGINE_COMMAND": before(FAKE_ENGINE, crash), "GPU_MEMORY_GB": 24}
    ) as worker:
        assert [slots for slots, _ in starts(worker.log())] == [64, 32] and notice in worker.log()


@pytest.mark.parametrize(
    ("ending", "slots"),
    [
        ("exit 1", [64] * 4),
        ("kill -SEGV $$", [64, 32, 8, 8, 8, 8]),
        ("echo '0.00.060.000 E srv main: exiting due to model loading error'; exit 1", [64]),
    ],
)
async def test_an_engine_that_never_says_why_is_tried_a_few_times_and_not_blamed_on_memory(
    env, ending, slots
):
    env |= {"ENGINE_COMMAND": script("engine", f"{LOADING}; {ending}"), "GPU_MEMORY_GB": 24}
    log, (job,) = await failed_start(env)
    assert [count for count, _ in starts(log)] == slots and "memory" not in job.error["message"]
    assert not list(env["STOKER_CACHE"].rglob("*.json"))


async def test_after_two_smaller_starts_the_waiting_job_is_told(env):
    env |= {"ENGINE_COMMAND": script("engine", "echo 'cudaMalloc failed: out of memory'; exit 1")}
    log, (job,) = await failed_start({**env, "GPU_MEMORY_GB": 24})
    assert starts(log) == [(64, 524288), (32, 262144), (8, 65536)]
    assert re.search(r"smaller \(a pool of 65,536 .* did not help.*out of memory", job.error["message"], re.S)
    assert not list(env["STOKER_CACHE"].rglob("*.json"))


async def test_what_the_user_set_is_not_made_smaller(env):
    env |= {"ENGINE_COMMAND": script("engine", "echo 'cudaMalloc failed: out of memory'; exit 1")}
    log, (job,) = await failed_start({**env, "ENGINE_ARGS": "-np 4 -c 3996"})
    assert set(starts(log)) == {(4, 3996)} and "Lower MAX_MODEL_LEN" in job.error["message"]


async def test_an_engine_that_runs_out_of_memory_later_comes_back_smaller(env):
    dies = (
        "(while ! test -e die; do sleep 0.05; done; rm die; echo 'CUDA error: out of memory'; kill -9 $$) &"
    )
    async with queue_worker(
        {**env, "ENGINE_COMMAND": before(FAKE_ENGINE, dies), "GPU_MEMORY_GB": 24}
    ) as worker:
        Path("die").touch()
        await worker.until(lambda: "32 slots, context" in worker.log())
        assert (await worker.run(PARIS)).output


async def test_running_out_of_memory_beside_another_program_takes_no_job(env):
    env |= {"ENGINE_COMMAND": script("engine", "echo 'cudaMalloc failed: out of memory'; exit 1")}
    log, taken = await failed_start({**env, **driver((9000, 24576))})
    assert taken == [] and "Another program holds" in log
    env |= {"ENGINE_COMMAND": script("engine", "echo 'failed to allocate CPU buffer'; exit 137")}
    assert (await failed_start({**env, **driver((9000, 24576))}))[1]


async def test_a_projector_that_the_engine_lacks_leaves_text_served(env, tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / "m/m.gguf").symlink_to(models.demo_gguf())
    writer = gguf.GGUFWriter(tmp_path / "m/mmproj-F16.gguf", "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_string("clip.projector_type", "novel")
    models.finish_gguf(writer)
    async with queue_worker({**env, "MODEL_NAME": tmp_path / "m", "MAX_MODEL_LEN": 256}) as worker:
        assert await answers(worker) and re.search("WARNING.*only text is served", worker.log())


async def test_a_gpu_that_the_engine_cannot_use_ends_the_start_unless_the_cpu_is_allowed(env):
    env |= {**driver((23000, 24576)), "MAX_MODEL_LEN": 256}
    log, (job,) = await failed_start(env)
    assert "ALLOW_CPU=true" in job.error["message"] and not starts(log)
    async with queue_worker({**env, "ALLOW_CPU": "yes"}) as worker:
        assert await answers(worker) and "ON THE CPU, though this machine has a GPU" in worker.log()
        assert starts(worker.log()) == [(2, 512)]


async def test_so_it_does_on_ollama(env):
    program = shutil.which("ollama") or ensure_program("ollama", "ollama", models.CACHE, cuda=False)
    env |= {
        "ENGINE": "ollama",
        "ENGINE_COMMAND": program,
        "ENGINE_ARGS": "--num-thread 1",
        "HOME": Path.cwd(),
    }
    env |= {**driver((1639, 1639)), "MAX_MODEL_LEN": 2048}
    _, (job,) = await failed_start(env)
    assert "Ollama put none of it on the GPU" in job.error["message"]
    async with queue_worker({**env, "ALLOW_CPU": "yes"}) as worker:
        (slots,) = re.findall(r"Fitted to 1\.6 GB: (\d) slots of 2,048", worker.log())
        assert await answers(worker) and f"Parallel:{slots} " in worker.log()


async def test_a_driver_that_fails_takes_no_job(env):
    fault = (
        "ggml_cuda_init: failed to initialize CUDA: forward compatibility was attempted on non supported HW"
    )
    program = before(models.llama_server(), f"echo '{fault}'")
    log, taken = await failed_start({**env, **driver((23000, 24576)), "ENGINE_COMMAND": program})
    assert taken == [] and "forward compatibility" in log


async def test_an_engine_that_is_silent_about_its_gpu_is_not_taken_for_a_cpu(env):
    listing = "printf 'Available devices:\\n  CUDA0: L4 (24576 MiB, 23552 MiB free)\\n'; exit"
    program = before(FAKE_ENGINE, f'if [ "$1" = --list-devices ]; then {listing}; fi')
    async with queue_worker({**env, **driver((23000, 24576)), "ENGINE_COMMAND": program}) as worker:
        assert "Fitted to 23.0 GB" in worker.log() and "on the GPU (NVIDIA L4)" in worker.log()
        assert "ON THE CPU" not in worker.log()


async def test_a_command_pasted_from_a_guide_starts(env):
    model = shlex.quote(str(models.demo_gguf()))
    pasted = f"$ LLAMA_ARG_N_PARALLEL=3 ./llama-server \\\r\n  -m {model} \\  -c 768 --port 8080 > log.txt &"
    async with queue_worker({**env, "MODEL_NAME": None, "ENGINE_ARGS": pasted}) as worker:
        assert await answers(worker) and "3 slots, context 768 tokens" in worker.log()


async def test_a_build_without_the_processors_vector_instructions_is_named(env):
    program = ensure_program("llama.cpp", "llama-server", models.CACHE, cuda=False)
    async with queue_worker({**env, "ENGINE_COMMAND": program, "MAX_MODEL_LEN": 256}) as worker:
        lacks_them = has_avx2() and "AVX2 = 1" not in worker.log()
        assert bool(re.search("WARNING.*built without AVX2.*own releases", worker.log())) == lacks_them


@pytest.mark.offload
async def test_a_real_offload_to_the_software_gpu_takes_what_was_counted(env):
    program = ensure_program("llama.cpp", "llama-server", models.CACHE, cuda=False)
    env |= {"ENGINE_COMMAND": program, "ENGINE_ARGS": "--no-warmup -lv 4", "GGML_VK_VISIBLE_DEVICES": 0}
    async with queue_worker({**env, "MAX_MODEL_LEN": 2048}) as worker:
        assert (await worker.run(PARIS, 280)).output[0]["choices"][0]["text"] == " Paris"
        log = worker.log()
    assert "offloaded 31/31 layers" in log and re.search(r"slots, context 2048 .* on the GPU", log)
    ((slots, pool),) = starts(log)
    taken = {kind: float(mib) for kind, mib in re.findall(r"Vulkan0 +(\w+) buffer size = +([\d.]+) MiB", log)}
    assert slots == 64 and taken["KV"] == pytest.approx(pool / 2048 * 45, abs=0.01)
    assert 800 < taken["model"] + taken["KV"] + taken["compute"] <= 2048 - 1024, json.dumps(taken)
