"""Every way in which a request holds a picture, and the body that a server at ENGINE_URL then gets."""

import base64
import copy
import subprocess
import sys
import urllib.parse

import pytest
from aiohttp import web

from engine import Engine
from engine.pipeline.pictures import rendering
from tests.support.net import serve
from tests.support.pictures import asking, b64, data_url, drawing, part, saved
from tests.support.tgi import StandIn
from tests.support.worker import ROOT
from tests.system.conformance.rig import JobError, outputs
from utils import JobInput
from utils.routes import CHAT, COMPLETIONS, COUNT_TOKENS, EMBEDDINGS, MESSAGES, RESPONSES, TOKENIZE

BMP = saved(drawing(), "BMP")
SHOWN = rendering.as_shown(BMP, "BMP")
ANSWER = {"role": "assistant", "content": "A drawing."}
MORE = {"role": "user", "content": "Say more."}


@pytest.fixture
async def send(site, monkeypatch):
    """Sends a job to a server of unknown kind, and returns the body that arrived."""
    bodies = []

    async def record(request):
        bodies.append(await request.json())
        return web.json_response(
            {"choices": [{"text": "", "finish_reason": "stop"}], "results": [], "data": []}
        )

    async def send(route, body):
        given = copy.deepcopy(body)
        bodies.clear()
        await outputs({"route": route, "body": body})
        assert body == given
        return bodies[0]  # after a first rerank, Stoker sends requests of its own

    site.pages["/a"] = BMP
    monkeypatch.setenv("PRIVATE_MEDIA_HOSTS", "127.0.0.1")
    monkeypatch.setenv("EXTRA_ROUTES", "/score,/api/chat")
    async with serve([web.post("/{path:.*}", record)]) as url:
        monkeypatch.setenv("ENGINE_URL", url)
        yield send


def block(source):
    return {"type": "image", "source": source}


def in_place(url, bare, source):
    """Bodies that keep their shape. `source` is Anthropic's."""
    picture = {"type": "input_image", "image_url": url}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(source)]}
    document = {"type": "document", "source": {"type": "content", "content": [block(source)]}}
    detailed = {"type": "image_url", "image_url": {"url": url, "detail": "low"}}
    disguised = {"type": "text", "role": "user", "uuid": "a", "image_url": url}
    return [
        (CHAT, {"messages": [asking(detailed), {"role": "tool", "content": [part(url)]}]}),
        (CHAT, {"messages": [asking({"image_url": url}, disguised)]}),
        (TOKENIZE, {"messages": [asking(part(url))]}),
        (MESSAGES, {"messages": [asking(block(source), result, document)]}),
        (COUNT_TOKENS, {"messages": [asking(block(source))]}),
        (RESPONSES, {"input": [asking(picture), {"type": "function_call_output", "output": [picture]}]}),
        (COMPLETIONS, {"prompt": [{"prompt_string": "a", "multimodal_data": [bare]}], "max_tokens": 1}),
        (EMBEDDINGS, {"input": ["a", {"content": [part(url)]}]}),
        (EMBEDDINGS, {"input": [url], "modality": "image"}),
        (EMBEDDINGS, {"messages": [asking(part(url))]}),
        ("/rerank", {"query": {"image": url}, "documents": [{"image": [url]}, {"content": [part(url)]}]}),
        (
            "/score",
            {"text_2": {"content": [part(url)]}, "content_parts": [{"type": "image_url", "url": url}]},
        ),
        ("/api/chat", {"messages": [{"role": "user", "content": "a", "images": [bare]}]}),
    ]


async def test_each_api_gets_the_picture_as_shown_and_never_its_link(send, site):
    link = f"{site.url}/a"
    source = {"type": "base64", "media_type": "image/png"}
    wanted = in_place(SHOWN.url, SHOWN.base64, {**source, "data": SHOWN.base64})
    inline = in_place(data_url(BMP), b64(BMP), {**source, "data": b64(BMP)})
    for given in (inline, in_place(link, link, {"type": "url", "url": link})):
        for (route, body), (_, right) in zip(given, wanted, strict=True):
            assert await send(route, body) == right


