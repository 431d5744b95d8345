"""The `openai` and `anthropic` clients, on real llama.cpp."""

import anthropic
import openai
import pytest

from engine.models import doubled
from tests.support import models
from tests.support.serving import program, served
from tests.support.worker import alive, llama_cpp

# what `openai` says of text completions
pytestmark = [pytest.mark.real, pytest.mark.filterwarnings("ignore:deprecated")]

ASK = [{"role": "user", "content": "What is the capital of France?"}]


def openai_client(server, key="k"):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


async def test_openai_on_an_engine_that_serve_starts():
    env = {
        "MODEL_NAME": models.demo_gguf(),
        "SERVED_MODEL_NAME": "smol",
        "MAX_MODEL_LEN": 256,
        "API_KEY": "k",
    }
    async with program(env) as server, openai_client(server) as client:
        assert [model.id for model in (await client.models.list()).data] == ["smol"]
        chat = {"model": "smol", "messages": ASK, "max_tokens": 8, "temperature": 0}
        assert "Paris" in (await client.chat.completions.create(**chat)).choices[0].message.content
        stream = await client.chat.completions.create(
            **chat, stream=True, stream_options={"include_usage": True}
        )
        *chunks, last = [chunk async for chunk in stream]
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert last.usage.completion_tokens == 8

        with pytest.raises(openai.BadRequestError, match="maximum context length") as overflow:
            await client.completions.create(model="smol", prompt="word " * 300, stream=True)
        assert overflow.value.code == "context_length_exceeded"
        with pytest.raises(openai.AuthenticationError):
            await client.with_options(api_key="wrong").models.list()

        children = server.child.descendants()
        server.child.process.terminate()
        assert await server.child.exited() == 0
        await server.child.until(lambda: not alive(children))
        assert "capital of France" not in server.child.log()


async def test_openai_completions_responses_and_tokenize(llama_url):
    async with served(llama_url) as server, openai_client(server) as client:
        prompt = "The capital of France is"
        done = await client.completions.create(model="smol", prompt=prompt, max_tokens=1, temperature=0)
        assert done.choices[0].text == " Paris"
        asked = {"model": "smol", "input": ASK[0]["content"], "max_output_tokens": 8, "temperature": 0}
        assert "Paris" in (await client.responses.create(**asked)).output_text
        stream = [event async for event in await client.responses.create(**asked, stream=True)]
        assert "Paris" in "".join(
            event.delta for event in stream if event.type == "response.output_text.delta"
        )
        assert len((await server.call("/tokenize", {"prompt": prompt})).said["tokens"]) == 5


async def test_embeddings_and_rerank():
    with llama_cpp("-m", models.embedding_gguf(), "--embeddings", slots=1, context=256) as url:
        async with served(url) as server, openai_client(server) as client:
            reply = await client.embeddings.create(model="any", input=["a cat", "a dog"])
    assert [len(entry.embedding) for entry in reply.data] == [384, 384]
    reranker = doubled.copy_of(models.rerank_gguf(), models.CACHE)
    with llama_cpp("-m", reranker, "--reranking", slots=1, context=256) as url:
        async with served(url) as server:
            body = {
                "query": ASK[0]["content"],
                "documents": ["Cats purr.", "Paris is the capital of France."],
            }
            assert (await server.call("/v1/rerank", body)).said["results"][0]["index"] == 1


async def test_anthropic(llama_url):
    async with (
        served(llama_url, API_KEY="k") as server,
        anthropic.AsyncAnthropic(base_url=server.url, api_key="k", max_retries=0) as client,
    ):
        asked = {"model": "smol", "messages": ASK, "max_tokens": 8, "extra_body": {"temperature": 0}}
        message = await client.messages.create(**asked)
        assert "Paris" in message.content[0].text
        async with client.messages.stream(**asked) as stream:
            assert "Paris" in await stream.get_final_text()
        assert (await client.messages.count_tokens(model="smol", messages=ASK)).input_tokens > 10

        with pytest.raises(anthropic.BadRequestError, match="maximum context length") as overflow:
            await client.messages.create(
                **{**asked, "messages": [{"role": "user", "content": "word " * 1100}]}
            )
        assert overflow.value.body["error"]["type"] == "invalid_request_error"
        with pytest.raises(anthropic.AuthenticationError):
            await client.with_options(api_key="wrong").messages.create(**asked)
