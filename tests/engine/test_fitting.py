"""The slots and context that a model gets on a card, and what a refusal says."""

import os

import pytest

from engine.backends.llamacpp import launch as llama_launch
from engine.fitting import GB, DoesNotFit
from engine.launch import Flags
from engine.runtime import cgroups
from tests.engine.models.helpers import tiny_llama
from tests.support import models, sparse
from tests.support.gpus import driver, planned, script
from utils.errors import ConfigError, FaultyHost


@pytest.fixture
def model(tmp_path):
    return lambda name="llama-8b", **options: sparse.model(tmp_path, name, **options)


def size(launch):
    """Slots and context, as the engine is told them."""
    if "OLLAMA_NUM_PARALLEL" in launch.env:
        return int(launch.env["OLLAMA_NUM_PARALLEL"]), int(launch.env["OLLAMA_CONTEXT_LENGTH"])
    flags = Flags(launch.command)
    return flags.number("-np"), flags.number("-c") // flags.number("-np")


def lists_devices(*lines):
    """A llama-server that does nothing but list these devices."""
    return script("llama-server", "\n".join(f"echo '{line}'" for line in ("Available devices:", *lines)))


@pytest.mark.parametrize("engine", ["llama.cpp", "ollama"])
@pytest.mark.parametrize(
    ("name", "card", "expected"),
    [
        ("llama-8b", 7.2, (1, 8192)),
        ("llama-8b", 12, (6, 8192)),
        ("llama-8b", 24, (8, 18432)),
        ("llama-8b", 80, (18, 32768)),
        ("llama-8b", 141, (32, 32768)),
        ("qwen3-32b", 24, (2, 8192)),
        ("llama-70b", "2x24", (2, 8192)),
        ("phi3", 80, (32, 4096)),
    ],
)
def test_slots_grow_to_8_then_the_context_then_slots_again(model, engine, name, card, expected, caplog):
    assert size(planned(model(name), card, ENGINE=engine)) == expected
    assert "short" not in caplog.text


@pytest.mark.parametrize("engine", ["llama.cpp", "ollama"])
def test_with_no_gpu_the_defaults_stay(model, engine):
    assert size(planned(model("llama-70b"), ENGINE=engine)) == (2, 8192)


@pytest.mark.parametrize(("card", "small_cache"), [(20.2, False), (19.9, True)])
def test_a_short_context_and_then_a_small_cache_come_before_a_refusal(model, card, small_cache, caplog):
    launch, ollama = (planned(model("qwen3-32b"), card, ENGINE=name) for name in ("llama.cpp", "ollama"))
    flags = Flags(launch.command)
    assert size(launch) == size(ollama) == (1, 4096) and flags.number("-ngl") == 999
    kinds = {flags.value("-ctk"), flags.value("-ctv"), ollama.env.get("OLLAMA_KV_CACHE_TYPE")}
    assert kinds == {"q8_0" if small_cache else None}
    assert "Memory is so short" in caplog.text


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"MAX_CONCURRENCY": 2}, (2, 32768)),
        ({"MAX_CONCURRENCY": 34}, (34, 4096)),
        ({"MAX_MODEL_LEN": 2048}, (32, 2048)),
        ({"MAX_MODEL_LEN": 65536}, (2, 65536)),
        ({"MAX_CONCURRENCY": 3, "MAX_MODEL_LEN": 1000}, (3, 1000)),
        ({"ENGINE": "ollama", "OLLAMA_NUM_PARALLEL": 2, "OLLAMA_CONTEXT_LENGTH": 3000}, (2, 3000)),
    ],
)
def test_what_the_user_set_is_kept_and_the_rest_grows(model, env, expected):
    assert size(planned(model(), 24, **env)) == expected


@pytest.mark.parametrize(
    ("flag", "variable", "value", "expected"),
    [
        ("-np", "N_PARALLEL", 2, (2, 32768)),
        ("-c", "CTX_SIZE", 32768, (4, 8192)),
        ("-ctk", "CACHE_TYPE_K", "q8_0", (8, 22528)),
        ("-ngl", "N_GPU_LAYERS", 17, (9, 32768)),
    ],
)
def test_the_engines_variables_are_honoured_as_its_flags_are(model, flag, variable, value, expected):
    by_flag = planned(model(), 24, ENGINE_ARGS=f"{flag} {value}")
    by_variable = planned(model(), 24, **{f"LLAMA_ARG_{variable}": value})
    assert by_flag.fit == by_variable.fit and by_flag.fit[:2] == expected
    assert (by_flag.command.count(flag), by_variable.command.count(flag)) == (1, 0)


