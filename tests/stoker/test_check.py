"""`stoker check`."""

import importlib
import os
import re
from unittest import mock

import pytest
from click.testing import CliRunner

from engine.backends import KINDS
from stoker.all_settings import GROUPS
from stoker.cli import main
from tests.support import models
from tests.support.worker import ROOT
from utils.settings.environ import SettingsGroup

DOTENV = "# mine\nMODEL_NAME=org/m\nSERVED_MODEL_NAME=módel\nMAX_MODEL_LEN=4096\n"


@pytest.fixture
def check(tmp_path):
    def run(**env):
        with mock.patch.dict(os.environ, {"STOKER_CACHE": str(tmp_path / "cache"), **env}):
            return CliRunner().invoke(main, ["check"], catch_exceptions=False)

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
    result = check(ENGINE=engine, MODEL_NAME="org/model-GGUF", MAX_CONCURRENCY="3")
    assert (result.exit_code, result.stderr) == (0, "")
    assert all(row(result, name.upper()) for group in GROUPS for name in group.model_fields)
    assert (row(result, "MAX_CONCURRENCY"), row(result, "Slots")) == ("3", "3")
    assert row(result, "STALL_TIMEOUT") == "(default: 300)"
    assert row(result, "Engine command") and list(tmp_path.iterdir()) == []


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
    ],
)
def test_a_wrong_setting_exits_1_with_one_line(check, env, named):
    result = check(**env)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert named in line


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
