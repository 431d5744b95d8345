"""vLLM's command, planned against a package that has only its name, its version and a parser."""

import asyncio
import json
import os
import shlex
import subprocess
import sys

import pytest

from engine.backends.vllm import flags as vllm_flags
from engine.backends.vllm.backend import Vllm
from engine.fitting import DoesNotFit
from engine.launch import Flags, Planner
from engine.models import store
from engine.roles import roles
from engine.runtime.machine import Machine
from engine.supervisor.planning import Planning
from tests.support import sparse
from tests.support.net import until
from tests.support.peft import peft_folder
from utils.errors import ConfigError
from utils.settings import Settings

pytestmark = pytest.mark.processes

PARSER = """
import argparse, os
from vllm.platforms import current_platform

def make_arg_parser(parser):
    assert current_platform.device_type, "Failed to infer device type"
    with open(os.path.join(os.path.dirname(__file__), "asked"), "a") as log:
        log.write("x")
    for name in (
        "dtype quantization seed host port api-key hf-token model max-model-len max-num-seqs log-level "
        "tensor-parallel-size pipeline-parallel-size tool-call-parser limit-mm-per-prompt load-format "
        "max-num-batched-tokens speculative-config master-port hf-overrides"
    ).split():
        parser.add_argument("--" + name)
    for name in ("enforce-eager", "enable-lora", "trust-remote-code", "enable-auto-tool-choice"):
        parser.add_argument("--" + name, action=argparse.BooleanOptionalAction)
    parser.add_argument("--disable-log-stats", action="store_true")
    parser.add_argument("--allowed-media-domains", nargs="+")
    return parser
"""
PACKAGE = {
    "__init__.py": "",
    "_version.py": "__version__ = '1.0'",
    "platforms.py": "class current_platform:\n    device_type = ''",
    "utils/argparse_utils.py": "from argparse import ArgumentParser as FlexibleArgumentParser",
    "entrypoints/launchers/cli_args.py": PARSER,
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    for name, content in PACKAGE.items():
        write(tmp_path / "site/vllm" / name, content)
    write(tmp_path / "bin/vllm", f"#!{sys.executable}\n").chmod(0o755)
    write(tmp_path / "weights/config.json", '{"num_attention_heads": 32}')
    write(tmp_path / "weights/model.safetensors", "")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ENGINE", "vllm")
    monkeypatch.setattr(store, "BAKED", tmp_path / "baked")
    return tmp_path / "site/vllm"


def times_asked(package):
    log = package / "entrypoints/launchers/asked"
    return len(log.read_text()) if log.exists() else 0


def planned(gpus=0, dry_run=False, **env):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"MODEL_NAME": "./weights", **env}.items():
            patch.setenv(name, value)
        settings = Settings.load()
        return Vllm(settings).plan(Planner(settings, Machine(("GPU",) * gpus, gpus), 1234, True, dry_run))


def added(**env):
    """The words that these variables add to the plain command."""
    return shlex.join(planned(**env).command[7:-4])


def test_the_plain_command_is_private_and_keeps_its_caches(tmp_path):
    launch = planned(HF_TOKEN="hf_secret")
    flags = "--served-model-name weights --max-num-seqs 64 --host 127.0.0.1 --port 1234"
    assert launch.command == [str(tmp_path / "bin/vllm"), "serve", str(tmp_path / "weights"), *flags.split()]
    assert launch.env["VLLM_CACHE_ROOT"] == str(tmp_path / "cache/vllm")
    private = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_TOKEN": "hf_secret"}
    assert private.items() <= launch.env.items()
    assert "VLLM_CACHE_ROOT" not in planned(VLLM_CACHE_ROOT="/mine").env


