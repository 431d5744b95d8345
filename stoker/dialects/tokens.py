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
    fields, stream = job.shape.fields, job.shape.stream
    if stream:
        fields = {**fields, "stream_options": {"include_usage": True}}
    width, usage = _choices_asked(fields), {"input": 0, "output": 0}
    async with contextlib.aclosing(call(fields)) as outputs:
        async for output in outputs:
            if (chunks := completions.chunks_in(output)) is None:
                yield output  # something of the handler's own
            for chunk in chunks or ():
                _refuse_tool_calls(chunk)
                pieces = {c.get("index") or 0: deltas.choice_text(c) for c in chunk["choices"]}
                width = max(width, max(pieces, default=0) + 1)
                counts, made = chunk.get("usage"), sum(map(bool, pieces.values()))
                if counts:
                    read, written = counts.get("prompt_tokens", 0), counts.get("completion_tokens", 0)
                    usage = {"input": read, "output": written}
                else:
                    usage = {**usage, "output": usage["output"] + made}
                if made or counts or not stream:
                    # Readers take `tokens[0]`, so a choice with nothing new holds an empty token.
                    choices = [{"tokens": [pieces.get(index, "")]} for index in range(width)]
                    yield (Tokens if stream else dict)(choices=choices, usage=usage)


def _refuse_tool_calls(chunk: dict[str, Any]) -> None:
    """The caller would get an empty answer."""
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
