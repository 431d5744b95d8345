"""Which adapter a job's `model` means."""

import os

import pytest

from engine.loading.sources import Sources
from utils.errors import ConfigError


def peft(folder):
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_text("weights")
    return folder


@pytest.fixture
def sources(tmp_path):
    peft(tmp_path / "adapters/legal")
    peft(tmp_path / "adapters/run 2/checkpoint-500")
    (tmp_path / "adapters/sql.gguf").write_text("GGUF")
    (tmp_path / "adapters/notes.txt").write_text("")
    (tmp_path / "adapters/latest").symlink_to("legal")
    (tmp_path / "adapters/escape").symlink_to(peft(tmp_path / "private"))
    (tmp_path / "adapters/linked").mkdir()
    (tmp_path / "adapters/linked/adapter_config.json").symlink_to(tmp_path / "private/adapter_config.json")
    return Sources(["./adapters", "Acme", "https://huggingface.co/other/"])


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("legal", "{}/legal"),
        ("latest", "{}/legal"),
        ("run 2/checkpoint-500", "{}/run 2/checkpoint-500"),
        ("sql", "{}/sql.gguf"),
        ("sql.gguf", "{}/sql.gguf"),
        ("acme/legal-v2", "hf://acme/legal-v2"),
        ("ACME/legal@v1.2/checkpoint-9", "hf://ACME/legal@v1.2/checkpoint-9"),
        ("other/one/lora.gguf", "hf://other/one/lora.gguf"),
    ],
)
def test_a_name_in_a_source(sources, tmp_path, name, source):
    assert sources.find(name).source == source.format(tmp_path / "adapters")


@pytest.mark.parametrize(
    "name",
    [
        *("nothing", "notes.txt", "run 2", ".", "legal/", "legal\0", "legal\n", "x" * 5000, "\ud800"),
        *("acme/legal/tree/0123abc", "acme/legal/blob/0123abc/a.gguf", "acme/legal@v1/resolve/0123abc/a"),
        *("linked", "escape", "../private", "legal/../../private", "{}/private", "~/private"),
        *("stranger/legal", "acme", "acme-evil/legal", "acme/../stranger/x", "hf://stranger/x", "acme/a\n"),
        *("acme/legal@refs/pr/1", "acme/legal@0123abc", "acme/legal:refs/pr/1", "acme/legal@refs%2Fpr%2F1"),
    ],
)
def test_no_other_name_finds_anything(sources, tmp_path, name):
    assert sources.find(name.format(tmp_path)) is None


def test_an_adapter_that_is_saved_again_is_another_one(sources, tmp_path):
    before = sources.find("legal")
    assert sources.find("legal") == before
    os.utime(tmp_path / "adapters/legal/adapter_model.safetensors", (1, 1))
    assert sources.find("legal").key != before.key


@pytest.mark.parametrize("entry", ["acme/one-adapter", "adapters", "*", "s3://bucket"])
def test_an_entry_that_is_not_clearly_a_folder_or_an_owner_is_refused(tmp_path, entry):
    (tmp_path / "adapters").mkdir()
    with pytest.raises(ConfigError, match="LORA_SOURCES is not accepted: item 2"):
        Sources(["acme", entry])
