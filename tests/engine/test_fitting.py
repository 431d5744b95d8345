"""The slots and the cache that a model gets on a card, and what a refusal says."""

import os

import pytest

from engine.backends.llamacpp import launch as llama_launch
from engine.backends.llamacpp import sizing as llama_sizing
from engine.fitting import GB, DoesNotFit
from engine.launch import Flags
from engine.runtime import cgroups
from tests.engine.models.helpers import tiny_llama
from tests.support import sparse
from tests.support.gpus import driver, planned, script
from tests.support.peft import peft_folder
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


def pool(launch):
    """Slots, the pool's tokens and the most for one request. The engine is told the first two."""
    flags = Flags(launch.command)
    fit = launch.fit
    assert (flags.number("-np"), flags.number("-c"), flags.has("-kvu")) == (fit.slots, fit.pool, True)
    assert launch.env["LLAMA_ARG_CACHE_IDLE_SLOTS"] == "0"
    return fit.slots, fit.pool, fit.context


def lists_devices(*lines):
    """A llama-server that does nothing but list these devices."""
    return script("llama-server", "\n".join(f"echo '{line}'" for line in ("Available devices:", *lines)))


@pytest.mark.parametrize(
    ("name", "card", "expected"),
    [
        ("llama-8b", 7.2, (41, 10496, 10496)),  # a slot for each 256 tokens
        ("llama-8b", 24, (64, 144896, 131072)),
        ("llama-8b", 141, (64, 1081600, 131072)),
        ("qwen3-32b", 24, (64, 19968, 19968)),
        ("llama-70b", "2x24", (64, 22272, 22272)),
        ("phi3", 141, (64, 64 * 4096, 4096)),  # more could not be filled
        ("lfm2", 141, (64, 64 * 32768, 131072)),
        ("gemma3-27b", 24, (9, 46848, 46848)),  # each slot has a window
        ("qwen3.5-27b", 24, (27, 65024, 65024)),  # each slot has a state
    ],
)
def test_a_pool_takes_what_the_weights_and_the_slots_leave(model, name, card, expected, caplog):
    launch = planned(model(name), card)
    assert pool(launch) == expected and not launch.fit.small_cache
    assert "short" not in caplog.text and "--override-kv" not in launch.command


@pytest.mark.parametrize("name", ["gemma3-27b", "qwen3.5-27b", "olmo3-7b", "command-r7b"])
def test_costly_slots_take_at_most_half_of_the_pool_and_never_an_agents_context(model, name):
    path = model(name)
    for spare_gb in (4, 5, 6, 8, 12, 20):
        card = path.stat().st_size / GB + spare_gb
        alone = planned(path, card, MAX_CONCURRENCY=1).fit
        shared = planned(path, card).fit
        assert shared.pool >= alone.pool // 2
        assert shared.context >= 32768 or alone.context < 32768
    assert shared.slots > 4


def test_a_build_with_a_smaller_mask_gets_a_larger_pool_and_is_asked_only_if_that_pays(model):
    def tokens(name, said):
        listing = "printf 'Available devices:\\n  CUDA0: L4 (24576 MiB, 23552 MiB free)\\n'"
        program = script("engine", f'case "$1" in --help) touch asked; echo {said};; *) {listing};; esac')
        return planned(model(name), ENGINE_COMMAND=program, **driver((1, 1))).fit.pool

    assert tokens("llama-8b", "--kv-unified-per-slot") and not os.path.exists("asked")
    assert tokens("gpt-oss-20b", "--kv-unified-per-slot") > 1.05 * tokens("gpt-oss-20b", "--kv-unified")


@pytest.mark.parametrize("split", [{"ENGINE_ARGS": "--no-kv-unified"}, {"ENGINE": "ollama"}])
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
def test_split_slots_grow_to_8_then_the_context_then_slots_again(model, split, name, card, expected, caplog):
    launch = planned(model(name), card, **split)
    assert size(launch) == expected and launch.fit.pool is None
    assert "short" not in caplog.text


@pytest.mark.parametrize("env", [{"LLAMA_ARG_KV_UNIFIED": "false"}, {"LLAMA_ARG_NO_KV_UNIFIED": 1}])
def test_a_variable_splits_the_slots_too(model, env):
    launch = planned(model(), 24, **env)
    assert size(launch) == (8, 18432) and launch.fit.pool is None and "-kvu" not in launch.command