async def test_files_and_other_apis_parts_become_the_routes_own(send, site):
    source = {"type": "base64", "media_type": "image/png", "data": SHOWN.base64}
    foreign = [
        {"type": "IMAGE_URL", "image_url": data_url(BMP)},
        {"type": "image", "image": f"{site.url}/a"},
        {"type": "image", "data": b64(BMP), "mimeType": "image/bmp"},
    ]
    chat_file = {"type": "file", "file": {"file_data": data_url(BMP, "application/octet-stream")}}
    files = [
        {"type": "input_file", "file_data": b64(BMP)},
        {"type": "input_file", "file_url": f"{site.url}/a"},
    ]
    for route, field, parts, own in (
        (CHAT, "messages", [*foreign, chat_file, block(source)], part(SHOWN.url)),
        (MESSAGES, "messages", foreign, block(source)),
        (
            RESPONSES,
            "input",
            foreign + files,
            {"type": "input_image", "image_url": SHOWN.url, "detail": "auto"},
        ),
    ):
        assert await send(route, {field: [asking(*parts)]}) == {field: [asking(*[own] * len(parts))]}


async def test_ollamas_images_become_parts_of_their_turn(send):
    turn = {"role": "user", "content": "What is it?"}
    for body in ({"messages": [{**turn, "images": [b64(BMP)]}]}, {"messages": [turn], "images": [b64(BMP)]}):
        assert await send(CHAT, body) == {"messages": [asking(part(SHOWN.url))]}


async def test_base64_is_read_however_it_is_written(send):
    for source in (
        f" DATA:Image/JPEG;charset=utf-8;BASE64,{b64(BMP)}\n",
        f"data:;base64,{base64.encodebytes(BMP).decode()}",
        f"data:image/bmp;base64,{urllib.parse.quote(b64(BMP), safe='')}",
        f"data:image/bmp,{urllib.parse.quote(BMP)}",
        base64.urlsafe_b64encode(BMP + b"\0").decode().rstrip("="),
    ):
        assert await send(CHAT, {"messages": [asking(part(source))]}) == {
            "messages": [asking(part(SHOWN.url))]
        }


async def test_what_only_looks_like_a_picture_is_left_alone(send, site):
    data = {"image_url": f"{site.url}/a", "image": "ubuntu:24.04"}
    call = {"role": "assistant", "content": [{"type": "tool_use", "input": data}]}
    unused = {"type": "text", "text": f"![]({site.url}/a)", "image_url": {"url": ""}}
    pdf = {"type": "file", "file": {"file_data": data_url(b"%PDF-1.7", "application/pdf")}}
    for route, body in (
        (MESSAGES, {"messages": [call, MORE], "metadata": data}),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": data}]}),
        ("/rerank", {"query": "a", "documents": [{"text": "b", "image_url": data["image_url"]}]}),
        (CHAT, {"messages": [{**asking(unused, pdf), **data}], "documents": [data]}),
    ):
        assert await send(route, body) == body
    assert site.requests == []


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is a HEIC picture"),
        ("data:image/svg+xml,<svg xmlns='a'/>", "is an SVG drawing"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "is not a picture in JPEG"),
        ("data:image/png;base64,@@", "is not valid base64"),
        ("", "is empty"),
    ],
)
async def test_a_bad_picture_is_refused_by_its_place_and_its_fault(send, source, words):
    turns = [MORE, ANSWER, asking(part(BMP), part(source))]
    for begun in ([], [ANSWER]):
        with pytest.raises(JobError) as caught:
            await send(CHAT, {"messages": turns + begun})
        assert caught.value.message.startswith(f"The picture in `messages[2].content[1]` {words}")
        assert (caught.value.status, caught.value.param) == (400, "messages")


async def test_a_bad_picture_in_a_history_or_a_tools_result_becomes_a_note(send):
    text = "[A picture was here, which you cannot see: it is a damaged or incomplete BMP file.]"
    note = {"type": "text", "text": text}
    cut = BMP[:99]
    sent = await send(CHAT, {"messages": [asking(part(cut)), {**MORE, "images": [b64(cut)]}, MORE]})
    assert [turn["content"][0] for turn in sent["messages"][:2]] == [note, note]
    result = {"type": "tool_result", "content": [block({"type": "base64", "data": b64(cut)})]}
    sent = await send(MESSAGES, {"messages": [asking(result)]})
    assert sent["messages"][0]["content"][0]["content"] == [note]
    with pytest.raises(JobError, match=r"`documents\[1\]` is a damaged"):
        await send("/rerank", {"query": "a", "documents": ["a", {"image": b64(cut)}]})


