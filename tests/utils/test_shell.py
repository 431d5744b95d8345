"""ENGINE_ARGS as people paste it."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from utils.errors import ConfigError
from utils.settings import Settings, shell


@pytest.mark.parametrize(
    "pasted",
    [
        "-c 8 --jinja",
        "-c 8 \\\n  --jinja",
        "-c 8 \\ \r\n  --jinja \\",
        "-c 8 \\ --jinja",
        "-c 8 \\--jinja",
        "-c 8  # the context\n--jinja",
        "-c 8 #small\n--jinja; echo done",
        "cd build && export A=1; ./llama-server -c 8 --jinja",
        "./build/bin/llama-server -c 8 --jinja",
        "$ CUDA_VISIBLE_DEVICES=0 nohup llama-server -c $SIZE --jinja > log 2>&1 &",
        'llama serve -c "${SIZE}" --jinja | tee log',
        "python3 -m vllm.entrypoints.openai.api_server -c 8 --jinja",
    ],
)
def test_a_pasted_command_gives_its_flags(pasted, monkeypatch):
    monkeypatch.setenv("SIZE", "8")
    assert Settings.load({"ENGINE_ARGS": pasted}).engine_args == ("-c", "8", "--jinja")


def test_a_home_is_expanded_and_no_command_runs(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    words = shell.arguments("-m ~/m.gguf '~/$HOME' `id` $(id) $UNSET_NAME a#b")
    assert words == ["-m", "/home/me/m.gguf", "~/$HOME", "`id`", "$(id)", "$UNSET_NAME", "a#b"]


@given(st.lists(st.text()))
def test_quoted_words_stay_as_they_are(words):
    assert shell.arguments(shlex.join(["--flag", *words])) == ["--flag", *words]


def test_an_open_quotation_is_refused():
    with pytest.raises(ConfigError, match=r"ENGINE_ARGS .*no closing quotation"):
        Settings.load({"ENGINE_ARGS": "--alias 'a"})


@pytest.mark.parametrize(
    ("typed", "sizes"), [("24", (24,)), (" 22.5 GB", (22.5,)), ("2x24GiB", (24, 24)), ("24, 48", (24, 48))]
)
def test_gpu_memory_is_read_as_typed(typed, sizes):
    assert Settings.load({"GPU_MEMORY_GB": typed}).gpu_memory_gb == sizes


@pytest.mark.parametrize("typed", ["0", "-1", "24576", "nan", "A100", "24,"])
def test_other_gpu_memory_is_refused(typed):
    with pytest.raises(ConfigError, match=r"GPU_MEMORY_GB.*must be gigabytes"):
        Settings.load({"GPU_MEMORY_GB": typed})
