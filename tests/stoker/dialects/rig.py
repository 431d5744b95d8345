"""Jobs through `Job.outputs`, with a handler that says what it is told to."""

import asyncio

from engine import backends
from engine.backends.base import Backend
from engine.engines import Engines
from stoker.jobs import Job
from utils import sse
from utils.job import Shape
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
        if not Shape(job["input"]).stream:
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


async def outputs(handler, fields, engines):
    return [output async for output in Job({"id": "job", "input": fields}, engines).outputs(handler)]


def answer(handler, fields, engine=None):
    """The job's outputs. `engine` is the name of the backend that the dialect should believe in."""
    engines = Engines(Settings.load())
    kinds = {kind.name: kind for kind in map(backends.kind, backends.KINDS)}
    engines.link().backend = kinds.get(engine, Backend)(engines.settings)
    return asyncio.run(outputs(handler, fields, engines))
