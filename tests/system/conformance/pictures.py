"""Pictures, on the demo model with a random projector. Two are seen alike if the first token's odds agree."""

import pytest
from PIL import Image

from engine.backends.base import Backend
from stoker.dialects.tgi import parameters
from tests.support.pictures import asking, b64, data_url, drawing, opened, part, saved
from tests.system.conformance.rig import call, chat, complete, failure, finish
from tests.system.conformance.table import feature
from utils.routes import COUNT_TOKENS, RESPONSES

PNG = saved(drawing())
WEBP = saved(drawing(), "WEBP", lossless=True)


async def odds(*turns):
    reply = await chat(messages=list(turns), max_tokens=1, logprobs=True, top_logprobs=5)
    return [one["logprob"] for one in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]


def alike(given):
    return pytest.approx(given, abs=0.02)


@feature("[Pictures](pictures.md), as a viewer shows them", "picture", setup="vision")
async def pictures():
    sideways = saved(drawing().rotate(90, expand=True), "JPEG", orientation=6)
    as_stored = await odds(asking(part(saved(opened(sideways)))))
    upright = await odds(asking(part(saved(opened(sideways).rotate(-90, expand=True)))))
    assert await odds(asking(part(sideways))) == alike(upright) != as_stored

    ink = Image.new("RGBA", (48, 32))
    ink.paste("black", (8, 8, 24, 16))
    page = Image.alpha_composite(Image.new("RGBA", ink.size, "white"), ink).convert("RGB")
    assert await odds(asking(part(saved(ink)))) == alike(await odds(asking(part(saved(page)))))

    plain = await odds(asking(part(PNG)))
    assert await odds(asking(part(WEBP))) == alike(plain) != upright
    assert await odds({"role": "user", "content": "What is it?", "images": [b64(WEBP)]}) == alike(plain)

    turn = asking({"type": "input_image", "image_url": data_url(WEBP)})
    reply = await call(RESPONSES, input=[turn], max_output_tokens=1, temperature=0, top_logprobs=5)
    assert [
        one["logprob"] for one in reply["output"][0]["content"][0]["logprobs"][0]["top_logprobs"]
    ] == alike(plain)
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/webp", "data": b64(WEBP)}}
    counted = await call(COUNT_TOKENS, messages=[asking(block)])
    assert counted["input_tokens"] == reply["usage"]["input_tokens"]

    error = await failure(chat(messages=[asking(part("http://127.0.0.1:1/a.png"))]))
    assert error.status == 400 and "PRIVATE_MEDIA_HOSTS" in error.message


@feature("Pictures in a completion: Ollama's `images`, and Markdown in TGI's `inputs`", "images", "vision")
async def pictures_in_a_prompt():
    async def first_odds(**fields):
        reply = await complete(**fields | {"max_tokens": 1, "logprobs": 5})
        assert (finish(reply), reply["usage"]["completion_tokens"]) == ("length", 1)
        return sorted(reply["choices"][0]["logprobs"]["top_logprobs"][0].values())

    other = await first_odds(prompt="It is", images=[b64(saved(drawing(1)))])
    plain = await first_odds(prompt="It is", images=[b64(PNG)])
    inputs, given = parameters.read({"inputs": f"![]({data_url(WEBP)})It is", "parameters": {}}, stream=False)
    assert await first_odds(**parameters.translated(inputs, given, Backend)) == alike(plain) != other
