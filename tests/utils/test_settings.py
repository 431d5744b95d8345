import os
import re
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.models.names import adapter_sources
from utils import logs
from utils.errors import ConfigError
from utils.settings import ServerSettings, Settings, environ


@pytest.mark.parametrize("typed", ["", "  ", "None", "null", "NONE", '""', "'none'"])
def test_ways_to_leave_a_setting_unset(typed):
    assert Settings.load({"MAX_MODEL_LEN": typed, "LOG_CONTENT": typed}) == Settings.load({})


@given(
    st.sampled_from([("true", True), ("1", True), ("yes", True), ("on", True), ("0", False), ("off", False)]),
    st.sampled_from([str.upper, str.title, str.lower]),
    st.sampled_from(["{}", " {} ", '"{}"', " '{}'\t"]),
)
def test_booleans_as_people_type_them(pair, case, wrapping):
    assert Settings.load({"LOG_CONTENT": wrapping.format(case(pair[0]))}).log_content is pair[1]


@given(st.sampled_from(sorted(Settings.model_fields)), st.text(max_size=12))
def test_any_value_is_accepted_or_refused_in_one_line_that_names_it(name, value):
    try:
        Settings.load({name.upper(): value})
    except ConfigError as error:
        assert error.message.startswith(name.upper())
        assert "\n" not in error.message


def test_a_wrong_value_is_shown_unless_it_may_be_secret():
    with pytest.raises(ConfigError, match=r"MAX_CONCURRENCY='many'.*integer"):
        Settings.load({"MAX_CONCURRENCY": "many"})
    with pytest.raises(ConfigError, match="ENGINE_ARGS") as raised:
        Settings.load({"ENGINE_ARGS": "--api-key 'hunter2"})
    assert "hunter2" not in raised.value.message


@pytest.mark.parametrize("url", ["http://h:1", "http://h:1/", "http://h:1/v1", "http://h:1/v1/", "h:1"])
def test_engine_url_with_or_without_v1(url):
    assert Settings.load({"ENGINE_URL": url}).engine_url == "http://h:1"


@pytest.mark.parametrize("route", ["http://other/x", "//other/x", "/a/../b", "/a?b", "/a%2f", "x", "/a@b"])
def test_extra_routes_are_plain_paths(route):
    with pytest.raises(ConfigError, match="EXTRA_ROUTES"):
        Settings.load({"EXTRA_ROUTES": route})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_dotenv_as_editors_save_it_and_below_the_environment(encoding, newline, monkeypatch):
    lines = ['MODEL_NAME="org/modèle"', "", "# note", "export prefetch = 3", "MAX_CONCURRENCY=4", ""]
    Path(".env").write_bytes(newline.join(lines).encode(encoding))
    monkeypatch.setenv("MAX_CONCURRENCY", "5")
    monkeypatch.setenv("PREFETCH", "")
    settings = Settings.load()
    assert (settings.model_name, settings.prefetch, settings.max_concurrency) == ("org/modèle", 3, 5)


def test_a_broken_dotenv_line_is_named_and_not_skipped():
    Path(".env").write_text("PREFETCH=1\n\nMODEL_NAME org/model\n")
    with pytest.raises(ConfigError, match="line 3"):
        Settings.load()


def test_a_secret_inside_a_json_flag_is_masked():
    shown = logs.masked_command(["--loader", '{"s3_secret_access_key": "hunter2", "threads": "8"}'], {})
    assert shown == """--loader '{"s3_secret_access_key": "***", "threads": "8"}'"""


