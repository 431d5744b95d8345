"""The share of a GPU that vLLM is given, and what its start-up errors are taken to mean."""

import json

import pytest

from engine.backends.vllm import sizing
from engine.backends.vllm.log import PATTERNS
from engine.fitting import GB, DoesNotFit
from engine.launch import Flags
from engine.runtime.diagnosis import diagnose
from tests.support import gpus
from tests.support.gpus import driver, sliced_driver
from utils.errors import ConfigError, HostError, OutOfMemory

LAYERS = {"num_hidden_layers": 64, "num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128}
GB_OF_CACHE = 4096  # tokens


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """Plans as on a machine where vLLM is not installed, and so its flags cannot be asked for."""

    def plan(weights_gb=20, version=(0, 34), **env):
        monkeypatch.setattr(sizing, "version", lambda *_: version)
        (tmp_path / "config.json").write_text(json.dumps(LAYERS))
        with (tmp_path / "model.safetensors").open("wb") as weights:
            weights.truncate(int(weights_gb * GB))
        wrapper = gpus.script("wrapper", "exit 1")
        return gpus.planned(tmp_path, ENGINE="vllm", ENGINE_COMMAND=wrapper, **env)

    return plan


def shares(launch):
    return Flags(launch.command).values("--gpu-memory-utilization", "--device-memory-utilization")


@pytest.mark.parametrize(
    ("env", "share"),
    [
        ({}, "0.95"),
        ({"version": (0, 32)}, "0.92"),
        ({"ENGINE_ARGS": "--no-enable-extensible-kv-cache"}, "0.92"),
        ({"GPU_MEMORY_UTILIZATION": "0.5"}, "0.5"),
        ({"ENGINE_ARGS": "--device-memory-utilization 0.6"}, "0.6"),
    ],
)
def test_vllm_is_given_the_share_that_the_sum_assumes(planned, env, share):
    launch = planned(GPU_MEMORY_GB=80, **env)
    need = launch.fit.need
    assert shares(launch) == [share]
    assert need.weights + need.buffers + need.cache == int(float(share) * 80 * GB)
    assert f"using {share} of the GPU's memory" in str(launch.fit)


@pytest.mark.parametrize(
    ("free_mib", "env", "share"),
    [
        (81500, {}, "0.95"),
        (41984, {}, "0.5"),  # another program holds the rest
        (81500, {"GPU_MEMORY_GB": 40}, "0.475"),
        (81500, {"GPU_MEMORY_GB": 200}, "0.95"),
        (81500, {"GPU_MEMORY_GB": 40, "QUANTIZATION": "FP8"}, "0.475"),
    ],
)
def test_the_share_is_one_of_the_real_card(planned, free_mib, env, share):
    assert shares(planned(**driver((free_mib, 81920)), **env)) == [share]


def test_a_slice_is_sized_and_never_split_over(planned):
    env = sliced_driver(("1g.24gb", 24100), ("1g.24gb", 24100))
    launch = planned(**env)
    assert shares(launch) == ["0.95"] and "--tensor-parallel-size" not in launch.command
    with pytest.raises(DoesNotFit):
        planned(30, **env)
    with pytest.raises(ConfigError, match="Set GPU_MEMORY_GB"):
        planned(**driver(("[Insufficient Permissions]", "[Insufficient Permissions]")))


@pytest.mark.parametrize("typed", ["95", "95%", "0,9", "0", "nan"])
def test_a_share_that_is_no_fraction_is_refused(planned, typed):
    with pytest.raises(ConfigError, match=r"GPU_MEMORY_UTILIZATION.*a fraction"):
        planned(GPU_MEMORY_GB=80, GPU_MEMORY_UTILIZATION=typed)


def test_20_gb_of_weights_fit_a_card_of_24_and_a_short_context_is_marked(planned):
    assert not planned(GPU_MEMORY_GB=24).fit.short_context
    assert planned(21, GPU_MEMORY_GB=24).fit.short_context


def test_a_context_among_the_flags_is_counted(planned):
    assert (
        planned(GPU_MEMORY_GB=24, MAX_MODEL_LEN="32K", ENGINE_ARGS="--max-model-len 4K").fit.context == 4096
    )
    with pytest.raises(DoesNotFit, match=r"cache 8\.0"):
        planned(GPU_MEMORY_GB=24, ENGINE_ARGS=f"--max-model-len {8 * GB_OF_CACHE}")


def test_a_named_choice_may_have_any_letter_case(planned):
    flags = Flags(planned(DTYPE="Half", KV_CACHE_DTYPE="FP8", TOOL_CALL_PARSER="Hermes").command)
    assert [flags.value(name) for name in ("--dtype", "--kv-cache-dtype", "--tool-call-parser")] == [
        "half",
        "fp8",
        "hermes",
    ]


@pytest.mark.parametrize(
    ("said", "kind", "cause"),
    [
        ("Cannot auto-fit max_model_len: not enough GPU memory available", OutOfMemory, "out of memory"),
        ("No available memory for the cache blocks.", OutOfMemory, "out of memory"),
        ("(3.35 GiB KV cache is needed, which is larger than", OutOfMemory, "out of memory"),
        ("max_num_seqs (64) exceeds available Mamba cache blocks (9).", OutOfMemory, "out of memory"),
        ("Free memory on device cuda:0 (10.5/24.0 GiB) on startup is less", OutOfMemory, "out of memory"),
        ("cuMemCreate failed: CUDA_ERROR_OUT_OF_MEMORY", OutOfMemory, "out of memory"),
        ("Insufficient space in /dev/shm for a buffer: 160 MiB required", HostError, "--shm-size"),
        ("The quantization method fp8 is not supported for the current GPU.", ConfigError, "newer GPU"),
        ("Bfloat16 is only supported on GPUs with compute capability of", ConfigError, "newer GPU"),
        ("Unknown quantization method: novel.", ConfigError, "too old"),
        (
            "Model architecture X was supported until v0.9, and is not supported anymore.",
            ConfigError,
            "older",
        ),
        ("Cannot find any model weights with `/m`", ConfigError, "MODEL_NAME"),
        ("Following weights were not initialized from checkpoint: {'a'}", ConfigError, "MODEL_NAME"),
        ("Selected backend FLASHMLA is not valid for this configuration.", ConfigError, "options"),
        ("heads (14) must be divisible by tensor parallel size (4).", ConfigError, "options"),
    ],
)
def test_a_start_up_error_gives_its_cause(said, kind, cause):
    output = [
        "(EngineCore pid=7) INFO 11-03 10:00:00 [worker.py:1] Free memory on device (9/9 GiB) on startup.",
        f"(EngineCore pid=7) ERROR 11-03 10:00:01 [core.py:1] ValueError: {said}",
        "(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above.",
    ]
    error = diagnose("vLLM", 1, output, PATTERNS)
    assert type(error) is kind
    assert cause in error.message.partition("Likely cause:")[2].partition("Its last output")[0]
