import os
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from stoker import cli
from stoker.commands import fetch as fetch_command
from tests.support import models, sparse
from tests.support.hub import Hub
from utils import logs

TOKEN = "hf_0123456789abcdef"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "configure", mock.Mock())  # it would keep the runner's stderr
    with Hub() as hub, mock.patch.dict(os.environ):
        os.environ.update(HF_ENDPOINT=hub.url, STOKER_CACHE=str(tmp_path / "cache"))
        os.environ.update(HF_HOME=str(tmp_path / "hf"), ENGINE_COMMAND=str(models.llama_server()))
        hub.add("acme/private", {"m-Q4_K_M.gguf": sparse.small_sliding(tmp_path / "m.gguf")}, token=TOKEN)
        yield hub


def fetch(*arguments, **env):
    with mock.patch.dict(os.environ, env):
        return CliRunner().invoke(cli.main, ["fetch", *arguments])


def test_it_fills_the_cache_once_and_keeps_the_token_out_of_it(hub, tmp_path):
    Path("token").write_text(TOKEN)
    first = fetch("acme/private", "--token-file", "token", MODEL_NAME="acme/other")
    assert first.exit_code == 0, first.output
    assert Path(first.stdout.strip()).is_relative_to(tmp_path / "cache")
    assert Path(first.stdout.strip()).read_bytes() == (tmp_path / "m.gguf").read_bytes()
    files = [file for file in (tmp_path / "cache").rglob("*") if file.is_file()]
    assert not any(TOKEN.encode() in file.read_bytes() for file in files)

    hub.requests.clear()
    assert fetch(MODEL_NAME="acme/private").stdout == first.stdout
    assert not hub.requests


def test_an_empty_secret_is_no_token_and_the_error_says_what_is_missing(hub):
    Path("token").touch()
    result = fetch("acme/private", "--token-file", "token")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "acme/private" in result.stderr and "HF_TOKEN" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_is_read_as_any_shell_saves_it(encoding):
    Path("token").write_bytes(f'"{TOKEN}" \r\n\r\n'.encode(encoding))
    assert fetch_command._read_token(Path("token")) == TOKEN


@pytest.mark.parametrize(
    ("content", "cause"),
    [(f"{TOKEN}\n{TOKEN}", "nothing else"), (TOKEN * 500, "8,192 bytes")],
    ids=["two", "long"],
)
def test_a_wrong_token_file_is_refused_without_being_shown(hub, content, cause):
    Path("token").write_text(content)
    result = fetch("acme/private", "--token-file", "token")
    assert result.exit_code == 1 and cause in result.stderr
    assert TOKEN not in result.output and not hub.requests


def test_a_blank_model_is_not_taken_for_the_demo_model(hub):
    result = fetch("")
    assert result.exit_code == 2 and "MODEL is blank" in result.stderr


def test_another_servers_model_is_not_fetched(hub):
    result = fetch("acme/private", ENGINE_URL=hub.url)
    assert result.exit_code == 1 and "ENGINE_URL" in result.stderr and not hub.requests
