"""An OpenAI-style engine with fixed slots and a fixed pace, for faults and timing.

Token i is " w<i>". A request steers it with a `fake` object in its body:

    {"fake": {"fault": "drop", "at": 3, "gap": 0.5, "token": "é"}}

Faults: refuse (400), silent (never answers), and at token `at`: stall, drop (clean early end),
reset (connection cut), error-event, exit (the process dies), jam (no request gets another token).
`split` sends events a byte at a time, `padding` lengthens each one's id, and `cut_at_byte` cuts the
connection there.
While the file named by FAKE_ENGINE_DIES_IF exists, every request kills the process.
A `#` in `token` becomes the token's number.

Run as a program it takes llama-server's flags, so it can stand in as ENGINE_COMMAND.
"""

import argparse
import asyncio
import json
import logging
import os
import time
from dataclasses import dataclass

from aiohttp import web


@dataclass
class Call:
    path: str
    body: dict
    headers: dict
    arrived: float
    started: float | None = None
    ended: float | None = None
    cut: bool = False


def words(count):
    """The text of a whole answer of `count` tokens."""
    return "".join(f" w{i}" for i in range(count))


class FakeEngine:
    def __init__(self, slots=8, ttft=0.0, gap=0.0, load=0.0):
        self.slots, self.ttft, self.gap = slots, ttft, gap
        self.ready_at = time.perf_counter() + load
        self.gate = asyncio.Semaphore(slots)
        self.calls, self.other_calls = [], []
        self.inside = self.most_inside = 0
        self.is_jammed = False
        self.health_fault = None  # "hang", or a status

    def routes(self):
        return [
            web.get("/health", self.health),
            web.get("/v1/models", self.models),
            web.get("/calls", self.report_calls),
            web.post("/v1/completions", self.generate),
            web.post("/v1/chat/completions", self.generate),
            web.post("/v1/embeddings", self.embeddings),
            web.post("/v1/rerank", self.rerank),
            web.route("*", "/{path:.*}", self.unknown),
        ]

    async def health(self, _):
        if self.health_fault == "hang":
            await asyncio.Event().wait()
        if self.health_fault:
            return web.Response(status=self.health_fault)
        if time.perf_counter() < self.ready_at:
            return web.json_response({"error": {"message": "Loading model", "code": 503}}, status=503)
        return web.json_response({"status": "ok"})

    async def models(self, request):
        self.other_calls.append(request.path)
        model = {"id": "paced", "object": "model", "created": 1, "owned_by": "tests"}
        return web.json_response({"object": "list", "data": [model]})

    async def report_calls(self, _):
        """For a benchmark in another process: when each call arrived, got a slot and ended."""
        return web.json_response([(call.arrived, call.started, call.ended) for call in self.calls])

    async def unknown(self, request):
        self.other_calls.append(request.path)
        return web.json_response({"error": {"message": "File Not Found", "code": 404}}, status=404)

    async def embeddings(self, request):
        vector = [0.123456789] * (await request.json()).get("dimensions", 4)
        data = [{"object": "embedding", "index": 0, "embedding": vector}]
        return web.json_response({"object": "list", "model": "paced", "data": data})

    async def rerank(self, request):
        """The longer a document, the better."""
        documents = enumerate((await request.json())["documents"])
        return web.json_response(
            {"results": [{"index": i, "relevance_score": len(text)} for i, text in documents]}
        )

    async def generate(self, request):
        call = Call(request.path, await request.json(), dict(request.headers), time.perf_counter())
        self.calls.append(call)
        fake = call.body.get("fake", {})
        if os.path.exists(os.environ.get("FAKE_ENGINE_DIES_IF", "")):
            os._exit(1)
        if fake.get("fault") == "refuse":
            error = {"message": "the template does not parse", "type": "invalid_request_error", "code": 400}
            return web.json_response({"error": error}, status=400)
        self.inside += 1
        self.most_inside = max(self.most_inside, self.inside)
        try:
            async with self.gate:
                call.started = time.perf_counter()
                if fake.get("fault") == "silent" or self.is_jammed:
                    await asyncio.Event().wait()
                return await (self._stream if call.body.get("stream") else self._plain)(request, call, fake)
        except (asyncio.CancelledError, ConnectionError):
            call.cut = True
            raise
        finally:
            self.inside -= 1
            call.ended = time.perf_counter()

    @staticmethod
    def _parts(call, fake):
        count = call.body.get("max_tokens") or call.body.get("max_completion_tokens") or 16
        tokens = [fake.get("token", " w#").replace("#", str(i)) for i in range(count)]
        usage = {"prompt_tokens": 5, "completion_tokens": count, "total_tokens": count + 5}
        return tokens, usage, {"id": "cmpl-0123456789abcdef0123456789abcdef", "created": 1, "model": "paced"}

    async def _plain(self, request, call, fake):
        tokens, usage, head = self._parts(call, fake)
        await asyncio.sleep(self.ttft + len(tokens) * fake.get("gap", self.gap))
        if fake.get("fault") == "exit":
            os._exit(1)
        self.is_jammed |= fake.get("fault") == "jam"
        if self.is_jammed:
            await asyncio.Event().wait()
        text, chat = "".join(tokens), "chat" in call.path
        said = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
        choices = [{"index": 0, "finish_reason": "length", **said}]
        kind = "chat.completion" if chat else "text_completion"
        return web.json_response({**head, "object": kind, "choices": choices, "usage": usage})

    async def _stream(self, request, call, fake):
        tokens, usage, head = self._parts(call, fake)
        chat, gap = "chat" in call.path, fake.get("gap", self.gap)
        head["object"] = "chat.completion.chunk" if chat else "text_completion"
        head["id"] += fake.get("padding", "")
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)

        async def send(data):
            event = f"data: {json.dumps(data, ensure_ascii=False)}\n\n".encode()
            if (cut := fake.get("cut_at_byte")) is not None:
                await reply.write(event[:cut])
                fake["cut_at_byte"] -= len(event)
                if cut < len(event):
                    request.transport.close()
                    raise ConnectionResetError
                return None
            if not fake.get("split"):
                return await reply.write(event)
            for i in range(len(event)):
                await reply.write(event[i : i + 1])
                await asyncio.sleep(0)
            return None

        for i, token in enumerate(tokens):
            await asyncio.sleep(max(0, call.started + self.ttft + (i + 1) * gap - time.perf_counter()))
            fault = fake.get("fault") if i == fake.get("at", 3) else None
            self.is_jammed |= fault == "jam"
            match "stall" if self.is_jammed else fault:
                case "stall":
                    await asyncio.Event().wait()
                case "exit":
                    os._exit(1)
                case "drop":
                    return reply
                case "reset":
                    request.transport.close()
                    return reply
                case "error-event":
                    await send({"error": {"message": "out of memory", "code": 500}})
                    return reply
            said = {"delta": {"content": token}} if chat else {"text": token}
            finish = "length" if i == len(tokens) - 1 else None
            await send({**head, "choices": [{"index": 0, **said, "finish_reason": finish}]})
        if (call.body.get("stream_options") or {}).get("include_usage"):
            await send({**head, "choices": [], "usage": usage})
        await reply.write(b"data: [DONE]\n\n")
        await reply.write_eof()
        return reply


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("-np", "--parallel", type=int, default=8)
    for name in ("ttft", "gap", "load"):
        parser.add_argument(f"--{name}", type=float, default=0.0, help="seconds")
    flags, _ = parser.parse_known_args()
    app = web.Application(client_max_size=64 << 20)
    app.add_routes(FakeEngine(flags.parallel, flags.ttft, flags.gap, flags.load).routes())
    print(f"fake engine, pid {os.getpid()}", flush=True)
    options = {"handler_cancellation": True, "access_log": None, "shutdown_timeout": 0.1, "backlog": 1024}
    logging.disable()  # aiohttp logs a traceback for each connection that a fault cuts
    web.run_app(app, host="127.0.0.1", port=flags.port, print=None, **options)


if __name__ == "__main__":
    main()
