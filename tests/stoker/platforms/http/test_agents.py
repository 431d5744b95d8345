"""What agents need of a stream over HTTP: signs of life, and a failure in their API's own form."""

import asyncio

import anthropic
import openai
import pytest

from engine import Engine
from tests.support import forms, strict
from tests.support.fake_queue import events
from tests.support.serving import served
from utils import JobInput
from utils.errors import EngineError

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("route", forms.routed("", True))
async def test_a_silent_stream_gets_its_headers_and_comments_and_then_its_answer(llama_url, route):
    heard = asyncio.Event()

    async def handler(job):
        await heard.wait()
        async for output in Engine().generate(JobInput(job["input"])):
            yield output

    async with (
        served(llama_url, handler, KEEP_ALIVE=0.05) as server,
        server.open(route, forms.routed("1, 2, 3,", True, 2)[route]) as response,
    ):
        filler = " " if route == "/generate" else ": keep-alive\n\n"
        assert await response.content.readexactly(2 * len(filler)) == 2 * filler.encode()
        heard.set()
        rest = (await response.content.read()).decode().replace(": keep-alive\n\n", "")
    assert forms.text_of([line.strip() for line in rest.splitlines()] if route == "/generate" else [rest])


async def test_a_reply_that_is_not_streamed_keeps_its_true_status(llama_url):
    async def handler(job):
        await asyncio.sleep(0.3)
        yield {"error": "No.", "status": 403}

    async with served(llama_url, handler, KEEP_ALIVE=0.02) as server:
        assert (await server.call(forms.CHAT, {"messages": HI})).status == 403
        late = await server.call(forms.CHAT, {"messages": HI, "stream": True})
        assert (late.status, events(late.said)[-1]["error"]["status"]) == (200, 403)
        assert (await server.metrics())[f"stoker_requests_total {forms.CHAT} 403"] == 2


async def breaks(job):
    outputs = Engine().generate(JobInput(job["input"]))
    for _ in range(3):
        yield await anext(outputs)
    raise EngineError("It broke.")


async def test_a_broken_response_ends_with_response_failed(llama_url):
    async with (
        served(llama_url, breaks) as server,
        openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="a") as client,
    ):
        sent = strict.stream(
            "/v1/responses",
            events((await server.call("/v1/responses", {"input": "Hi", "stream": True})).said),
        )
        *_, last = [
            event async for event in await client.responses.create(model="m", input="Hi", stream=True)
        ]
    assert (sent[-1]["response"]["id"], sent[-1]["response"]["status"]) == (
        sent[0]["response"]["id"],
        "failed",
    )
    assert (last.type, last.response.error.code, last.response.error.message) == (
        "response.failed",
        "server_error",
        "It broke.",
    )


async def test_a_broken_message_ends_with_an_error_of_anthropics(llama_url):
    body = {"model": "m", "messages": HI, "max_tokens": 9, "stream": True}
    async with (
        served(llama_url, breaks) as server,
        anthropic.AsyncAnthropic(base_url=server.url, api_key="a") as client,
    ):
        assert (
            strict.stream("/v1/messages", events((await server.call("/v1/messages", body)).said))[-1][
                "error"
            ]["type"]
            == "api_error"
        )
        with pytest.raises(anthropic.APIStatusError, match="It broke"):
            [event async for event in await client.messages.create(**body)]


async def test_a_model_can_be_asked_for_by_a_name_with_a_slash(llama_url):
    async with (
        served(llama_url, SERVED_MODEL_NAME="org/m:Q4") as server,
        openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="a") as client,
    ):
        assert (
            (await client.models.retrieve("org/m:Q4")).id
            == (await server.call("/v1/models/org/m:Q4")).said["id"]
            == "org/m:Q4"
        )
        with pytest.raises(openai.NotFoundError):
            await client.models.retrieve("other")