def test_a_model_that_the_engines_own_options_name_is_fitted(model):
    for env in ({"LLAMA_ARG_MODEL": model("qwen3-32b")}, {"ENGINE_ARGS": f"-m {model('qwen3-32b')}"}):
        launch = planned("", 24, **env)
        assert size(launch) == (2, 8192) and launch.command.count("-m") == ("ENGINE_ARGS" in env)


@pytest.mark.parametrize("flags", ["--cpu-moe", "--n-cpu-moe 40", "-ot exps=CPU", "-ngl 10", "--fit on"])
def test_layers_go_to_the_cpu_only_if_the_user_asks(model, flags):
    with pytest.raises(DoesNotFit):
        planned(model("qwen3-30b-a3b"), 12)
    assert planned(model("qwen3-30b-a3b"), 12, ENGINE_ARGS=flags).slots


def test_the_projector_and_adapters_count(model, tmp_path):
    plain = planned(model(), 24).fit.need.weights
    adapter = models.lora_gguf(tmp_path / "adapter")
    with_adapter = planned(model(), 24, LORA_ADAPTERS=adapter).fit.need.weights
    assert with_adapter - plain == pytest.approx(adapter.stat().st_size, rel=0.01)
    with (tmp_path / "mmproj-F16.gguf").open("wb") as projector:
        projector.truncate(GB)
    assert planned(model(), 24).fit.need.weights == plain + GB
    assert planned(model(), 24, ENGINE_ARGS="--no-mmproj").fit.need.weights == plain


@pytest.mark.parametrize(
    ("name", "card", "env", "said"),
    [
        ("qwen3-32b", 16, {}, "needs 19.6 GB .* 16.0 GB is free.* smallest card that would do is 20 GB.$"),
        ("llama-70b", "2x16", {}, r"16.0 \+ 16.0 GB is free.* would do is 48 GB"),
        ("llama-8b", 24, {"MAX_CONCURRENCY": 64, "MAX_MODEL_LEN": 8192}, "less in MAX_CONCURRENCY or MAX_M"),
        ("llama-8b", 24, {"ENGINE_ARGS": "-c 2000000 -ctk f16"}, "2 x 141 GB.* less in --ctx-size"),
        ("qwen3-32b", 16, {"ENGINE": "ollama"}, "needs 19.6 GB"),
    ],
)
def test_a_refusal_says_what_is_needed_and_what_would_do(model, name, card, env, said):
    with pytest.raises(DoesNotFit, match=said):
        planned(model(name), card, **env)


@pytest.mark.parametrize(
    ("env", "free_gb"),
    [
        ({}, [23, 47]),
        ({"ENGINE_ARGS": "--device CUDA1"}, [47]),
        ({"ENGINE_ARGS": "-sm none"}, [23]),
        ({"ENGINE_ARGS": "--device none"}, []),
        ({"GPU_MEMORY_GB": "40"}, [40]),
    ],
)
def test_llama_cpp_is_fitted_to_the_devices_that_it_lists_and_will_use(model, env, free_gb):
    cards = ("0: L4 (24576 MiB, 23552 MiB free)", "1: L40S (49152 MiB, 48128 MiB free)")
    program = lists_devices(*(f"  {api}{card}" for api in ("CUDA", "Vulkan") for card in cards))
    launch = planned(model(), ENGINE_COMMAND=program, **driver((1, 1)), **env)
    assert [gpu.free / GB for gpu in launch.fit.gpus] == free_gb


@pytest.mark.parametrize(
    ("visible", "free_gb"), [("0,1", [23, 47]), ("1", [47]), ("GPU-0", [23]), ("-1", [])]
)
def test_ollama_is_fitted_to_the_visible_gpus(model, visible, free_gb):
    env = driver((23552, 24576), (48128, 49152))
    launch = planned(model(), ENGINE="ollama", CUDA_VISIBLE_DEVICES=visible, **env)
    assert [gpu.free / GB for gpu in launch.fit.gpus] == free_gb


def test_memory_that_another_program_holds_counts_against_the_host(model):
    env = {"ENGINE": "ollama", **driver((8192, 24576))}
    with pytest.raises(FaultyHost, match=r"another program holds 16\.0 GB"):
        planned(model("qwen3-32b"), **env)
    with pytest.raises(DoesNotFit):  # it would not fit on the empty card either
        planned(model("llama-70b"), **env)


