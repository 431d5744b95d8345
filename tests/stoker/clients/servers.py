"""Loopback stand-ins for the endpoints that the clients call, each able to fail on cue."""

import asyncio
import contextlib
import json
import signal
import sys
from pathlib import Path

from aiohttp import web

from tests.support.fake_engine import FakeEngine


def prompt_of(body):
    if "input" in body:
        return body["input"]
    return body["prompt"] if "prompt" in body else body["messages"][-1]["content"]


def answer(body, finish="stop"):
    """A reply that names its prompt, so that a mixed-up row shows."""
    if "input" in body:
        texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
        data = [{"index": index, "embedding": [len(text), 0.5]} for index, text in enumerate(texts)]
        return {"data": data[::-1], "usage": {"prompt_tokens": len(texts)}}
    choices = []
    for index in range(body.get("n", 1)):
        text = f"re: {prompt_of(body)}" + "!" * index
        said = {"message": {"content": text}} if "messages" in body else {"text": text}
        choices.append({"index": index, "finish_reason": finish, **said})
    return {"choices": choices, "usage": {"prompt_tokens": 3, "completion_tokens": 2}}


def saying(text, finish="stop", **more):
    choice = {"message": {"content": text, **more}, "finish_reason": finish}
    return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": 2}})


def refusal(status, message, headers=None, **fields):
    return web.json_response({"error": {"message": message, **fields}}, status=status, headers=headers)


def sse(*events):
    return "".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events)


class Scripted(FakeEngine):
    """`script(body, request)` may return a reply of its own, or wait; otherwise the prompt is answered."""

    def __init__(self):
        super().__init__()
        self.bodies, self.headers = [], []
        self.script = lambda body, request: None
        self.listed = ["paced"]

    async def embeddings(self, request):
        return await self.generate(request)

    async def models(self, request):
        self.other_calls.append(request.path)
        return web.json_response({"data": [{"id": name} for name in self.listed]})

    @property
    def prompts(self):
        return [prompt_of(body) for body in self.bodies]

    async def generate(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.headers.append(request.headers)
        reply = self.script(body, request)
        reply = await reply if asyncio.iscoroutine(reply) else reply
        return web.json_response(answer(body)) if reply is None else reply


class MockQueue:
    """RunPod's client API. `script(body)` gives a job's status; jobs whose prompt is `held` stay queued."""

    def __init__(self):
        self.jobs, self.cancelled, self.headers = {}, [], []
        self.held, self.poll_faults = set(), []
        self.script = lambda body: None
        self.submitting = None  # awaited with the prompt, before a job's id is sent

    def routes(self):
        return [
            web.post("/v2/abc/run", self.run),
            web.get("/v2/abc/status/{id}", self.status),
            web.get("/v2/abc/stream/{id}", self.stream),
            web.post("/v2/abc/cancel/{id}", self.cancel),
        ]

    @property
    def prompts(self):
        return [prompt_of(job["openai_input"]) for job in self.jobs.values() if "openai_input" in job]

    async def run(self, request):
        job = f"job-{len(self.jobs)}"
        self.jobs[job] = None
        self.jobs[job] = (await request.json())["input"]
        self.headers.append(request.headers)
        if self.submitting:
            await self.submitting(prompt_of(self.jobs[job]["openai_input"]))
        return web.json_response({"id": job, "status": "IN_QUEUE"})

    def _state(self, request):
        if (job := request.match_info["id"]) not in self.jobs:
            raise web.HTTPNotFound
        body = self.jobs[job].get("openai_input")
        if job in self.cancelled:
            return {"status": "CANCELLED"}
        if body is None:
            return {"status": "COMPLETED", "output": [{"data": [{"id": "queued"}, {"id": "second"}]}]}
        if str(prompt_of(body)) in self.held:
            return {"status": "IN_QUEUE"}
        return self.script(body) or {"status": "COMPLETED", "delayTime": 40, "output": [answer(body)]}

    async def status(self, request):
        if self.poll_faults:
            return web.Response(status=self.poll_faults.pop())
        return web.json_response(self._state(request))

    async def stream(self, request):
        state, job = self._state(request), self.jobs[request.match_info["id"]]
        fresh = [] if job.get("drained") else state.get("output", [])
        job["drained"] = True
        # As RunPod has been seen to do, this route shows a failed job as completed.
        return web.json_response({"status": "COMPLETED", "stream": [{"output": item} for item in fresh]})

    async def cancel(self, request):
        self.cancelled.append(request.match_info["id"])
        return web.json_response({"status": "CANCELLED"})


class MockGenerate:
    """TGI, or legacy vLLM whose stream events end with `ending`."""

    def __init__(self, tgi=False, info=True, ending=b"\0", echo=True):
        self.tgi, self.info, self.ending, self.echo = tgi, info, ending, echo
        self.pieces = [" é", " two", "END"]
        self.bodies = []
        self.cut = False

    def routes(self):
        if not self.tgi:
            return [web.post("/generate", self.vllm)]
        routes = [web.post("/generate", self.generate), web.post("/generate_stream", self.generate)]
        return routes + [web.get("/info", self.about)] * self.info

    async def about(self, _):
        return web.json_response({"model_id": "org/tgi"})

    async def vllm(self, request):
        body = await request.json()
        self.bodies.append(body)
        if body.keys() & {"model", "stream_options", "use_beam_search", "inputs"}:
            return web.Response(status=500, text="Internal Server Error")
        texts = [
            body["prompt"] * self.echo + "".join(self.pieces[:i]) for i in range(1, len(self.pieces) + 1)
        ]
        events = [json.dumps({"text": [text] * body.get("n", 1)}).encode() for text in texts]
        raw = b"".join(event + self.ending for event in events) if body.get("stream") else events[-1]
        return web.Response(body=raw[:-9] if self.cut else raw)

    async def generate(self, request):
        body = await request.json()
        if "inputs" not in body:
            return web.Response(
                status=422, text="Failed to deserialize the JSON body: missing field `inputs`"
            )
        self.bodies.append(body)
        asked = body["parameters"]
        if asked.get("temperature") == 0 or asked.get("top_p") == 1:
            return web.json_response({"error": "out of range", "error_type": "validation"}, status=422)
        reason = "stop_sequence" if "END" in asked.get("stop", []) else "length"
        whole = {
            "generated_text": "".join(self.pieces),
            "details": {"finish_reason": reason, "generated_tokens": 3},
        }
        if request.path == "/generate":
            return web.json_response(whole, headers={"x-prompt-tokens": "4"})
        whole["details"]["input_length"] = 4
        events = [
            {"token": {"text": piece, "special": False}, "generated_text": None} for piece in self.pieces
        ]
        events[-1].update(whole)
        return web.Response(text=sse(*events[: -1 if self.cut else None]))


def results(path="out.jsonl"):
    """The whole lines of a results file."""
    raw = Path(path).read_bytes() if Path(path).exists() else b""
    return [json.loads(line) for line in raw.split(b"\n")[:-1]]


def prompts_file(count, name="in.txt"):
    prompts = [f"p{i}" for i in range(count)]
    Path(name).write_text("\n".join(prompts))
    return prompts


@contextlib.asynccontextmanager
async def stoker(*args, **options):
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE, **options}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "stoker", *args),
        # A shell's background job ignores SIGINT, and so would its children.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def run_stoker(*args, stdin=b""):
    async with stoker(*args, stdin=asyncio.subprocess.PIPE) as process:
        out, err = await process.communicate(stdin)
    return process.returncode, out.decode(), err.decode()