def test_secrets_are_masked_in_a_command():
    command = [
        "x",
        "--api-key",
        "k1",
        "--hf-token=hf_abcdef",
        "--max-tokens",
        "9",
        "https://me:pw@h/m",
        "envsecret",
    ]
    shown = logs.masked_command(command, {"HF_TOKEN": "envsecret"})
    assert shown == "x --api-key '***' '--hf-token=***' --max-tokens 9 'https://***@h/m' '***'"


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        (r'"team\new\tuned"', r"team\new\tuned"),
        (r"'\\server\share'", r"\\server\share"),
        ('"C:\\Users\\me\\"', "C:\\Users\\me\\"),
        ("C:\\cache\\", "C:\\cache\\"),
        ("a#b$c${HOME}", "a#b$c${HOME}"),
        ("#a", "#a"),
        ('"a # b" # it\'s a "note"', "a # b"),
        ("it's # a 'note'", "it's"),
        ("""--stop ' #' --x '{"a": 1}' # note""", """--stop ' #' --x '{"a": 1}'"""),
        ("  # nothing yet", ""),
        ('"--one \\\n  --two"', "--one \\\n  --two"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_values_in_dotenv_are_literal(typed, value, newline):
    Path(".env").write_bytes(f'NAME={typed}\nNEXT="b"'.replace("\n", newline).encode())
    assert environ.dotenv() == {"NAME": value, "NEXT": "b"}


@pytest.mark.parametrize("typed", ['"hunter2', r'"{\"a\": \"hunter2\"}"', '"hunter2" --flag'])
def test_quotes_in_dotenv_that_enclose_only_a_part_are_refused_by_line(typed):
    Path(".env").write_text(f'FIRST=1\nNAME={typed}\nNEXT="b"\n')
    with pytest.raises(ConfigError, match=r"line 2.*NAME") as raised:
        environ.dotenv()
    assert "hunter2" not in raised.value.message


def test_none_in_dotenv_is_a_choice_for_llama_cpp():
    Path(".env").write_text("LLAMA_ARG_DEVICE=none\nMODEL_REVISION=none\n")
    with mock.patch.dict(os.environ):
        environ.export_files()
        assert (os.getenv("LLAMA_ARG_DEVICE"), os.getenv("MODEL_REVISION")) == ("none", None)


def test_names_and_routes_in_another_letter_case(monkeypatch):
    typed = {"max_model_len": "8,192", "Max_Polls": "2", "MAX_POLLS": "3", "ENGINE_URL": "HTTP://h:1/V1"}
    typed |= {"EXTRA_ROUTES": "/Detokenize", "allowed_routes": "/V1/Models, DETOKENIZE"}
    for name, value in typed.items():
        monkeypatch.setenv(name, value)
    settings = Settings.load()
    assert (settings.max_model_len, settings.max_polls, settings.engine_url) == (8192, 3, "http://h:1")
    assert "/detokenize" in settings.extra_routes
    assert settings.allowed_routes == ("/v1/models", "/Detokenize", "/detokenize")


@pytest.mark.parametrize(
    ("name", "typed", "said"),
    [
        ("EXTRA_ROUTES", "/a, /b?c, /d", "item 2, '/b?c',"),
        ("ALLOWED_ROUTES", "/v1/models, /v1/chat", "item 2, '/v1/chat',"),
        ("GPU_MEMORY_GB", "24, 24576", "item 2, '24576',"),
        ("LORA_MODULES", '[{"name": "a", "path": "b"}, {"name": "c"}]', "item 2 lacks"),
        ("LORA_ADAPTERS", "a=org/a, b=", "item 2, 'b=',"),
        ("LORA_ADAPTERS", "a=org/a, b=org/b, a=org/c", "item 3 is the second one named 'a'"),
    ],
)
def test_an_error_about_a_list_says_which_item(name, typed, said):
    with pytest.raises(ConfigError, match=f"^{name}.*{re.escape(said)}"):
        adapter_sources(Settings.load({"ENGINE": "vllm", name: typed}))


@pytest.mark.parametrize(
    ("name", "pasted"),
    [
        ("API_KEY", "***"),
        ("RERANK_API_KEY", "'***'"),
        ("EMBEDDING_URL", "***"),
        ("LLAMA_API_KEY", "***"),
        ("ENGINE_ARGS", "llama-server -np 2 --api-key '***'"),
        ("ENGINE_COMMAND", "vllm serve '--hf-token=***'"),
    ],
)
def test_a_masked_secret_that_is_pasted_back_is_refused(name, pasted):
    group = ServerSettings if name == "API_KEY" else Settings
    with pytest.raises(ConfigError, match=f"^{name} holds"):
        group.load({name: pasted})


@pytest.mark.parametrize(
    ("command", "program", "flags"),
    [
        ("/app/llama-server -m my.gguf", "/app/llama-server", "-m my.gguf"),
        ("vllm serve org/m", "vllm serve", "org/m"),
        (
            "python3 -m vllm.entrypoints.api_server --seed 1",
            "python3 -m vllm.entrypoints.api_server",
            "--seed 1",
        ),
        ("python3 -m mine --seed 1", "python3 -m mine --seed 1", ""),
        ("numactl -N 0 llama-server", "numactl -N 0 llama-server", ""),
    ],
)
def test_an_engines_flags_in_its_command_are_the_users_flags(command, program, flags):
    settings = Settings.load({"ENGINE_COMMAND": command, "ENGINE_ARGS": "--last"})
    assert settings.engine_command == tuple(program.split())
    assert settings.engine_args == (*flags.split(), "--last")


def test_a_variable_before_a_side_models_flags_is_refused_and_not_dropped():
    with pytest.raises(ConfigError, match=r"EMBEDDING_ARGS.*CUDA_VISIBLE_DEVICES"):
        Settings.load({"EMBEDDING_ARGS": "CUDA_VISIBLE_DEVICES=1 llama-server --pooling mean"})


@pytest.mark.parametrize(("typed", "sizes"), [("24", (24,)), ("2x24 GB", (24, 24)), ("7.5,48", (7.5, 48))])
def test_gpu_memory_is_a_figure_for_each_gpu(typed, sizes):
    assert Settings.load({"GPU_MEMORY_GB": typed}).gpu_memory_gb == sizes
