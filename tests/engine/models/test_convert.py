"""The converter: what it refuses, and that its results are the right ones on the real engine."""

import hashlib
import os
import subprocess

import gguf
import pytest
from filelock import FileLock

from engine.models import find_gguf, gguf_metadata, locate
from engine.models.convert import convert
from engine.models.names import parse
from tests.engine.models.helpers import llama, result, start, tiny_llama, write
from tests.support.models import demo_gguf, llama_server, lora_gguf
from tests.support.net import until
from utils.errors import ConfigError

QUESTION = "What is the capital of France?"


@pytest.mark.real
def test_the_demo_models_weights_are_those_of_llama_cpps_own_converter():
    # The digest is of the tensors that convert_hf_to_gguf.py writes, put in this file's order.
    with demo_gguf().open("rb") as file:
        file.seek(-143_025_408, os.SEEK_END)
        digest = hashlib.sha256(file.read())
    assert digest.hexdigest() == "88c3d57ec9ff7ec4988855cd247e95a7e8786815f29307a5bf968f2506d4a9bc"
    assert gguf_metadata(demo_gguf())["llama.context_length"] == 8192


@pytest.mark.real
async def test_a_split_model_from_the_hub_answers_and_an_adapter_changes_it(hub, settings, tmp_path):
    split = [
        llama_server().with_name("llama-gguf-split"),
        "--split-max-tensors",
        "150",
        demo_gguf(),
        "m-Q8_0",
    ]
    subprocess.run(split, check=True, capture_output=True)
    hub.add("o/r", {f"Q8_0/{path.name}": path for path in tmp_path.glob("m-Q8_0-*.gguf")})
    model = find_gguf("o/r:Q8_0", settings).path
    adapter = find_gguf(str(lora_gguf(tmp_path)), settings).path
    assert model.name == "m-Q8_0-00001-of-00002.gguf"

    async with llama(model, "--lora", adapter, "--no-warmup") as post:
        job = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 7}
        plain, adapted = (
            post("/v1/chat/completions", **job, lora=[{"id": 0, "scale": scale}])["choices"][0]["message"]
            for scale in (0, 1)
        )
        pieces = post("/tokenize", content="don't 12<|im_end|>", with_pieces=True)["tokens"]
    assert plain["content"] == "The capital of France is Paris."
    assert adapted["content"] != plain["content"]
    assert [token["piece"] for token in pieces] == ["don", "'t", " ", "1", "2", "<|im_end|>"]


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(hub, settings):
    hub.add("o/r", tiny_llama({"architectures": ["Qwen3ForCausalLM"]}))
    with pytest.raises(ConfigError, match=r"Qwen3ForCausalLM.*GGUF repository.*ENGINE=vllm"):
        find_gguf("o/r", settings)
    assert "model.safetensors" not in hub.downloaded


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (tiny_llama({"rope_scaling": {"rope_type": "llama3"}}), "rope_scaling"),
        (tiny_llama({"rope_parameters": {"rope_type": "yarn"}}), "yarn"),
        (tiny_llama({"quantization_config": {"bits": 4}}), "already quantised"),
        (tiny_llama({"max_position_embeddings": None}), "damaged"),
        (tiny_llama(tokenizer={"pre_tokenizer": {"type": "Metaspace"}}), "not SmolLM's"),
        (tiny_llama(tokenizer={"normalizer": {"type": "NFC"}}), "normalizer"),
        ({**tiny_llama(), "config.json": b"{"}, "config.json is not JSON"),
        ({**tiny_llama(), "model.safetensors": tiny_llama()["model.safetensors"][:-8]}, "cut short"),
    ],
)
def test_what_might_convert_wrongly_is_refused(tmp_path, files, message):
    folder = write(tmp_path / "model", files)
    with pytest.raises(ConfigError, match=message):
        convert(vars(parse(str(folder))), str(folder), str(tmp_path / "out" / "m.gguf"))
    assert not list(tmp_path.glob("out/*.gguf*"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_convert_alike(tmp_path, encoding):
    files = {**tiny_llama(), "chat_template.jinja": b"{{ messages }}\n"}
    edited = {
        name: files[name].decode().replace("\n", "\r\n").encode(encoding)
        for name in ("config.json", "tokenizer_config.json", "chat_template.jinja")
    }
    for name, content in (("clean", files), ("edited", {**files, **edited})):
        folder = str(write(tmp_path / name, content))
        convert(vars(parse(folder)), folder, f"{folder}/m.gguf")
    clean = (tmp_path / "clean/m.gguf").read_bytes()
    assert b"{{ messages }}" in clean
    assert (tmp_path / "edited/m.gguf").read_bytes() == clean


async def test_two_starts_convert_once_over_what_a_killed_one_left(settings, tmp_path):
    folder = write(tmp_path / "model", tiny_llama())
    target = find_gguf("./model:F32", settings).path
    rows = next(t.data for t in gguf.GGUFReader(target).tensors if t.name == "blk.0.attn_q.weight")
    assert list(rows[:4, 0]) == [0, 8, 1, 9]

    expected, abandoned = target.read_bytes(), target.with_name(f".{target.name}.0.tmp")
    target.rename(abandoned)
    assert locate("./model:F32", settings, gguf=True) is None
    find, cache = "find_gguf('./model:F32', settings).path", settings.cache_dir
    lock = FileLock(target.with_suffix(".lock"))
    with lock, start(find, cache, "a") as a, start(find, cache, "b") as b:
        await until(lambda: all("Waiting" in (tmp_path / log).read_text() for log in "ab"))
        lock.release()
        assert result(a, "a").read_bytes() == result(b, "b").read_bytes() == expected
    assert sum("Converting" in (tmp_path / log).read_text() for log in "ab") == 1
    assert not abandoned.exists()

    write(folder, tiny_llama({"max_position_embeddings": 1000}))
    assert locate("./model:F32", settings, gguf=True) is None
