"""TGI's two clients, legacy vLLM's requests and the older output, on real llama.cpp."""

import asyncio
import importlib
import json
import sys
from pathlib import Path

import huggingface_hub.errors
import pytest

from tests.support.serving import served
from tests.support.worker import queue_worker

# in TGI's client
pytestmark = [pytest.mark.real, pytest.mark.filterwarnings("ignore:The `dict` method is deprecated")]

FRANCE = "The capital of France is"


@pytest.fixture
async def server(llama_url):
    async with served(llama_url) as server:
        yield server


@pytest.fixture
def text_generation(monkeypatch):
    folder = Path(sys.prefix) / "text-generation-client"
    assert folder.is_dir(), "`make test-dialects` installs the text-generation client"
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module("text_generation")


async def test_inference_client(server, monkeypatch):
    # Or it asks the Hub how to word its User-Agent.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)

    def calls():
        client = huggingface_hub.InferenceClient(server.url, provider="hf-inference", token="unused")
        asked = {"max_new_tokens": 2, "return_full_text": False}
        assert client.text_generation(FRANCE, **asked) == " Paris."
        assert client.text_generation(FRANCE, max_new_tokens=1) == f"{FRANCE} Paris"
        assert list(client.text_generation(FRANCE, **asked, stream=True)) == [" Paris", "."]

        details = client.text_generation(FRANCE, **asked, details=True, top_n_tokens=2).details
        assert (details.finish_reason, details.generated_tokens) == ("length", 2)
        assert -5 < details.tokens[0].logprob < 0 and len(details.top_tokens[0]) == 2
        *_, last = client.text_generation(FRANCE, **asked, details=True, stream=True)
        assert (last.generated_text, last.details.input_length) == (" Paris.", 5)

        schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
        grammar = {"type": "json", "value": {**schema, "additionalProperties": False}}
        said = client.text_generation("JSON:", grammar=grammar, max_new_tokens=40, return_full_text=False)
        assert list(json.loads(said)) == ["ok"]

        info = client.get_endpoint_info()
        assert (info["model_id"], info["max_total_tokens"]) == ("smol", 1024)
        with pytest.raises(huggingface_hub.errors.ValidationError, match="maximum context length"):
            client.text_generation("word " * 1100)
        with pytest.raises(huggingface_hub.errors.ValidationError, match="temperature"):
            list(client.text_generation(FRANCE, temperature=0.0, stream=True))

    await asyncio.to_thread(calls)


async def test_text_generation_client(server, text_generation):
    client = text_generation.AsyncClient(server.url, timeout=200)
    reply = await client.generate(FRANCE, stop_sequences=["ris."])
    assert (reply.generated_text, reply.details.finish_reason) == (" Paris.", "stop_sequence")
    chat = "<|im_start|>user\nSay only yes<|im_end|>\n<|im_start|>assistant\nYes."
    (end,) = [event async for event in client.generate_stream(chat)]
    assert (end.token.special, end.details.finish_reason) == (True, "eos_token")

    sampled = [
        await client.generate("Once", do_sample=True, seed=s, max_new_tokens=4) for s in (2**63, 2**63, 1)
    ]
    assert sampled[0].generated_text == sampled[1].generated_text != sampled[2].generated_text
    best = await client.generate("Once", typical_p=0.9, best_of=2, max_new_tokens=2)
    assert len(best.details.best_of_sequences) == 1
    cut = await client.generate("word " * 1100 + FRANCE, truncate=4, max_new_tokens=1)
    assert (
        cut.generated_text
        == (await client.generate(" capital of France is", max_new_tokens=1)).generated_text
    )

    regex = text_generation.types.Grammar(type="regex", value="a+")
    with pytest.raises(text_generation.errors.ValidationError, match="`grammar` is not supported"):
        await client.generate(FRANCE, grammar=regex)
    blocking = text_generation.Client(server.url, timeout=200).generate_stream(FRANCE, max_new_tokens=2)
    assert [event.token.text for event in await asyncio.to_thread(list, blocking)] == [" Paris", "."]


async def test_legacy_vllm(server):
    body = {"prompt": FRANCE, "temperature": 0.0, "max_tokens": 2, "use_beam_search": False, "top_k": -1}
    assert (await server.call("/generate", {**body, "n": 3})).said == {"text": [f"{FRANCE} Paris."] * 3}
    lines = (await server.call("/generate", {**body, "stream": True})).said.splitlines()
    assert [json.loads(line)["text"] for line in lines] == [[f"{FRANCE} Paris"], [f"{FRANCE} Paris."]]
    for stop, text in (("ris.", " Pa"), ("Paris. Never", " Paris.")):
        lines = (await server.call("/generate", {**body, "stream": True, "stop": stop})).said.splitlines()
        assert json.loads(lines[-1]) == {"text": [FRANCE + text]}
    refused = await server.call("/generate", {**body, "use_beam_search": True})
    assert (refused.status, refused.said["error"]["param"]) == (400, "use_beam_search")


async def test_queue_jobs(llama_url):
    async with queue_worker({"ENGINE_URL": llama_url, "OUTPUT_FORMAT": "tokens"}) as worker:
        params = {"max_tokens": 2, "temperature": 0}
        old = await worker.run({"prompt": FRANCE, "sampling_params": params})
        chat = await worker.run({"messages": [{"role": "user", "content": "Hi"}], "stream": True, **params})
        tgi = await worker.run(
            {"route": "/generate", "body": {"inputs": FRANCE, "parameters": {"stop": ["."]}}}
        )
    assert old.output == [{"choices": [{"tokens": [" Paris."]}], "usage": {"input": 5, "output": 2}}]
    assert chat.output[0]["choices"][0]["tokens"][0] and chat.output[-1]["usage"]["output"] == 2
    assert tgi.output == [{"generated_text": " Paris."}]
