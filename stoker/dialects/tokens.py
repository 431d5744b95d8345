"""OUTPUT_FORMAT=tokens: worker-vllm's older output for `prompt` and `messages` jobs."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from engine.calls.request import MAX_CHOICES
from stoker.dialects import Call, Job, completions
from stoker.dialects.merging import Tokens
from utils import deltas
from utils.errors import Unsupported


async def translate(job: Job, call: Call) -> AsyncGenerator[Any, None]:
    fields = job.shape.fields
    if job.shape.stream:
        fields = {**fields, "stream_options": {"include_usage": True}}
    writer = _Writer(_choices_asked(fields), job.shape.stream)
    async with contextlib.aclosing(call(fields)) as outputs:
        async for output in outputs:
            chunks = completions.chunks_in(output)
            if chunks is None:
                yield output  # something of the handler's own
                continue
            for chunk in chunks:
                _refuse_tool_calls(chunk)
                translated = writer.output_for(chunk)
                if translated:
                    yield translated


class _Writer:
    def __init__(self, choices: int, stream: bool) -> None:
        self._choices = choices
        self._stream = stream
        self._tokens_in = 0
        self._tokens_out = 0

    def output_for(self, chunk: dict[str, Any]) -> dict[str, Any] | None:
        """None for a chunk of a stream that has neither text nor counts."""
        pieces = {choice.get("index") or 0: deltas.choice_text(choice) for choice in chunk["choices"]}
        self._choices = max(self._choices, max(pieces, default=0) + 1)  # the handler may have raised `n`
        new_tokens = sum(1 for piece in pieces.values() if piece)
        counts = chunk.get("usage")
        if counts:
            self._tokens_in = counts.get("prompt_tokens", 0)
            self._tokens_out = counts.get("completion_tokens", 0)
        else:
            self._tokens_out += new_tokens
        if self._stream and not (new_tokens or counts):
            return None
        # Readers take `tokens[0]`, so a choice with nothing new holds an empty token.
        choices = [{"tokens": [pieces.get(index, "")]} for index in range(self._choices)]
        output = {"choices": choices, "usage": {"input": self._tokens_in, "output": self._tokens_out}}
        return Tokens(output) if self._stream else output


def _refuse_tool_calls(chunk: dict[str, Any]) -> None:
    """This format has only text, so a call would look like an empty answer."""
    for choice in chunk["choices"]:
        if (choice.get("delta") or choice.get("message") or {}).get("tool_calls"):
            raise Unsupported(
                "The model called a tool, and OUTPUT_FORMAT=tokens has no place for a call. "
                'Send the job with "openai_route": "/v1/chat/completions".',
                param="tools",
            )


def _choices_asked(fields: dict[str, Any]) -> int:
    params = fields.get("sampling_params")
    n = params.get("n", fields.get("n")) if isinstance(params, dict) else fields.get("n")
    return n if type(n) is int and 1 <= n <= MAX_CHOICES else 1