def test_each_step_down_takes_less_memory_until_there_is_none_to_save(model):
    steps = [planned(model(), 24, shrinks=count).fit for count in range(3)]
    assert [step[:3] for step in steps] == [(8, 18432, False), (8, 9216, False), (2, 8192, False)]
    constraints = {"MAX_CONCURRENCY": 2, "MAX_MODEL_LEN": 1024, "ENGINE_ARGS": "-ctk f16"}
    assert (
        planned(model(), 24, shrinks=2, **constraints).command == planned(model(), 24, **constraints).command
    )


@pytest.mark.parametrize(("limit", "cache_mib"), [("4294967296", "1024"), ("max", None)])
def test_caches_in_main_memory_respect_the_containers_limit(model, tmp_path, monkeypatch, limit, cache_mib):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(os, "sysconf", lambda _: 1 << 20)
    launch = planned(model("gemma3-27b"), 24)
    assert llama_launch.ram_bytes() == (4 * GB if cache_mib else 1024 * GB)
    assert launch.env.get("LLAMA_ARG_CACHE_RAM") == cache_mib
    checkpoints = int(launch.env.get("LLAMA_ARG_CTX_CHECKPOINTS", 32))
    assert 0 <= checkpoints * launch.slots * launch.fit.checkpoint_bytes <= llama_launch.ram_bytes() / 4
    assert "LLAMA_ARG_CACHE_RAM" not in planned(model(), 24, LLAMA_ARG_CACHE_RAM=9999).env


@pytest.mark.parametrize("flag", ["--chat-template-file", "--mmproj", "--model-draft", "--lora"])
def test_a_missing_file_is_named_before_any_download(flag, hub):
    with pytest.raises(ConfigError, match=f"no file 'gone' \\({flag} in ENGINE_ARGS"):
        planned("org/m", ENGINE_ARGS=f"{flag} gone")
    assert not hub.requests


def test_a_draft_model_adds_its_weights_and_a_cache_of_the_same_length(model):
    constraints = {"MAX_CONCURRENCY": 2, "MAX_MODEL_LEN": 8192}
    main, draft = (planned(model(name), 48, **constraints).fit.need for name in ("qwen3-32b", "qwen2-7b"))
    both = planned(model("qwen3-32b"), 48, ENGINE_ARGS=f"-md {model('qwen2-7b')}", **constraints).fit.need
    assert both == (*(a + b for a, b in zip(main[:3], draft[:3], strict=True)), main.margin)


def test_a_model_that_will_be_converted_is_shared_out_by_its_layers(hub, tmp_path):
    with (tmp_path / "sparse").open("wb") as weights:
        weights.truncate(60 * GB)
    hub.add("org/m", {**tiny_llama({"num_hidden_layers": 64}), "model.safetensors": tmp_path / "sparse"})
    assert planned("org/m", "2x24").slots and planned("org/m", 24, ENGINE_ARGS="-ngl 20").slots


def test_ollama_refuses_a_split_model_before_its_download(hub, model):
    first = model(file="split/m-Q4_0.gguf", shards=3)
    hub.add("org/m", {path.name: path for path in first.parent.iterdir()})
    with pytest.raises(ConfigError, match="does not load a split GGUF"):
        planned("org/m", 24, ENGINE="ollama")


@pytest.mark.parametrize(
    ("given", "mode"),
    [("--no-mmap", "none"), ("--mlock", "mmap+mlock"), ("--mlock --no-mmap", "mlock"), ("-dio", "dio")],
)
def test_replaced_flags_are_translated_only_for_a_build_that_needs_it(model, given, mode):
    old, new = (
        planned(model(), ENGINE_COMMAND=script("engine", f"echo {said}"), ENGINE_ARGS=given).command
        for said in ("", "--load-mode")
    )
    assert set(given.split()) <= set(old) - set(new) and Flags(new).value("--load-mode") == mode


@pytest.mark.parametrize(
    "env", [{"ENGINE_ARGS": "--rpc 127.0.0.1:1"}, {"GGML_CUDA_ENABLE_UNIFIED_MEMORY": 1}]
)
def test_memory_elsewhere_is_not_refused(model, env):
    assert Flags(planned(model("llama-70b"), 24, **env).command).number("-ngl") == 999


def test_a_stated_gpu_can_be_picked_by_its_device(model):
    assert [gpu.free / GB for gpu in planned(model(), "24,48", ENGINE_ARGS="-dev CUDA1").fit.gpus] == [48]
