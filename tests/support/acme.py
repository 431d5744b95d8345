"""An engine that Stoker has never heard of: its server, with an API of its own, and its backend.

The server answers a text with its words in upper case, and takes four words at most.
"""

import sys

from aiohttp import web

from engine.backends.base import Backend, Benchmark
from engine.launch import LOOPBACK, Launch
from engine.runtime.diagnosis import Cause, Patterns
from utils import deltas
from utils.routes import CHAT, MESSAGES, RESPONSES
from utils.sse import Event


class Acme(Backend):
    name = "Acme"
    health_path = "/up"
    normalised = fans_out = True
    benchmark = Benchmark(tokens=2, concurrency=2)
    patterns = Patterns(
        causes=((Cause.MODEL, "no such anvil"),),
        overflows=(r"(?P<prompt>\d+) words are more than (?P<limit>\d+)",),
    )

    def plan(self, planner):
        return Launch([sys.executable, __file__, planner.model_name(), str(planner.port)], slots=3)

    def runs_as_chat(self, request, profile):
        return request.path in (MESSAGES, RESPONSES)

    def prefers_stream(self, request):
        return True

    async def stream(self, client, request, profile):
        chat = request.path == CHAT
        text = request.fields["messages"][-1]["content"] if chat else request.fields["prompt"]
        words = (await client.json("/shout", {"text": text}))["words"]
        for place, word in enumerate(words, 1):
            said = {"delta": {"content": word}} if chat else {"text": word}
            choice = {"index": 0, "finish_reason": "stop" if place == len(words) else None, **said}
            yield Event(None, {"choices": [choice], "usage": deltas.usage(len(words), place)})


async def shout(request):
    words = (await request.json())["text"].upper().split()
    if len(words) > 4:
        return web.json_response({"error": f"{len(words)} words are more than 4"}, status=500)
    return web.json_response({"words": words})


async def up(_):
    return web.Response()


if __name__ == "__main__":
    if sys.argv[1] != "anvil":
        sys.exit("no such anvil")
    app = web.Application()
    app.add_routes([web.post("/shout", shout), web.get("/up", up)])
    web.run_app(app, host=LOOPBACK, port=int(sys.argv[2]), print=None)
