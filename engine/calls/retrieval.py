"""What the pipeline and the backends share about embeddings and reranking."""

import base64
import struct
from collections.abc import Sequence
from typing import Any

from engine.calls.request import require
from utils.errors import ContextOverflow, InvalidRequest

# What a backend is asked, in vLLM's words. A TRUNCATE of -1 stands for the model's limit.
TRUNCATE = "truncate_prompt_tokens"
PER_DOCUMENT = "max_tokens_per_doc"

_OWN_IDS = "model_token_ids"


def items_of(given: Any) -> list[Any]:
    """`input` as a list of texts or of lists of ids. One text, or one list of ids, may stand alone."""
    is_one = not isinstance(given, list) or (bool(given) and type(given[0]) is int)
    return [given] if is_one else list(given)


def check_token_ids(body: dict[str, Any]) -> None:
    """Ids from another tokenizer would give a meaningless vector, so the caller must vouch for them."""
    are_own = body.pop(_OWN_IDS, None)
    require(_OWN_IDS, isinstance(are_own, bool | None), "true or false")
    for index, item in enumerate(items_of(body.get("input"))):
        if isinstance(item, list) and any(type(token) is int for token in item) and not are_own:
            raise InvalidRequest(
                f"`input[{index}]` holds token ids, which may be another model's. Send text: LangChain's "
                "OpenAIEmbeddings does so with check_embedding_ctx_length=False. "
                f'If the ids come from this model\'s own tokenizer, add "{_OWN_IDS}": true.',
                param="input",
            )


def as_base64(vector: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def too_long(field: str, index: int | None, limit: int, tokens: int | None) -> InvalidRequest:
    item = f"an item of `{field}`" if index is None else f"`{field}[{index}]`"
    if field == "documents":
        item += ", with the query,"
    size = f"has {tokens} tokens" if tokens else "is longer"
    return InvalidRequest(
        f"This model's maximum context length is {limit} tokens. However, {item} {size}. "
        f'Split it, or send "truncate": true to use its beginning ({ContextOverflow.type}).',
        param=field,
        type=ContextOverflow.type,
    )
