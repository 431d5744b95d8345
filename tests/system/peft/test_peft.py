"""Converted adapters on real llama.cpp, against the real peft. `make test-peft` runs these."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from engine.launch import Planner
from engine.models import find_folder, find_gguf
from engine.models.adapters import matching
from engine.models.adapters.config import LoraConfig
from engine.runtime.machine import Machine
from tests.engine.models.helpers import llama
from tests.support import models
from tests.system.peft import bases
from utils.errors import ConfigError
from utils.settings import Settings

pytestmark = [pytest.mark.peft, pytest.mark.real]

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "gemma3-multimodal", "phi3")
ADAPTERS = ("plain", "rslora", "patterns", "one-layer")
TOLERANCE = 0.01  # in any token's log-probability
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The folder that reference.py has filled."""
    folder = tmp_path_factory.mktemp("peft")
    cached = Settings(stoker_cache=models.CACHE)
    berts = [find_folder(name, cached).path for name in (models.EMBEDDING_MODEL, models.RERANK_MODEL)]
    command = [Path(sys.prefix, "peft/bin/python"), Path(__file__).with_name("reference.py")]
    done = subprocess.run([*command, folder, models.demo_folder(), *berts], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for family in FAMILIES:
        bases.write(folder / family / "base.gguf", **json.loads((folder / family / "base.json").read_text()))
    return folder


def converted(adapter, base, settings):
    planner = Planner(settings.model_copy(update={"model_name": str(base)}), Machine(), port=0)
    return planner.adapter(str(adapter), gguf=True)


def largest_error(post, prompts, expected, lora):
    errors = []
    for prompt, wanted in zip(prompts, expected, strict=True):
        reply = post("/completion", prompt=prompt, n_predict=1, n_probs=64, cache_prompt=False, lora=lora)
        likeliest = reply["completion_probabilities"][0]["top_logprobs"]
        assert len(likeliest) == 64
        errors += [abs(token["logprob"] - wanted[token["id"]]) for token in likeliest]
    return max(errors)


async def errors_of(folder, settings, names):
    """How far llama.cpp is from peft, with each of these adapters and with none."""
    expected = json.loads((folder / "expected.json").read_text())
    base = folder / "base.gguf"
    flags = [word for name in names for word in ("--lora", converted(folder / name, base, settings))]
    errors = {}
    async with llama(base, *flags, *EXACT) as post:
        for name in ("base", *names):
            lora = [{"id": index, "scale": float(one == name)} for index, one in enumerate(names)]
            errors[name] = largest_error(post, expected["prompts"], expected[name], lora)
    for name in names:  # an adapter that changed nothing would prove nothing
        assert np.abs(np.subtract(expected[name], expected["base"])).max() > 20 * TOLERANCE
    print(folder.name, {name: round(error, 4) for name, error in errors.items()})
    return errors


@pytest.mark.parametrize("family", FAMILIES)
async def test_llama_cpp_gives_pefts_log_probabilities(made, settings, family):
    errors = await errors_of(made / family, settings, ADAPTERS)
    assert max(errors.values()) < TOLERANCE, errors


async def test_a_conversion_without_the_permutation_is_caught(made, settings, monkeypatch):
    monkeypatch.setattr(matching, "_rotary_heads", lambda *_: 0)
    errors = await errors_of(made / "llama", settings, ["plain"])
    assert errors["base"] < TOLERANCE and errors["plain"] > 10 * TOLERANCE


async def test_a_conversion_without_rsloras_scale_is_caught(made, settings, monkeypatch):
    monkeypatch.setattr(LoraConfig, "scale", lambda *_: 8 / 4)
    errors = await errors_of(made / "llama", settings, ["plain", "rslora"])
    assert errors["plain"] < TOLERANCE and errors["rslora"] > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dora", "DoRA"),
        ("pissa", "pissa"),
        ("saved", "modules_to_save"),
        ("tokens", "trainable tokens"),
        ("embedding", "embed_tokens"),
        ("ia3", "IA3"),
    ],
)
def test_what_peft_saves_for_other_methods_is_refused_by_name(made, settings, name, message):
    with pytest.raises(ConfigError, match=message):
        converted(made / "refused" / name, made / "llama/base.gguf", settings)


async def test_the_demo_model_and_its_adapter_as_transformers_5_saves_them(made, settings):
    expected = json.loads((made / "demo.json").read_text())
    base = find_gguf(f"{made}/demo:F32", settings).path
    adapter = converted(made / "demo-adapter", base, settings)
    async with llama(base, "--lora", adapter, *EXACT) as post:
        assert post("/tokenize", content=expected["text"], add_special=True)["tokens"] == expected["ids"]
        assert post("/props")["chat_template"] == (made / "demo/chat_template.jinja").read_text()
        for scale, name in enumerate(("base", "tuned")):
            error = largest_error(post, [expected["ids"]], expected[name], [{"id": 0, "scale": scale}])
            print("demo", name, round(error, 4))
            assert error < TOLERANCE
    assert np.abs(np.subtract(expected["tuned"], expected["base"])).max() > 20 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "original"), [("embedder", models.embedding_gguf), ("reranker", models.rerank_gguf)]
)
def test_a_bert_that_transformers_5_saved_converts_as_the_original(made, settings, name, original):
    def content(path):
        reader = gguf.GGUFReader(path)
        keys = {key: field.contents() for key, field in reader.fields.items() if key != "general.name"}
        return keys | {tensor.name: hash(tensor.data.tobytes()) for tensor in reader.tensors}

    assert content(find_gguf(str(made / name), settings).path) == content(original())
