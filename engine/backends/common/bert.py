"""What llama.cpp and Ollama share for a model with BERT's tokenizer: texts become ids within a limit."""

from collections.abc import Mapping, Sequence
from typing import Any

from engine.calls.request import require
from engine.calls.retrieval import too_long
from engine.models.wordpiece import WordPiece
from utils.errors import Unsupported

PAIR_MARKERS = 3  # [CLS] query [SEP] document [SEP]
_MARKERS = 2  # [CLS] text [SEP]
_MOST_COUNTED = 1 << 16  # tokens of a text that is too long


def has_wordpiece(keys: Mapping[str, Any]) -> bool:
    return keys.get("tokenizer.ggml.model") == "bert"


def tokenizer(pieces: Sequence[str], keys: Mapping[str, Any]) -> WordPiece:
    """`keys` is the GGUF's header, as far as it is known. Newer ones say how text is normalised."""
    try:
        built = WordPiece(pieces)
    except ValueError as error:
        raise Unsupported(f"This model cannot be used: {error}.", param="model") from None
    lowercases = keys.get("tokenizer.ggml.normalizer.lowercase")
    if lowercases is not None:
        built.lowercases = lowercases
        built.strips_accents = lowercases
    built.strips_accents = keys.get("tokenizer.ggml.normalizer.strip_accents", built.strips_accents)
    return built


def inputs(words: WordPiece, items: list[Any], limit: int, *, truncates: bool) -> list[list[int]]:
    """The ids of each item of `input`, between [CLS] and [SEP]. Ids that the caller gave stay as they are."""
    room = max(limit - _MARKERS, 1)
    encoded = []
    for index, item in enumerate(items):
        require(f"input[{index}]", isinstance(item, str | list), "a text")
        if isinstance(item, list):
            require(f"input[{index}]", max(item) < words.size, f"ids below {words.size}")
            tokens = item[:limit] if truncates else item
        else:
            tokens = words.marked(words.encode(item, room if truncates else _MOST_COUNTED))
        if len(tokens) > limit and not truncates:
            raise too_long("input", index, limit, _count(tokens))
        encoded.append(tokens)
    return encoded


def pairs(
    words: WordPiece, body: dict[str, Any], limit: int, per_document: int | None, *, truncates: bool
) -> list[list[int]]:
    """The ids of the query joined with each document.

    The converted model has its vocabulary twice, once for each segment. A document uses the second copy.
    """
    require("query", isinstance(body["query"], str), "a text")
    room = max(limit - PAIR_MARKERS, 2)
    query = words.encode(body["query"], _MOST_COUNTED)
    most_read = max(room, len(query)) + 1 if truncates else _MOST_COUNTED
    encoded = []
    for index, text in enumerate(body["documents"]):
        require(f"documents[{index}]", isinstance(text, str), "a text")
        document = words.encode(text, min(most_read, per_document or most_read))
        if len(query) + len(document) > room and not truncates:
            raise too_long(
                "documents", index, limit, _count(words.marked([*query, words.separator, *document]))
            )
        of_query, of_document = _kept(len(query), len(document), room)
        second = [token + words.size for token in (*document[:of_document], words.separator)]
        encoded.append(words.marked(query[:of_query]) + second)
    return encoded


def _kept(query: int, document: int, room: int) -> tuple[int, int]:
    """How many tokens of each fit. As in Transformers, the longer text is cut first."""
    shorter = min(query, document, room // 2)
    longer = room - shorter
    return (longer, shorter) if query > document else (shorter, longer)


def _count(tokens: list[int]) -> int | None:
    return len(tokens) if len(tokens) < _MOST_COUNTED else None
