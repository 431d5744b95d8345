"""`stoker check`."""

import importlib
import json
import os
import re
import sys
from unittest import mock

import pytest
from click.testing import CliRunner

from engine.backends import KINDS
from stoker.all_settings import GROUPS
from stoker.cli import main
from tests.engine.models.helpers import tiny_llama
from tests.support import models, sparse
from tests.support.gpus import driver, sliced_driver
from tests.support.worker import ROOT, STOKER, run
from utils.settings.environ import SettingsGroup

pytestmark = pytest.mark.processes

DOTENV = "# mine\nMODEL_NAME=org/m\nSERVED_MODEL_NAME=módel\nMAX_MODEL_LEN=4096\n"


@pytest.fixture
def check(tmp_path, hub):
    hub.add("org/model", tiny_llama())

    def run(*flags, **env):
        env = {name: str(value) for name, value in {"STOKER_CACHE": tmp_path / "cache", **env}.items()}
        with mock.patch.dict(os.environ, env):
            return CliRunner().invoke(main, ["check", *flags], catch_exceptions=False)

    return run


def row(result, name):
    return re.search(rf"^  {name} +(.*)", result.stdout, re.MULTILINE)[1]


def test_every_group_of_settings_is_listed():
    for path in (ROOT / "stoker").rglob("*.py"):
        if "(SettingsGroup)" in path.read_text("utf-8"):
            importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    declared = {
        name
        for group in SettingsGroup.__subclasses__()
        if not group.__module__.startswith("tests")
        for name in group.model_fields
    }
    listed = [name for group in GROUPS for name in group.model_fields]
    assert declared <= set(listed) and len(listed) == len(set(listed))


@pytest.mark.parametrize("engine", KINDS)
def test_it_shows_every_setting_and_a_command_and_writes_nothing(check, engine, tmp_path):
    result = check("--all", ENGINE=engine, MODEL_NAME="org/model", MAX_CONCURRENCY="3")
    assert (result.exit_code, result.stderr) == (0, "")
    assert all(row(result, name.upper()) for group in GROUPS for name in group.model_fields)
    assert (row(result, "MAX_CONCURRENCY"), row(result, "Slots")) == ("3", "3")
    assert row(result, "STALL_TIMEOUT") == "(default: 300)"
    assert row(result, "Engine command") and list(tmp_path.iterdir()) == []


@pytest.mark.real
def test_it_says_where_the_weights_are(check):
    assert "would be downloaded" in row(check(MODEL_NAME="org/model"), "Model")
    result = check(MODEL_NAME=str(models.demo_gguf()))
    assert row(result, "Model") == f"{models.demo_gguf()} (the local disk)"
    assert f"-m {models.demo_gguf()} " in row(result, "Engine command")


def test_it_says_which_variable_a_value_came_from_and_which_are_ignored(check):
    result = check(ENGINE="vllm", MODEL_NAME="a/b", VLLM_EXTRA_ARGS="--dtype half", SWAP_SPACE="4")
    assert row(result, "ENGINE_ARGS") == "--dtype half  (from VLLM_EXTRA_ARGS)"
    assert "SWAP_SPACE is retired" in result.stdout


@pytest.mark.parametrize("engine", ["llama.cpp", "vllm", "tgi"])
def test_secrets_are_masked(check, engine):
    secrets = {"HF_TOKEN": "hf_hush1", "API_KEY": "hush2", "ENGINE_API_KEY": "hush3"}
    flags = "--api-key hush4 --hf-token=hush5 --url https://me:hush6@example.test"
    result = check(ENGINE=engine, MODEL_NAME="a/b", ENGINE_ARGS=flags, **secrets)
    assert result.exit_code == 0 and "hush" not in result.output
    assert "hush" not in check("--json", ENGINE=engine, MODEL_NAME="a/b", ENGINE_ARGS=flags, **secrets).output
    assert row(result, "HF_TOKEN") == "***" and "--api-key '***'" in row(result, "Engine command")


def test_a_value_cannot_forge_a_line(check):
    assert row(check(SERVED_MODEL_NAME="a\n\x1b[2Jb"), "SERVED_MODEL_NAME") == r"a\n\x1b[2Jb"


def test_with_a_running_server_there_is_no_command(check):
    result = check(ENGINE_URL="127.0.0.1:9/v1")
    assert row(result, "Engine").endswith("http://127.0.0.1:9") and "Engine command" not in result.stdout


