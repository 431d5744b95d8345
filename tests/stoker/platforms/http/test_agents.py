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
from utils.routes import MESSAGES, RESPONSES

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("route", sorted(forms.routed("", True).keys() - {MESSAGES, RESPONSES}))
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


def pausing(after_outputs):
    """A handler that falls silent after so many outputs, and the event that lets it go on."""
    heard = asyncio.Event()

    async def handler(job):
        outputs = Engine().generate(JobInput(job["input"]))
        for _ in range(after_outputs):
            yield await anext(outputs)
        await heard.wait()
        async for output in outputs:
            yield output

    return handler, heard


@pytest.mark.parametrize("after_outputs", [0, 5])
async def test_a_silent_response_says_that_it_is_in_progress_and_stays_one_response(llama_url, after_outputs):
    handler, heard = pausing(after_outputs)
    seen = []
    async with (
        served(llama_url, handler, KEEP_ALIVE=0.05) as server,
        openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="a") as client,
        client.responses.stream(model="m", input="Hi", max_output_tokens=3, temperature=0) as stream,
    ):
        async for event in stream:
            seen.append(event)
            if len(seen) > after_outputs + 2 and event.type == "response.in_progress":
                heard.set()
    kinds = [event.type for event in seen]
    assert kinds[0] == "response.created" and kinds.count("response.created") == 1
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert len({event.response.id for event in seen if hasattr(event, "response")}) == 1
    said = "".join(event.delta for event in seen if event.type == "response.output_text.delta")
    assert seen[-1].response.output_text == said != ""


async def test_a_response_that_fails_after_a_silence_is_the_one_that_was_announced(llama_url):
    heard = asyncio.Event()

    async def handler(job):
        await heard.wait()
        yield {"error": "No."}

    async with (
        served(llama_url, handler, KEEP_ALIVE=0.05) as server,
        server.open(RESPONSES, {"input": "Hi", "stream": True}) as response,
    ):
        heard.set()
        sent = strict.stream(RESPONSES, events(await response.text()))
    assert (sent[0]["type"], sent[-1]["type"]) == ("response.created", "response.failed")
    assert sent[0]["response"]["id"] == sent[-1]["response"]["id"]


async def test_a_silent_message_gets_pings_that_anthropics_client_takes(llama_url):
    handler, heard = pausing(0)
    body = {"model": "m", "messages": HI, "max_tokens": 2}
    async with (
        served(llama_url, handler, KEEP_ALIVE=0.05) as server,
        anthropic.AsyncAnthropic(base_url=server.url, api_key="a") as client,
    ):
        async with server.open(MESSAGES, {**body, "stream": True}) as response:
            assert await response.content.readuntil(b"\n\n") == b'event: ping\ndata: {"type":"ping"}\n\n'
        async with client.messages.stream(**body, extra_body={"temperature": 0}) as stream:
            heard.set()
            assert await stream.get_final_text()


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
