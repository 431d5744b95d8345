"""Jobs through `edge.answer`, with a handler that says what it is told to."""

import asyncio
import types

from engine.calls import link
from stoker import jobs as edge
from utils import sse
from utils.settings import Settings


class Scripted:
    """A handler whose answer is `pieces`: texts, or (choice, text) pairs. It keeps the inputs that it saw."""

    def __init__(self, pieces, reason="length"):
        self.pieces = [piece if isinstance(piece, tuple) else (0, piece) for piece in pieces]
        self.reason, self.inputs, self.yielded = reason, [], 0

    @property
    def body(self):
        return self.inputs[-1]["openai_input"]

    async def __call__(self, job):
        self.inputs.append(job["input"])
        usage = {"prompt_tokens": 3, "completion_tokens": len(self.pieces)}
        indexes = sorted({0, *(index for index, _ in self.pieces)})
        if not edge.asks_for_stream(job):
            texts = {i: "".join(text for index, text in self.pieces if index == i) for i in indexes}
            choices = [{"index": i, "text": text, "finish_reason": self.reason} for i, text in texts.items()]
            yield {"choices": choices, "usage": usage}
            return
        for index, text in self.pieces:
            self.yielded += 1
            yield sse.frame({"choices": [{"index": index, "text": text, "finish_reason": None}]})
        for index in indexes:
            yield sse.frame({"choices": [{"index": index, "text": "", "finish_reason": self.reason}]})
        yield sse.frame({"choices": [], "usage": usage})
        yield sse.DONE


def answer(handler, fields, engine=None):
    """The job's outputs. `engine` is the name of the backend that the dialect should believe in."""

    async def outputs():
        return [output async for output in edge.answer(handler, {"id": "job", "input": fields})]

    backend = types.SimpleNamespace(name=engine)
    link.use(engine and types.SimpleNamespace(settings=Settings(), backend=backend, profile=None))
    try:
        return asyncio.run(outputs())
    finally:
        link.use(None)