@pytest.mark.parametrize(
    ("env", "named"),
    [
        ({"MAX_CONCURRENCY": "lots"}, "MAX_CONCURRENCY='lots'"),
        ({"ENGINE": "sglang"}, "ENGINE='sglang'"),
        ({"OUTPUT_FORMAT": "xml"}, "OUTPUT_FORMAT"),
        ({"VAST_BENCHMARK_RUNS": "0"}, "VAST_BENCHMARK_RUNS"),
        ({"MODEL_NAME": "/no/such/folder"}, "MODEL_NAME"),
        ({"ENGINE_COMMAND": "/no/such/program"}, "ENGINE_COMMAND"),
        ({"ENDPOINT_TYPE": "lb"}, "MODEL_NAME"),
        ({"ENGINE_ARGS": "--chat-template-file gone.jinja"}, "gone.jinja"),
        ({"ENGINE_ARGS": "-m gone.gguf"}, "gone.gguf"),
        ({"ENGINE": "ollama", "ENGINE_ARGS": "--chat-template-file gone.jinja"}, "gone.jinja"),
        ({"ENGINE": "vllm", "CUSTOM_CHAT_TEMPLATE": "./gone.jinja"}, "gone.jinja"),
    ],
)
def test_a_wrong_setting_exits_1_with_one_line(check, env, named):
    result = check(**env)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert named in line
    result = check("--json", **env)
    assert result.exit_code == 1 and named in json.loads(result.stdout)["problems"][0]


@pytest.mark.parametrize(
    "saved",
    [
        DOTENV.encode("utf-8-sig"),
        DOTENV.encode("utf-16"),
        DOTENV.replace("\n", "\r\n\r\n").encode(),
        DOTENV.replace("MAX_MODEL_LEN=4096", "export max_model_len = '4096' ").encode(),
    ],
)
def test_a_dotenv_reads_the_same_however_it_was_saved(check, tmp_path, saved):
    (tmp_path / ".env").write_text(DOTENV, "utf-8")
    clean = check()
    assert (row(clean, "SERVED_MODEL_NAME"), row(clean, "MAX_MODEL_LEN")) == ("módel", "4096")
    (tmp_path / ".env").write_bytes(saved)
    assert check().stdout == clean.stdout


@pytest.fixture
def large(hub, tmp_path):
    hub.add("org/large", {"m-Q4_0.gguf": sparse.model(tmp_path, "qwen3-32b")})
    hub.hold_from = 1 << 20
    return {"MODEL_NAME": "org/large"}


def test_the_answer_comes_first_then_the_cards_then_what_was_set(check, large, hub):
    result = check(**large)
    answer, cards, settings, _ = result.stdout.split("\n\n")
    assert result.exit_code == 0 and answer.startswith(
        "It fits a card of 24 GB, with a pool of 19,968 tokens for 64 slots, up to 19,968 a request."
    )
    assert "16 GB  too small: it needs 19.6 GB" in cards and "141 GB  a pool of 493,824 tokens" in cards
    assert [line.split()[0] for line in settings.splitlines()[1:]] == ["MODEL_NAME", "STOKER_CACHE"]
    assert len(hub.served) == 1  # one header serves every card


def test_with_a_card_the_plan_is_that_cards_whatever_this_machine_has(check, large):
    result = check("--gpu", "48GB", "--json", **large, **driver((8000, 8192)), GPU_MEMORY_GB=16)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["fits"], report["slots"], report["context"]) == (0, True, 64, 40960)
    assert report["pool"] == 117248 and " -np 64 -c 117248 -kvu -ngl 999 " in " ".join(report["command"])
    assert report["memory_mib"] == {"weights": 17578, "cache": 29312, "buffers": 1217, "margin": 1024}


def test_a_model_that_does_not_fit_exits_1(check, large):
    for result in (check("--gpu", "16", **large), check(**large, ENGINE="ollama", **driver((16384, 16384)))):
        assert result.exit_code == 1 and result.stdout.startswith("It does not fit. The model needs 19.6 GB")
        assert re.search("24 GB  (a pool of 19,968|2 slots)", result.stdout)
    report = json.loads(check("--gpu", "16", "--json", **large).stdout)
    assert (report["fits"], report["command"], report["memory_mib"]["weights"]) == (False, [], 17578)
    result = check(**large, ENGINE_ARGS="-c 2000000")
    assert result.exit_code == 1 and result.stdout.startswith("It fits none of the common cards.")


