"""Embedding on Ollama, which takes only text. For a BERT, Stoker sends a text that spells the right ids."""

import asyncio
import dataclasses
from pathlib import Path
from typing import Any

from engine.backends.common import bert
from engine.backends.ollama import store
from engine.backends.ollama.launch import Origin
from engine.calls.client import Client
from engine.calls.retrieval import TRUNCATE, items_of
from engine.launch import Planner
from engine.models import Weights, doubled, gguf_metadata
from engine.models.model_info import ModelInfo
from engine.models.store import read_json
from engine.models.wordpiece import WORD_START, WordPiece
from utils import aio
from utils.errors import ConfigError, Unsupported

_EMBED = "/api/embed"
_RANK_POOLING = 4
_UNKNOWN_WORD = "\U0001fa00"  # a chess symbol that no vocabulary has
_RERANKS = "it is a reranker, which Ollama cannot run. Use ENGINE=llama.cpp and RERANK_MODEL."
_LET_STOKER_START_IT = "Let Stoker start the model: name it in EMBEDDING_MODEL, with no URL."


def _is_reranker(keys: dict[str, Any]) -> bool:
    return ModelInfo(keys).number("pooling_type") == _RANK_POOLING


def prepared(origin: Origin, planner: Planner) -> Origin:
    """Refuse a reranker. A BERT that is on disk gets a store with its doubled copy, under the same name."""
    source = _model_file(origin)
    keys = gguf_metadata(source) if source else {}
    if planner.dry_run and origin.weights and not keys:
        keys = planner.model_info(origin.name, gguf=True).keys
    if _is_reranker(keys):
        raise ConfigError(f"Cannot use {origin.name!r} (MODEL_NAME): {_RERANKS}")
    if planner.dry_run or not (source and bert.has_wordpiece(keys)) or doubled.MARK in keys:
        return origin
    copy = doubled.copy_of(source, planner.settings.cache_dir)
    folder = copy.with_name("ollama")
    if not store.has_import(folder, origin.stored_as):
        store.write_import(folder, origin.stored_as, Weights(copy, None, ""), "{{ .Prompt }}", {})
    return dataclasses.replace(origin, store=folder)


def _model_file(origin: Origin) -> Path | None:
    if origin.weights:
        return origin.weights.path
    assert origin.store
    for layer in read_json(store.manifest_path(origin.store, origin.stored_as)).get("layers") or ():
        if layer["mediaType"].endswith(".model"):
            return Path(origin.store, "blobs", layer["digest"].replace(":", "-"))
    return None


class Embedder:
    """For one model, whose header holds `keys`."""

    def __init__(self, keys: dict[str, Any]) -> None:
        self._keys = keys
        self._pieces: list[str] = []  # the vocabulary, unless it is doubled
        self._words: WordPiece | None = None
        self._reading = asyncio.Lock()

    @classmethod
    async def of(cls, client: Client, model: str) -> "Embedder":
        keys = (await client.json("/api/show", {"model": model})).get("model_info") or {}
        if _is_reranker(keys):
            raise Unsupported(f"Cannot embed with {model!r}: {_RERANKS}", param="model")
        return cls(keys)

    async def send(self, client: Client, body: dict[str, Any], context: int | None) -> Any:
        most = body.pop(TRUNCATE, 0)
        if not bert.has_wordpiece(self._keys):
            if most > 0 and (not context or most < context):
                advice = 'Ollama truncates only to its context: send "truncate": true.'
                raise Unsupported(f"`{TRUNCATE}` is not supported. {advice}", param=TRUNCATE)
            return await client.json(_EMBED, {**body, "truncate": bool(most)})

        words = await self._tokenizer(client, body["model"])
        trained_for = ModelInfo(self._keys).number("context_length")
        limit = min(count for count in (most, context, trained_for) if count and count > 0)
        items = items_of(body["input"])
        inputs = await aio.in_thread(lambda: bert.inputs(words, items, limit, truncates=bool(most)))
        texts = await aio.in_thread(lambda: [self._spelled(words, tokens[1:-1]) for tokens in inputs])
        body = {**body, "input": texts, "truncate": False}
        reply = await client.json(_EMBED, body)
        if reply["prompt_eval_count"] != sum(map(len, inputs)):
            raise await _misread(client, body, inputs)
        return reply

    async def _tokenizer(self, client: Client, model: str) -> WordPiece:
        async with self._reading:
            if self._words is None:
                shown = await client.json("/api/show", {"model": model, "verbose": True})
                pieces = shown["model_info"]["tokenizer.ggml.tokens"]
                if doubled.is_doubled(pieces):
                    del pieces[len(pieces) // 2 :]
                else:
                    self._pieces = pieces
                self._words = await aio.in_thread(lambda: bert.tokenizer(pieces, self._keys))
        if self._pieces and not self._words.strips_accents:
            message = "This model reads letter case or accents, which Ollama would drop."
            raise Unsupported(f"{message} {_LET_STOKER_START_IT}", param="model")
        return self._words

    def _spelled(self, words: WordPiece, tokens: list[int]) -> str:
        """A text that Ollama should read as these tokens. It starts with a space: Ollama skips an empty one.

        Without a doubled vocabulary, the tokens' own pieces come closest.
        """
        if not self._pieces:
            return " " + " ".join(map(doubled.spelling, tokens))
        unknown = WORD_START + _UNKNOWN_WORD
        pieces = (unknown if token == words.unknown else self._pieces[token] for token in tokens)
        return " " + "".join(pieces).replace(WORD_START, " ")


async def _misread(client: Client, body: dict[str, Any], inputs: list[list[int]]) -> Unsupported:
    """Ollama has counted other tokens than were spelled. Halving the list finds the first such text."""
    start = 0
    end = len(inputs)
    while end - start > 1:
        middle = (start + end) // 2
        reply = await client.json(_EMBED, {**body, "input": body["input"][start:middle]})
        if reply["prompt_eval_count"] == sum(map(len, inputs[start:middle])):
            start = middle
        else:
            end = middle
    return Unsupported(
        f"`input[{start}]` holds punctuation or marks that this Ollama reads differently from the model's "
        f"own tokenizer, so its vector would be wrong. {_LET_STOKER_START_IT}",
        param="input",
    )