@pytest.mark.parametrize(
    ("architecture", "env", "is_pooled"),
    [
        ("phi3", {"MAX_MODEL_LEN": 4096}, False),  # a pool would switch it to its long RoPE factors
        ("phi3", {"MAX_MODEL_LEN": 4097}, True),
        ("gpt2", {"MAX_MODEL_LEN": 512}, False),  # it would not load with its context overridden
        ("gpt2", {}, True),
        ("minimax-m3", {}, False),
        ("llama", {"ENGINE_ARGS": "--embeddings"}, False),
    ],
)
def test_slots_stay_split_where_a_pool_could_change_answers(tmp_path, architecture, env, is_pooled):
    _, keys, *rest = sparse.MODELS["llama-8b"]
    keys = keys | {"rope.scaling.original_context_length": 4096}
    launch = planned(sparse.write(tmp_path / "m.gguf", architecture, keys, *rest), 24, **env)
    assert (launch.fit.pool is not None) == ("-kvu" in launch.command) == is_pooled
    assert is_pooled or "--override-kv" not in launch.command


def test_with_no_gpu_two_slots_have_8192_tokens_each(model):
    assert size(planned(model("llama-70b"), ENGINE="ollama")) == (2, 8192)
    assert pool(planned(model("llama-70b"))) == (2, 16384, 16384)


@pytest.mark.parametrize(("card", "small_cache"), [(20.2, False), (19.9, True)])
def test_a_short_context_and_then_a_small_cache_come_before_a_refusal(model, card, small_cache, caplog):
    launch, ollama = (planned(model("qwen3-32b"), card, ENGINE=name) for name in ("llama.cpp", "ollama"))
    flags = Flags(launch.command)
    assert 4096 <= launch.fit.pool < 8192 and size(ollama) == (1, 4096) and flags.number("-ngl") == 999
    kinds = {flags.value("-ctk"), flags.value("-ctv"), ollama.env.get("OLLAMA_KV_CACHE_TYPE")}
    assert kinds == {"q8_0" if small_cache else None}
    assert "Memory is so short" in caplog.text


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"MAX_CONCURRENCY": 1}, (1, 131072, 131072)),
        ({"MAX_CONCURRENCY": 100}, (100, 144896, 131072)),
        ({"MAX_CONCURRENCY": 1000}, (256, 144896, 131072)),  # llama-server takes no more
        ({"MAX_MODEL_LEN": 2048}, (64, 131072, 2048)),
        ({"MAX_MODEL_LEN": 65536}, (64, 144896, 65536)),
        ({"MAX_CONCURRENCY": 3, "MAX_MODEL_LEN": 1000}, (3, 3072, 1000)),
        ({"MAX_CONCURRENCY": 64, "MAX_MODEL_LEN": 8192}, (64, 144896, 8192)),
        ({"ENGINE_ARGS": "-c 65536"}, (64, 65536, 65536)),
        ({"ENGINE_ARGS": "-c 2048"}, (8, 2048, 2048)),
        ({"ENGINE_ARGS": "-c 65536 -np 3", "MAX_MODEL_LEN": 4096}, (3, 65536, 4096)),
        ({"ENGINE_ARGS": "--kv-unified-per-slot 4096"}, (64, 144896, 4096)),
    ],
)
def test_what_the_user_set_is_kept_and_the_rest_grows(model, env, expected):
    assert pool(planned(model(), 24, **env)) == expected


def test_ollamas_variables_are_kept(model):
    launch = planned(model(), 24, ENGINE="ollama", OLLAMA_NUM_PARALLEL=2, OLLAMA_CONTEXT_LENGTH=3000)
    assert size(launch) == (2, 3000)


def test_a_pool_that_the_server_sizes_is_marked(model):
    assert planned(model(), 24, ENGINE_ARGS="-c 0").fit.pool == 0