def test_a_module_gets_the_model_as_a_flag(tmp_path):
    command = planned(ENGINE_COMMAND=f"{sys.executable} -m server").command
    assert command[1:5] == ["-m", "server", "--model", str(tmp_path / "weights")]


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"DTYPE": " half ", "SEED": "0", "QUANTIZATION": "None"}, "--dtype half --seed 0"),
        ({"ENFORCE_EAGER": "YES", "ENABLE_LORA": "0"}, "--enforce-eager --no-enable-lora"),
        ({"DISABLE_LOG_STATS": "false", "MAX_NUM_BATCHED_TOKENS": "0"}, ""),
        ({"HF_OVERRIDES": '{"a": "b c"}'}, """--hf-overrides '{"a": "b c"}'"""),
        ({"ALLOWED_MEDIA_DOMAINS": "a.test b.test"}, "--allowed-media-domains a.test b.test"),
        ({"LIMIT_MM_PER_PROMPT": "image=1,video=0"}, """--limit-mm-per-prompt '{"image": 1, "video": 0}'"""),
        (
            {"TOKENIZER_NAME": "a/b", "CUSTOM_CHAT_TEMPLATE": "{{ x }}"},
            "--tokenizer a/b --chat-template '{{ x }}'",
        ),
        ({"NUM_SPECULATIVE_TOKENS": "0", "NGRAM_PROMPT_LOOKUP_MAX": "0"}, ""),
        (
            {"NUM_SPECULATIVE_TOKENS": "3", "NGRAM_PROMPT_LOOKUP_MAX": "4"},
            "--speculative-config "
            """'{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}'""",
        ),
        ({"HOST": "0.0.0.0", "PORT": "80", "API_KEY": "k", "LOG_LEVEL": "info", "MASTER_PORT": "1"}, ""),
        ({"DTYPE": "half", "VLLM_EXTRA_ARGS": "--dtype=float32 --port 80 --uds x"}, "--dtype=float32"),
        ({"ENFORCE_EAGER": "1", "ENGINE_ARGS": "--no-enforce-eager"}, "--no-enforce-eager"),
    ],
)
def test_variables_become_flags(env, words):
    assert added(**env) == words


@pytest.mark.parametrize(("name", "value"), [("ENFORCE_EAGER", "maybe"), ("NGRAM_PROMPT_LOOKUP_MAX", "many")])
def test_a_wrong_value_names_its_variable(name, value):
    with pytest.raises(ConfigError, match=f"^{name}='{value}' is not accepted"):
        planned(**{name: value})


def test_stokers_settings_become_flags():
    flags = Flags(planned(MAX_MODEL_LEN="8K", TRUST_REMOTE_CODE="1", TOOL_CALL_PARSER="hermes").command)
    assert flags.number("--max-model-len") == 8192
    assert flags.has("--trust-remote-code") and flags.has("--enable-auto-tool-choice")
    assert Flags(planned(MAX_MODEL_LEN="auto").command).value("--max-model-len") == "auto"
    assert not Flags(planned(MAX_MODEL_LEN="0").command).has("--max-model-len")


@pytest.mark.parametrize(
    ("env", "sequences", "slots"),
    [
        ({"MAX_CONCURRENCY": "30"}, 30, 30),
        ({"MAX_CONCURRENCY": "30", "MAX_NUM_SEQS": "256"}, 256, 30),
        ({"MAX_CONCURRENCY": "30", "ENGINE_ARGS": "--max_num_seqs 4"}, 4, 4),
    ],
)
def test_slots_never_exceed_what_vllm_runs_at_once(env, sequences, slots):
    launch = planned(**env)
    assert (Flags(launch.command).number("--max-num-seqs"), launch.slots) == (sequences, slots)


@pytest.mark.parametrize(
    ("gpus", "env", "size"),
    [
        (1, {}, None),
        (4, {}, 4),
        (4, {"TENSOR_PARALLEL_SIZE": "1"}, 4),
        (4, {"TENSOR_PARALLEL_SIZE": "2"}, 2),
        (4, {"ENGINE_ARGS": "-tp 1"}, 1),
        (4, {"PIPELINE_PARALLEL_SIZE": "2"}, 2),
        (3, {}, 2),
    ],
)
def test_tensor_parallelism_follows_the_gpus(gpus, env, size):
    assert Flags(planned(gpus, **env).command).number("--tensor-parallel-size", "-tp") == size