async def test_a_bad_picture_that_the_user_has_just_sent_is_refused_in_any_form(send):
    cut = data_url(BMP[:99])
    bare = [{"type": "input_image", "image_url": cut}, {"type": "input_text", "text": "What is it?"}]
    for route, body, place in (
        (MESSAGES, {"messages": [{**asking(part(cut)), "role": "User"}]}, "messages[0].content[0]"),
        (RESPONSES, {"input": bare}, "input[0]"),
    ):
        with pytest.raises(JobError) as caught:
            await send(route, body)
        assert f"`{place}` is a damaged" in caught.value.message


async def test_a_bad_screenshot_or_bare_part_in_a_history_becomes_a_note(send):
    picture = {"type": "input_image", "image_url": data_url(BMP[:99])}
    shot = {"type": "computer_call_output", "output": {**picture, "type": "computer_screenshot"}}
    bare, result, _ = (await send(RESPONSES, {"input": [picture, shot, MORE]}))["input"]
    assert bare == result["output"] and "A picture was here" in bare["text"]


async def test_a_picture_that_is_sent_again_is_decoded_once(send, monkeypatch):
    body = {"messages": [asking(part(BMP), part(SHOWN.url))]}
    first = await send(CHAT, body)
    monkeypatch.delattr(rendering, "as_shown")
    assert await send(CHAT, body) == first


async def test_a_handlers_own_reply_fetches_nothing(send, site):
    job = JobInput({"messages": [asking(part(f"{site.url}/a"))]})
    (reply,) = [output async for output in Engine().reply(job, "No.")]
    assert (reply["choices"][0]["message"]["content"], site.requests) == ("No.", [])


def test_pillow_is_not_imported_before_it_is_needed():
    code = "import sys, engine.core, engine.pipeline.pictures.preparing; sys.exit('PIL' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


class SeeingTgi(StandIn):
    async def _tokenize(self, request, body):
        if body.get("inputs") == "![](none)":
            return web.json_response({"error": "Input validation error: invalid image"}, status=422)
        return await super()._tokenize(request, body)


async def sent_to_tgi(tgi, monkeypatch, *jobs):
    monkeypatch.setenv("PRIVATE_MEDIA_HOSTS", "127.0.0.1")
    bodies = []
    async with serve(tgi.routes()) as url:
        monkeypatch.setenv("ENGINE_URL", url)
        monkeypatch.setenv("ENGINE", "tgi")
        for route, body in jobs:
            await outputs({"route": route, "body": body})
            bodies.append(tgi.calls[-1][1])
    return bodies


async def test_tgi_gets_no_markdown_link_in_any_text(site, monkeypatch):
    site.pages["/a"] = BMP
    link = f"{site.url}/a"
    halves = ["![](" + link, ") !", f"[]({link})"]
    turns = [
        {"role": "system", "content": f"![]({link})"},
        {"role": "user", "content": [{"type": "text", "text": half} for half in halves]},
        {"role": "user", "content": f"![]({link})What is it?"},
    ]
    native, completion, chat = await sent_to_tgi(
        SeeingTgi(),
        monkeypatch,
        ("/generate", {"inputs": f"See ![]({link}) and ![](b.png)"}),
        (COMPLETIONS, {"prompt": "It is", "images": [link]}),
        (CHAT, {"messages": turns}),
    )
    assert native["inputs"] == f"See ![]({SHOWN.url}) and ! [](b.png)"
    assert completion["prompt"] == f"![]({SHOWN.url})It is"
    system, split, last = chat["messages"]
    assert "![](" not in system["content"] + "".join(half["text"] for half in split["content"])
    assert last == asking(part(SHOWN.url))


async def test_for_a_model_that_cannot_see_nothing_is_fetched(site, monkeypatch):
    link = f"{site.url}/a"
    history = [asking(part(link)), ANSWER, {"role": "user", "content": f"![]({link})"}]
    (body,) = await sent_to_tgi(StandIn(), monkeypatch, (CHAT, {"messages": history}))
    note = {"type": "text", "text": "[A picture was here, which you cannot read.]"}
    assert body["messages"] == [asking(note), *history[1:]]
    with pytest.raises(
        JobError, match=r"`messages\[0\].content\[0\]` holds a picture, which this model cannot"
    ):
        await sent_to_tgi(StandIn(), monkeypatch, (CHAT, {"messages": history[:1]}))
    assert site.requests == []
