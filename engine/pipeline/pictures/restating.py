"""Ollama's and TGI's ways to send a picture, restated for the engine that runs.

Ollama takes a list of `images` beside a turn or a prompt. TGI takes `![](URL)` anywhere in the text.
"""

import re
from collections.abc import Iterator
from typing import Any

from engine.backends.base import Backend
from engine.backends.common.turns import text_part
from engine.pipeline.pictures.media import Media
from utils import prompts
from utils.errors import InvalidRequest, Unsupported
from utils.routes import CHAT

_MAY_BEGIN_MARKDOWN = re.compile(r"!(?=\[\]\(|\[\]?\s*$)")
_MAY_CONTINUE_MARKDOWN = re.compile(r"\s*\[(\]\(|\]?\s*$)")


def markdown_as_parts(turn: Any) -> Any:
    """A user's turn, with a part for each picture in its text."""
    if not isinstance(turn, dict) or turn.get("role") != "user" or "![](" not in str(_texts_of(turn)):
        return turn
    return {**turn, "content": [new for part in _parts_of(turn) for new in _split_part(part)]}


def _texts_of(turn: dict[str, Any]) -> list[Any]:
    return [part.get("text") for part in _parts_of(turn) if isinstance(part, dict)]


def _split_part(part: Any) -> Iterator[Any]:
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        yield part
        return
    texts, sources = prompts.split_markdown(part["text"])
    for text, source in zip(texts, [*sources, None], strict=True):
        if text:
            yield text_part(text)
        if source:
            yield _picture_part(source)


def without_markdown(value: Any) -> Any:
    """Break up any text that TGI would take for a picture, also once it has joined a turn's parts."""
    if isinstance(value, str):
        return _MAY_BEGIN_MARKDOWN.sub("! ", value)
    if isinstance(value, list):
        return [without_markdown(item) for item in value]
    if not isinstance(value, dict):
        return value
    changed = {without_markdown(key): without_markdown(item) for key, item in value.items()}
    if isinstance(changed.get("text"), str) and _MAY_CONTINUE_MARKDOWN.match(changed["text"]):
        changed["text"] = "\\" + changed["text"]
    return changed


def images_as_parts(body: dict[str, Any]) -> None:
    """Put a chat's loaded `images` in front of their turn's text. The body's own go to the user's last."""
    turns = body["messages"]
    for turn in turns:
        _prepend(turn, turn.pop("images", None))
    images = body.pop("images", None)
    if images:
        users = [turn for turn in turns if turn["role"] == "user"]
        if not users:
            raise InvalidRequest("`images` needs a turn of the user's in `messages`.", param="images")
        _prepend(users[-1], images)


def _prepend(turn: dict[str, Any], images: Any) -> None:
    if not images:
        return
    parts = []
    for image in images if isinstance(images, list) else [images]:
        if isinstance(image, str):
            parts.append(_picture_part(image))
        elif isinstance(image, dict) and isinstance(image.get("url"), str):
            parts.append(_picture_part(image["url"]))
        elif isinstance(image, dict) and image.get("type") == "text":  # a note has taken its place
            parts.append(text_part(image.get("text", "")))
        elif turn["role"] != "assistant":  # some servers list the pictures that their model drew
            raise InvalidRequest("`images` must be a list of base64 texts or of URLs.", param="images")
    turn["content"] = parts + _parts_of(turn)


def _parts_of(turn: dict[str, Any]) -> list[Any]:
    content = turn.get("content") or []
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _picture_part(source: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": source}}


def around_images(prompt: str, count: int) -> list[str]:
    """The texts around a prompt's `images`. They come first, unless Ollama's tags put each in its place."""
    tags = re.findall(r"\[img-(\d+)\]", prompt)
    if not tags:
        return [""] * count + [prompt]
    if tags != [str(number) for number in range(count)]:
        message = "`prompt` must name each of `images` once and in order, from [img-0] on, or name none."
        raise InvalidRequest(message, param="prompt")
    return re.split(r"\[img-\d+\]", prompt)


def prompt_fields(backend: Backend, texts: list[str], pictures: list[Media], param: str) -> dict[str, Any]:
    """The fields of a completion whose prompt has a picture between each two texts."""
    if backend.reads_markdown_pictures:
        marked = [f"{text}![]({one.url})" for text, one in zip(texts, pictures, strict=False)]
        return {"prompt": "".join(marked) + texts[-1]}
    fields = backend.picture_prompt(texts, [picture.base64 for picture in pictures])
    if fields is None:
        message = f"`{param}` holds a picture, which {backend.name} reads only on {CHAT}."
        raise Unsupported(message, param=param)
    return fields