@pytest.mark.parametrize(
    ("flag", "variable", "value", "expected"),
    [
        ("-np", "N_PARALLEL", 2, (2, 144896)),
        ("-c", "CTX_SIZE", 32768, (64, 32768)),
        ("-ctk", "CACHE_TYPE_K", "q8_0", (64, 180992)),
        ("-ngl", "N_GPU_LAYERS", 17, (8, 65536)),  # half of this cache is in main memory
    ],
)
def test_the_engines_variables_are_honoured_as_its_flags_are(model, flag, variable, value, expected):
    by_flag = planned(model(), 24, ENGINE_ARGS=f"{flag} {value}")
    by_variable = planned(model(), 24, **{f"LLAMA_ARG_{variable}": value})
    assert by_flag.fit == by_variable.fit and (by_flag.fit.slots, by_flag.fit.pool) == expected
    assert (by_flag.command.count(flag), by_variable.command.count(flag)) == (1, 0)


def test_a_model_that_the_engines_own_options_name_is_fitted(model):
    for env in ({"LLAMA_ARG_MODEL": model("qwen3-32b")}, {"ENGINE_ARGS": f"-m {model('qwen3-32b')}"}):
        launch = planned("", 24, **env)
        assert launch.fit.pool == 19968 and launch.command.count("-m") == ("ENGINE_ARGS" in env)


@pytest.mark.parametrize("flags", ["--cpu-moe", "--n-cpu-moe 40", "-ot exps=CPU", "-ngl 10", "--fit on"])
def test_layers_go_to_the_cpu_only_if_the_user_asks(model, flags):
    with pytest.raises(DoesNotFit):
        planned(model("qwen3-30b-a3b"), 12)
    assert planned(model("qwen3-30b-a3b"), 12, ENGINE_ARGS=flags).slots


def test_the_projector_and_adapters_count(model, tmp_path):
    plain = planned(model(), 24).fit.need.weights
    shapes = {"self_attn.o_proj": (4096, 4096)}
    adapter = peft_folder(tmp_path / "a", layers=32, shapes=shapes, base_model_name_or_path=None)
    with_adapter = planned(model(), 24, LORA_ADAPTERS=adapter).fit.need.weights
    assert with_adapter - plain == 32 * 2 * 8 * 4096 * 4  # as it is converted, to F32
    with (tmp_path / "mmproj-F16.gguf").open("wb") as projector:
        projector.truncate(GB)
    assert planned(model(), 24).fit.need.weights == plain + GB
    assert planned(model(), 24, ENGINE_ARGS="--no-mmproj").fit.need.weights == plain


@pytest.mark.parametrize(
    ("name", "card", "env", "said"),
    [
        ("qwen3-32b", 16, {}, "needs 19.6 GB .* 16.0 GB is free.* smallest card that would do is 20 GB.$"),
        ("llama-70b", "2x16", {}, r"16.0 \+ 16.0 GB is free.* would do is 48 GB"),
        ("llama-8b", 12, {"MAX_CONCURRENCY": 64, "MAX_MODEL_LEN": 131072}, "less in MAX_MODEL_LEN may"),
        ("llama-8b", 24, {"ENGINE_ARGS": "-c 2000000 -ctk f16"}, "4 x 141 GB.* less in --ctx-size"),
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
    assert [(step.slots, step.pool) for step in steps] == [(64, 144896), (32, 72448), (8, 18176)]
    steps = [planned(model(), 24, shrinks=count, ENGINE="ollama").fit for count in range(3)]
    assert [step[:3] for step in steps] == [(8, 18432, False), (8, 9216, False), (2, 8192, False)]
    last = planned(model(), 24, shrinks=2, MAX_MODEL_LEN=65536).fit
    assert (last.pool, last.context, last.small_cache) == (65536, 65536, True)
    constraints = {"ENGINE_ARGS": "-np 2 -c 2048 -ctk f16"}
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


def test_main_memory_holds_two_checkpoints_for_each_slot(model, monkeypatch):
    for module in (llama_launch, llama_sizing):
        monkeypatch.setattr(module, "ram_bytes", lambda: 32 * GB)
    program = lists_devices("  CUDA0: L40S (49152 MiB, 48128 MiB free)")
    launch = planned(model("qwen3.5-27b"), ENGINE_COMMAND=program, **driver((1, 1)))
    assert (launch.slots, launch.env["LLAMA_ARG_CTX_CHECKPOINTS"]) == (27, "2")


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
