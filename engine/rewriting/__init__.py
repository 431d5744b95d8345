"""`rewrite`: replaces a pattern in the model's answer, in any form that the engine classes yield."""

import contextlib
import re
from collections.abc import AsyncGenerator
from typing import Any

from engine.rewriting.outputs import Outputs
from engine.rewriting.replies import Replies
from engine.rewriting.requests import Requests, next_output
from engine.rewriting.text import Replacement, Substitution
from utils.errors import StokerError


async def rewrite(
    outputs: AsyncGenerator[Any, None], pattern: str | re.Pattern[str], replacement: Replacement
) -> AsyncGenerator[Any, None]:
    """`outputs` with `re.sub` applied to all that the model may have written, errors included.

    In a stream, text is held back for as long as it may be part of a match, and what is held when an error
    comes is dropped. Log-probabilities and token ids are left out, since they would reveal the original.
    """
    requests = Requests()
    replies = Replies(Substitution(pattern, replacement), requests)
    rewriter = Outputs(replies)
    async with contextlib.aclosing(outputs):
        while True:
            try:
                output = await next_output(outputs, requests)
            except StopAsyncIteration:
                break
            except StokerError as error:
                raise replies.error(error) from None
            for changed in rewriter.rewrite(output):
                yield changed
    for changed in rewriter.rest():
        yield changed
