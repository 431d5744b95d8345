"""Embedding and reranking on llama-server. A model with BERT's tokenizer is sent token ids."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from engine.backends.common import bert
from engine.backends.llamacpp import suitability, truncation
from engine.backends.llamacpp.log import PATTERNS
from engine.calls import scores
from engine.calls.client import Client
from engine.calls.errors import overflow_in
from engine.calls.request import Request
from engine.calls.retrieval import PER_DOCUMENT, TRUNCATE, items_of
from engine.models import doubled
from engine.models.model_info import ModelInfo, of_disk
from engine.models.wordpiece import WORD_START, WordPiece
from utils import aio
from utils.errors import StokerError, Unsupported
from utils.routes import EMBEDDINGS, RERANK, TOKENIZE, Task

_WORDPIECE = 3  # llama.cpp's number for this type of vocabulary
_PIECES_A_CALL = 8192
_PAIRS_A_CALL = 256  # each score comes back as a whole vector
_ANY_PAIR = {"query": "a", "documents": ["a"]}
_RERANKS = "This llama-server reranks, so it gives no embeddings. For those, set EMBEDDING_MODEL."
_NO_SEGMENTS = (
    "This llama-server cannot tell a BERT's query from its document, so its scores would be wrong. "
    "Let Stoker start the model: name it in RERANK_MODEL, with no URL and no -hf flag."
)
_NO_CLASSIFIER = (
    "The server's model is no rerank model: it did not put the answers to two easy questions first, "
    "so it seems to have no classifier."
)


class Retriever:
    """For one model. `meta` is from its entry in /v1/models. Its file, at `path`, may be on another host."""

    def __init__(self, path: str, meta: dict[str, Any], *, is_attached: bool) -> None:
        self.model = (path, meta)
        self._path = Path(path)
        self._vocabulary_size = meta.get("n_vocab", 0)
        self._has_wordpiece = meta.get("vocab_type") == _WORDPIECE
        # The flags of a server that Stoker did not start are unknown, so each task is tried before its use.
        self._untried = {Task.EMBEDDING, Task.RERANK} if is_attached and meta else set()
        self._info: ModelInfo | None = None
        self._words: WordPiece | None = None
        self._reading = asyncio.Lock()
        self._scale = scores.Scale()

    async def send(self, client: Client, request: Request, context: int | None) -> Any:
        if request.path == TOKENIZE:
            return await self._tokenize(client, request.fields)
        if request.path == EMBEDDINGS:
            return await self._embed(client, request, context)
        return await self._rerank(client, request, context)

    async def _embed(self, client: Client, request: Request, context: int | None) -> Any:
        if Task.EMBEDDING in self._untried:
            status, _ = await client.probe(RERANK[0], _ANY_PAIR)
            if status == 200:
                raise Unsupported(_RERANKS, param="route")
            self._untried.discard(Task.EMBEDDING)
        if self._has_wordpiece:
            return await _within(context, request, functools.partial(self._embed_ids, client))
        return await truncation.send(client, request, context, client.json)

    async def _rerank(self, client: Client, request: Request, context: int | None) -> Any:
        if self._has_wordpiece:
            words = await self._tokenizer(client)
            if words.size < self._vocabulary_size:  # the server runs a doubled copy
                return await _within(context, request, functools.partial(self._rerank_ids, client))
        # This comes first, because a server that does not rerank says so itself.
        reply = await truncation.send(client, request, context, functools.partial(self._scale.rerank, client))
        info = await self._header()
        fault = suitability.rerank_fault(info)
        if fault:
            raise Unsupported(f"The server's model cannot be used: {fault}", param="model")
        if self._has_wordpiece:
            raise Unsupported(_NO_SEGMENTS, param="model")
        if Task.RERANK in self._untried and not info.keys:
            if not await scores.finds_answers(client, request.path, request.fields):
                raise Unsupported(_NO_CLASSIFIER, param="model")
            self._untried.discard(Task.RERANK)
        return reply

    async def _header(self) -> ModelInfo:
        if self._info is None:
            self._info = await aio.in_thread(
                lambda: of_disk(self._path) if self._path.is_file() else ModelInfo()
            )
        return self._info

    async def _tokenize(self, client: Client, body: dict[str, Any]) -> Any:
        if self._has_wordpiece and isinstance(body.get("content"), str):
            words = await self._tokenizer(client)
            tokens = await aio.in_thread(functools.partial(words.encode, body["content"]))
            body = {**body, "content": words.marked(tokens) if body.get("add_special") else tokens}
        return await client.json(TOKENIZE, body)

    async def _embed_ids(self, client: Client, body: dict[str, Any], limit: int) -> Any:
        words = await self._tokenizer(client)
        truncates = bool(body.pop(TRUNCATE, None))
        items = items_of(body.get("input"))
        body["input"] = await aio.in_thread(lambda: bert.inputs(words, items, limit, truncates=truncates))
        return await client.json(EMBEDDINGS, body)

    async def _rerank_ids(self, client: Client, body: dict[str, Any], limit: int) -> Any:
        words = await self._tokenizer(client)
        truncates = bool(body.get(TRUNCATE))
        pairs = await aio.in_thread(
            lambda: bert.pairs(words, body, limit, body.get(PER_DOCUMENT), truncates=truncates)
        )
        logits = []
        for start in range(0, len(pairs), _PAIRS_A_CALL):
            logits += await _logits(client, pairs[start : start + _PAIRS_A_CALL])
        results = [{"index": i, "relevance_score": scores.sigmoid(logit)} for i, logit in enumerate(logits)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, pairs)))
        return {"model": body.get("model"), "object": "list", "usage": usage, "results": results}

    async def _tokenizer(self, client: Client) -> WordPiece:
        """Built on first use, from the server's own vocabulary. Of a doubled one, it has the first half."""
        async with self._reading:
            if self._words is None:
                pieces = await _vocabulary(client, self._vocabulary_size)
                if doubled.is_doubled(pieces):
                    del pieces[len(pieces) // 2 :]
                keys = (await self._header()).keys
                self._words = await aio.in_thread(lambda: bert.tokenizer(pieces, keys))
            return self._words


async def _within(
    context: int | None, request: Request, send: Callable[[dict[str, Any], int], Awaitable[Any]]
) -> Any:
    """Send within the limit. If an overflow shows that the server's batch is smaller, send within that."""
    limit = truncation.limit_of(request.fields.get(TRUNCATE), context)
    try:
        return await send(dict(request.fields), limit)
    except StokerError as error:
        overflow = overflow_in(error.message, PATTERNS.overflows)
        if not (overflow and overflow.limit and overflow.limit < limit):
            raise
        return await send(dict(request.fields), overflow.limit)


async def _logits(client: Client, pairs: list[list[int]]) -> list[float]:
    """The classifier's output is the first number of a vector whose others are 0."""
    reply = await client.json(EMBEDDINGS, {"input": pairs, "embd_normalize": -1})
    vectors = [entry["embedding"] for entry in reply["data"]]
    if any(vectors[0][1:]):
        message = "This llama-server was given --pooling, so it does not use the reranker's classifier."
        raise Unsupported(message, param="model")
    return [vector[0] for vector in vectors]


async def _vocabulary(client: Client, size: int) -> list[str]:
    """/tokenize passes ids through, and shows each with a space where the GGUF marks the start of a word."""
    pieces = []
    for start in range(0, size, _PIECES_A_CALL):
        tokens = list(range(start, min(start + _PIECES_A_CALL, size)))
        reply = await client.json(TOKENIZE, {"content": tokens, "with_pieces": True})
        pieces += [str(token["piece"]).replace(" ", WORD_START) for token in reply["tokens"]]
    return pieces
