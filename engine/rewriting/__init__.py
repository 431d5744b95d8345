"""`rewrite`: replaces a pattern in the model's answer, in any form that the engine classes yield."""

import contextlib
import re
from collections.abc import AsyncGenerator, Callable
from typing import Any

from utils import sse


async def rewrite(
    outputs: AsyncGenerator[Any, None],
    pattern: "str | re.Pattern[str]",
    replacement: "str | Callable[[re.Match[str]], str]",
) -> AsyncGenerator[Any, None]:
    """`outputs` with `re.sub` applied to the answer, its thoughts and its tool calls' arguments.

    In a stream, text is held back for as long as it may be part of a match, and what is held when an error
    comes is dropped. Log-probabilities and token ids are left out, since they would spell the original.
    """
    from engine.rewriting.forms import Rewriter  # its library is loaded only by handlers that need it
    from engine.rewriting.text import Substitution

    rewriter = Rewriter(Substitution(pattern, replacement))
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            if sse.is_framed(output):
                for event in sse.decoded(output):
                    if event.data == b"[DONE]":
                        yield sse.DONE
                        continue
                    for changed in rewriter.event(event):
                        yield sse.typed_frame(changed)
            elif isinstance(output, dict) and output.get("error"):
                yield output
            else:
                yield output if output == sse.DONE else rewriter.whole(output)