@pytest.mark.parametrize(
    "env",
    [
        {"ENGINE_ARGS": "./weights --hf-token hf_secret"},
        {"VLLM_EXTRA_ARGS": "--hf_token=hf_secret --model ./weights"},
        {"VLLM_CONFIG_FILE": "vllm.yaml", "HF_TOKEN": "hf_secret"},
        {"MODEL": "./weights", "HUGGING_FACE_HUB_TOKEN": "hf_secret"},
    ],
)
def test_a_model_named_among_vllms_options_counts(env, tmp_path):
    write(tmp_path / "vllm.yaml", "model: ./weights\n")
    launch = planned(**env, MODEL_NAME="")
    assert launch.command[2:5] == [str(tmp_path / "weights"), "--served-model-name", "weights"]
    assert "--model" not in launch.command and "hf_secret" not in " ".join(launch.command)
    assert launch.env["HF_TOKEN"] == "hf_secret"


def test_naming_no_model_on_a_platform_is_an_error():
    with pytest.raises(ConfigError, match="MODEL_NAME"):
        planned(MODEL_NAME="")


def test_a_config_file_beats_stokers_defaults_and_not_its_settings(tmp_path):
    lines = ["max_num_seqs: 5", "tensor-parallel-size: 1", "max-model-len: 99", "served-model-name: [a, b]"]
    (tmp_path / "vllm.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    launch = planned(2, VLLM_CONFIG_FILE="vllm.yaml", MAX_MODEL_LEN="512")
    assert (launch.command[3:-4], launch.slots) == (["--max-model-len", "512", "--config", "vllm.yaml"], 5)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "no such file"),
        (b"a: 1\nb: [\n", "line 3"),
        (b"- a", "flag: value"),
        ("a: 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_config_file_that_vllm_would_not_take_is_refused_at_once(tmp_path, content, reason):
    if content:
        (tmp_path / "vllm.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=f"VLLM_CONFIG_FILE.*{reason}"):
        planned(VLLM_CONFIG_FILE="vllm.yaml")


def test_weights_that_only_vllm_can_fetch_are_left_to_it():
    assert planned(MODEL_NAME="s3://bucket/model").command[2] == "s3://bucket/model"
    launch = planned(MODEL_NAME="a/b", MODEL_REVISION="v2", LOAD_FORMAT="mistral")
    assert (launch.command[2], Flags(launch.command).value("--revision")) == ("a/b", "v2")


def test_adapters_turn_lora_on_with_room_for_their_rank(tmp_path):
    adapter = peft_folder(tmp_path / "a", r=48, layers=1)
    flags = Flags(
        planned(LORA_MODULES=json.dumps([{"name": "a", "path": str(adapter)}]), ENABLE_LORA="0").command
    )
    assert json.loads(flags.value("--lora-modules")) == {"name": "a", "path": str(adapter)}
    assert flags.has("--enable-lora") and not flags.has("--no-enable-lora")
    assert flags.number("--max-lora-rank") == 64


def test_flags_are_asked_once_for_each_version_and_never_in_a_dry_run(package):
    assert (added(SEED="1", dry_run=True), times_asked(package)) == ("", 0)
    assert added(SEED="1") == added(SEED="1", dry_run=True) == added(SEED="1") == "--seed 1"
    assert times_asked(package) == 1
    write(package / "_version.py", "__version__ = '2.0'")
    planned()
    assert times_asked(package) == 2


def test_flags_baked_with_no_gpu_are_found_at_run_time(package):
    env = {**os.environ, "STOKER_CACHE": str(store.BAKED)}
    subprocess.run([sys.executable, "-m", "engine.backends.vllm_flags"], env=env, check=True)
    assert (added(SEED="1"), times_asked(package)) == ("--seed 1", 1)


def test_a_build_fails_and_a_start_goes_on_when_vllm_cannot_be_asked(package):
    write(package / "platforms.py", "raise ImportError('libcuda')")
    build = subprocess.run(
        [sys.executable, "-m", "engine.backends.vllm_flags"], capture_output=True, text=True
    )
    assert build.returncode == 1 and "libcuda" in build.stderr
    assert added(SEED="1", DTYPE="half", TOKENIZER_NAME="a/b") == "--dtype half --tokenizer a/b"


@pytest.mark.parametrize(
    "head",
    [
        "#!{0}\n",
        "#!{0} -E\n",
        "#!/usr/bin/env python3.99\n",
        "#!/bin/sh\n'''exec' '{0}' \"$0\" \"$@\"\n' '''\n",
    ],
)
def test_vllms_own_python_is_read_from_its_script(tmp_path, head):
    python = write(tmp_path / "bin/python3.99", "")
    python.chmod(0o755)
    write(tmp_path / "bin/vllm", head.format(python))
    assert vllm_flags.interpreter(["vllm"]) == str(python)


def publish(hub, tmp_path, gigabytes=16, **config):
    with (tmp_path / "sparse").open("wb") as weights:
        weights.truncate(gigabytes << 30)
    files = {"config.json": json.dumps(config).encode(), "model.safetensors": tmp_path / "sparse"}
    hub.add("org/m", files)
    hub.hold_from = 1 << 20


def test_on_a_gpu_it_gets_the_longest_context_that_fits_unless_one_is_set(package):
    def context(**env):
        return Flags(planned(1, **env).command).value("--max-model-len")

    assert (context(), context(MAX_MODEL_LEN="99"), context(ENGINE_ARGS="--max-model-len 7")) == (
        "auto",
        "99",
        "7",
    )
    write(package / "_version.py", "__version__ = '0.11.2'")
    assert context() is None


def test_weights_that_cannot_fit_are_refused_before_their_download(hub, tmp_path):
    publish(hub, tmp_path, torch_dtype="bfloat16")
    with pytest.raises(DoesNotFit, match=r"needs 18\.0 GB .* 16\.0 GB is free.* would do is 20 GB"):
        planned(1, MODEL_NAME="org/m", GPU_MEMORY_GB="16")
    assert hub.downloaded == {"config.json"}
    for env in ({"GPU_MEMORY_GB": "2x12"}, {"GPU_MEMORY_GB": "16", "QUANTIZATION": "fp8"}):
        assert planned(1, True, MODEL_NAME="org/m", **env).slots == 64


@pytest.mark.parametrize(
    ("name", "config", "form"),
    [
        ("org/m", {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ("org/m", {"quantization": {"bits": 4, "group_size": 64}}, "mlx"),
        ("org/m-GGUF:Q4_0", {}, "gguf"),
    ],
)
@pytest.mark.slow
def test_a_format_that_it_cannot_load_is_refused_before_its_download(hub, tmp_path, name, config, form):
    publish(hub, tmp_path, **config)
    hub.add("org/m-GGUF", {"m-Q4_0.gguf": sparse.model(tmp_path, "llama-8b")})
    with pytest.raises(ConfigError, match=f"no plugin for {form} weights"):
        planned(MODEL_NAME=name)
    points = f"[vllm.general_plugins]\nloader = vllm_{form}_plugin:register"
    write(tmp_path / "site/plugin-1.dist-info/entry_points.txt", points)
    write(tmp_path / "site/plugin-1.dist-info/METADATA", "Name: plugin")
    assert planned(dry_run=True, MODEL_NAME=name).command


@pytest.mark.parametrize("home", ["common", "openai"])
def test_its_flags_are_found_in_other_versions_too(package, home):
    (package / "entrypoints/launchers").rename(package / "entrypoints" / home)
    assert added(SEED="1") == "--seed 1"


def test_a_side_model_gets_a_small_share_and_none_of_the_main_models_variables(monkeypatch):
    for name, value in {
        "MODEL_NAME": "./weights",
        "EMBEDDING_MODEL": "./weights",
        "GPU_MEMORY_GB": "20",
        "DTYPE": "half",
    }.items():
        monkeypatch.setenv(name, value)
    side, main = (
        Flags(Vllm(role.settings).plan(role.planner(Machine())).command) for role in roles(Settings.load())
    )
    assert (side.value("--runner"), side.value("--dtype"), main.value("--dtype")) == ("pooling", None, "half")
    assert [flags.value("--gpu-memory-utilization") for flags in (side, main)] == ["0.1", "0.8"]


LAYERS = {"num_hidden_layers": 64, "num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128}


@pytest.mark.parametrize(
    ("config", "env", "said"),
    [
        (
            {"quantization_config": {"quant_method": "awq"}},
            {"QUANTIZATION": "awq", "GPU_MEMORY_GB": "16"},
            "needs 18.0",
        ),
        (LAYERS, {"MAX_MODEL_LEN": "32768", "GPU_MEMORY_GB": "24"}, "cache 8.0 .* less in MAX_MODEL_LEN"),
        (LAYERS, {"GPU_MEMORY_GB": "3x8"}, r"8.0 \+ 8.0 GB is free"),
        (LAYERS, {"GPU_MEMORY_GB": "80", "ENGINE_ARGS": "-tp 2"}, "ask for 2 GPUs, and it has 1"),
    ],
)
def test_what_would_stop_vllm_after_the_download_is_refused_before(hub, tmp_path, config, env, said):
    publish(hub, tmp_path, **config)
    with pytest.raises(ConfigError, match=said):
        planned(1, MODEL_NAME="org/m", **env)


def test_speculation_and_the_kept_caches_yield_to_the_users_own(tmp_path, monkeypatch):
    assert '"method": "ngram"' in added(NGRAM_SPECULATION="on")
    assert added(NGRAM_SPECULATION="on", ENGINE_ARGS="--speculative-config {}") == "--speculative-config '{}'"
    assert planned().env["VLLM_ENABLE_STARTUP_PLAN"] == "1"
    settings = Settings.load({**os.environ, "MODEL_NAME": "./weights"})

    def env():
        return Planning(Vllm(settings), Planner(settings, Machine(("GPU",), 1), 1234)).launch.env

    assert env()["CUDA_CACHE_PATH"] == str(tmp_path / "cache/cuda")
    monkeypatch.setenv("CUDA_CACHE_PATH", "/mine")
    assert "CUDA_CACHE_PATH" not in env()


@pytest.mark.parametrize("command", ["", f"{sys.executable} -m vllm.entrypoints.openai.api_server"])
async def test_vllm_imports_while_its_weights_download(hub, package, tmp_path, command):
    says = "import os, sys\nprint('serves', sys.argv[1:], os.environ['LATE'], 'slow' in sys.modules)\n"
    write(tmp_path / "bin/vllm", f"#!{sys.executable}\n{says}")
    write(tmp_path / "site/slow.py", f"open({str(tmp_path / 'imported')!r}, 'a').write('x')")
    write(
        package / "entrypoints/openai/api_server.py",
        f"import slow\nif __name__ == '__main__': exec({says!r})",
    )
    hub.add("o/r", {"config.json": b"{}", "tokenizer.json": b"{}", "model.safetensors": b"x" * 20_000})
    hub.hold_from = 10_000
    planning = asyncio.create_task(asyncio.to_thread(planned, MODEL_NAME="o/r", ENGINE_COMMAND=command))
    await until(lambda: (tmp_path / "imported").exists() or planning.done())
    assert not planning.done()
    hub.release.set()
    launch = await planning
    launch.env["LATE"] = "a key"
    for is_first in (True, False):  # a restart is an ordinary start
        process = launch.start()
        assert await process.exited() == 0
        await process.stop()
        words = launch.command[3 if command else 1 :]
        assert process.output[-1] == f"serves {words} a key {is_first or bool(command)}"
    assert (tmp_path / "imported").read_text() == "x" * (2 if command else 1)
    assert planned(MODEL_NAME="o/r", ENGINE_COMMAND=command).early is None