def test_a_gpu_is_never_taken_for_a_cpu(check, large):
    result = check(**large, ENGINE="ollama", **sliced_driver(("1g.24gb", 24100)))
    assert result.stdout.startswith("It fits in 23.5 GB") and "MIG 1g.24gb" in row(result, "GPUs here")
    unknown = driver(("[Insufficient Permissions]", "[Insufficient Permissions]"))
    refused = check(**large, ENGINE="ollama", **unknown)
    assert refused.exit_code == 1 and "Set GPU_MEMORY_GB" in refused.stdout
    unlisted = check(**large, ENGINE_COMMAND="true", **unknown)
    assert "GPU_MEMORY_GB" in unlisted.stdout.partition("\n")[0]
    assert "CPU" not in refused.stdout + unlisted.stdout


@pytest.mark.real
def test_the_settings_that_it_prints_can_be_pasted_back(check):
    given = {"MODEL_NAME": models.demo_gguf(), "MAX_MODEL_LEN": "1K", "GPU_MEMORY_GB": "2x12"}
    given |= {"EXTRA_ROUTES": "/a;/b", "ENGINE_ARGS": "--alias 'a b'", "LOG_CONTENT": "Yes"}
    first = check("--all", **given)
    printed = dict(re.findall(r"^  ([A-Z_]+) {2,}(.*)", first.stdout, re.MULTILINE))
    assert printed["API_KEY"] == "(not set)"
    assert check("--all", **printed).stdout == first.stdout


def test_what_cannot_be_told_fails_only_when_a_card_was_asked_about(check):
    for flags, code in (((), 0), (("--gpu", "24"), 1)):
        result = check(*flags, MODEL_NAME="org/private")
        assert result.exit_code == code and "cannot be told" in result.stdout
        assert "the Hub has no repository org/private" in result.stdout


def test_a_card_that_is_no_number_is_a_usage_error(check):
    result = check("--gpu", "H100")
    assert result.exit_code == 2 and "such as 24" in result.stderr


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("MAX_CONCURENCY", "MAX_CONCURRENCY"),
        ("MODEL_NAEM", "MODEL_NAME"),
        ("MAX_MODEL_LENGTH", "MAX_MODEL_LEN"),
        ("engine", "ENGINE"),
        ("ENGINE_ARG", "ENGINE_ARGS"),
    ],
)
def test_a_misspelt_setting_is_named(check, name, meant):
    result = check(**{name: "hush"})
    assert (
        result.exit_code == 1
        and f"{name} is not a setting, and is ignored. Did you mean {meant}?" in result.stdout
    )
    assert "hush" not in result.output


def test_other_programs_variables_are_no_misspellings(check):
    names = (
        "HF_TOKEN_PATH HOSTNAME PORTS OPENAI_API_KEY MAX_NUM_SEQS MAX_LOG_LEN MODEL_IMPL VAST_TCP_PORT_3000"
    )
    assert check(**dict.fromkeys(names.split(), "1")).exit_code == 0


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("import no_such_module", "No module named"),
        ("print('hi'); exit(0)", "SystemExit"),
        ("", "defines no"),
    ],
)
def test_a_handler_that_does_not_import_is_named(check, tmp_path, monkeypatch, source, said):
    monkeypatch.setitem(sys.modules, "handler", importlib.import_module("handler"))
    (tmp_path / "handler.py").write_text(source)
    result = check("--json")
    assert result.exit_code == 1 and said in json.loads(result.stdout)["problems"][0]


def test_a_model_that_cannot_be_converted_is_named_without_its_weights(check, hub):
    hub.add("org/odd", tiny_llama({"architectures": ["OddForCausalLM"]}))
    result = check(ENGINE="llama.cpp", MODEL_NAME="org/odd")
    assert result.exit_code == 1 and "OddForCausalLM" in result.stderr
    assert "model.safetensors" not in hub.downloaded


def test_a_model_that_the_user_lets_spill_is_not_said_to_fit(check, large):
    assert check("--gpu", "16", **large, ENGINE_ARGS="--fit on").stdout.startswith(
        "It runs partly on the CPU"
    )


@pytest.mark.real
async def test_what_a_handlers_programs_print_stays_out_of_the_json(tmp_path):
    (tmp_path / "handler.py").write_text("import os\nos.system('echo hi')\nhandler = print")
    assert json.loads((await run([*STOKER, "check", "--json"], {"MODEL_NAME": models.demo_gguf()})).stdout)[
        "fits"
    ]
