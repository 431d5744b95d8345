"""Where a request holds pictures, audio and video, and how each is written back.

A part counts by its keys and not by its `type`, because vLLM fetches `image_url` from a part of any type.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from engine.pipeline.pictures import media
from engine.pipeline.pictures.media import Kind, Media
from utils import prompts
from utils.routes import CHAT, COUNT_TOKENS, ENGINE_ROUTES, MESSAGES, RERANK, RESPONSES

Path = tuple[str | int, ...]
Form = Callable[[Media], Any]  # writes what was loaded as the value that belongs in its place

# Other servers take these beside a prompt. Stoker's engines would ignore them.
OTHER_SERVERS_FIELDS = ("image_data", "audio_data", "video_data", "multimodal_data")
# The fields of Stoker's routes that hold what the model reads. On an engine's own route, any field may.
_CONTENT_FIELDS = frozenset(
    {"messages", "system", "input", "instructions", "previous_input_messages", "prompt", "content"}
    | {"images", *OTHER_SERVERS_FIELDS}
)
_RANKED_FIELDS = frozenset({"query", "documents", "texts"})
_PICTURE_PARTS = ("image_url", "input_image", "image")
# Each of these holds a source, a list of them, or an object with one under `url` or `data`.
_KINDS = {
    **dict.fromkeys(("image_url", "image", "images", "image_data"), Kind.PICTURE),
    **dict.fromkeys(("audio_url", "input_audio", "audio", "audio_data"), Kind.AUDIO),
    **dict.fromkeys(("video_url", "input_video", "video", "video_data"), Kind.VIDEO),
    "multimodal_data": Kind.ANY,
}
_VIDEO_FRAMES = "data:video/jpeg;base64,/9j/"  # vLLM's own form, with commas between the frames


class Place(NamedTuple):
    path: Path  # of the value that `form` replaces
    part: Path  # of the part that holds it, which a note may replace
    kind: Kind
    source: str
    form: Form


def name_of(path: Path) -> str:
    """As in `messages[2].content[0]`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in path)[1:]


def find(route: str, body: dict[str, Any]) -> Iterator[Place]:
    fields = _RANKED_FIELDS if route in RERANK else _CONTENT_FIELDS
    for name, value in body.items():
        if route in ENGINE_ROUTES and name not in fields:
            continue
        if name in _KINDS:
            yield from _under_key(route, (name,), value, (name,), _KINDS[name])
        elif name == "input" and body.get("modality") in ("image", "audio"):  # Infinity's embeddings
            yield from _under_key(route, (name,), value, (name,), _KINDS[body["modality"]])
        else:
            yield from _within(route, (name,), value)


def _within(route: str, path: Path, value: Any) -> Iterator[Place]:
    if isinstance(value, dict):
        yield from _in_object(route, path, value)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, (dict, list)) and not _is_plain_turn(item):
                yield from _within(route, (*path, index), item)


def _is_plain_turn(item: Any) -> bool:
    """A turn of text alone. Skipping these at once keeps the search of a long conversation cheap."""
    return len(item) == 2 and "role" in item and isinstance(item, dict) and type(item.get("content")) is str


def _in_object(route: str, path: Path, given: dict[str, Any]) -> Iterator[Place]:
    """Search a turn or a part. Arguments, and a result that is an object, reach the model as text."""
    part_type = prompts.type_of(given)
    for key in ("content", "output"):
        if isinstance(given.get(key), list) or part_type == "computer_call_output":
            yield from _within(route, (*path, key), given.get(key))
    if "role" in given and len(path) == 2 and path[0] in ("messages", "input"):
        yield from _under_key(route, (*path, "images"), given.get("images"), path, Kind.PICTURE)
        return
    if route in RERANK and len(path) <= 2 and isinstance(given.get("text"), str):
        given = {"image": given.get("image")}  # a document's other keys are the caller's own
    found = list(_in_part(route, path, given, part_type))
    if part_type in _PICTURE_PARTS and len(found) == 1:
        yield _in_routes_form(route, given.get("type"), found[0]._replace(part=path))
    else:  # some clients write every field of a part, and leave the unused ones empty
        yield from (place for place in found if place.source)


def _in_part(route: str, path: Path, part: dict[str, Any], part_type: str) -> Iterator[Place]:
    for key, value in part.items():
        if key in _KINDS:
            yield from _under_key(route, (*path, key), value, path, _KINDS[key])
        elif key in ("url", "data", "base64") and part_type in _KINDS:
            yield from _under_key(route, (*path, key), value, path, _KINDS[part_type])
        elif key == "source" and isinstance(value, dict):
            yield from _in_source(route, path, value, part_type)
    if part_type == "file" and isinstance(part.get("file"), dict):
        yield from _in_file(path, part["file"], _as_chat_part)
    elif part_type == "input_file":
        yield from _in_file(path, part, _as_responses_part)


def _in_routes_form(route: str, part_type: object, place: Place) -> Place:
    """A picture that is written for another API becomes a part of this one, and not a line of text."""
    keys = place.path[len(place.part) :]
    if route == CHAT and (part_type, keys) != ("image_url", ("image_url", "url")):
        return place._replace(path=place.part, form=_as_chat_part)
    if route == RESPONSES and (part_type, keys) != ("input_image", ("image_url",)):
        return place._replace(path=place.part, form=_as_responses_part)
    if route in (MESSAGES, COUNT_TOKENS) and (part_type, keys) != ("image", ("source",)):
        return place._replace(path=place.part, form=_as_messages_part)
    return place


def _under_key(route: str, path: Path, value: Any, part: Path, kind: Kind) -> Iterator[Place]:
    if not isinstance(value, list):
        yield from _in_value(path, value, part, kind, _as_url)
        return
    for index, item in enumerate(value):
        item_path = (*path, index)
        yield from _in_value(item_path, item, item_path, kind, _form_in_list(route, str(path[-1]), item))


def _form_in_list(route: str, key: str, item: Any) -> Form:
    if key == "images" and route == CHAT:  # `restating` makes them parts of their turn
        return _as_url
    engine_needs_base64 = key == "multimodal_data" or (key == "images" and route.startswith("/api/"))
    came_as_base64 = isinstance(item, str) and ":" not in item[:20]
    return _as_base64 if engine_needs_base64 or came_as_base64 else _as_url


def _in_value(path: Path, value: Any, part: Path, kind: Kind, form: Form) -> Iterator[Place]:
    if isinstance(value, dict):
        for key, inner_form in (("url", _as_url), ("data", _as_base64)):
            if isinstance(value.get(key), str):
                yield from _in_value((*path, key), value[key], part, kind, inner_form)
    elif isinstance(value, str) and not (kind is Kind.VIDEO and value.startswith(_VIDEO_FRAMES)):
        yield Place(path, part, kind, value, form)


def _in_source(route: str, part: Path, source: dict[str, Any], part_type: str) -> Iterator[Place]:
    """Anthropic's picture or document."""
    path = (*part, "source")
    yield from _within(route, (*path, "content"), source.get("content"))
    given = source.get("url") or source.get("data")
    if not isinstance(given, str):
        return
    if part_type == "image":
        yield Place(path, part, Kind.PICTURE, given, _as_source)
    elif source.get("url"):
        yield Place(path, part, Kind.FILE, given, _as_document_source)
    elif prompts.type_of(source) == "base64" and media.holds_picture(given, str(source.get("media_type"))):
        yield Place(path, part, Kind.PICTURE, given, _as_document_source)


def _in_file(part: Path, file: dict[str, Any], form: Form) -> Iterator[Place]:
    given = file.get("file_url") or file.get("file_data")
    if not isinstance(given, str):
        return
    if file.get("file_url") or media.is_url(given):
        yield Place(part, part, Kind.FILE, given, form)
    elif media.holds_picture(given, media.declared_type(given)):
        yield Place(part, part, Kind.PICTURE, given, form)


def _as_url(loaded: Media) -> str:
    return loaded.url


def _as_base64(loaded: Media) -> str:
    return loaded.base64


def _as_chat_part(loaded: Media) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": loaded.url}}


def _as_responses_part(loaded: Media) -> dict[str, Any]:
    return {"type": "input_image", "image_url": loaded.url, "detail": "auto"}


def _as_source(loaded: Media) -> dict[str, Any]:
    return {"type": "base64", "media_type": loaded.media_type, "data": loaded.base64}


def _as_messages_part(loaded: Media) -> dict[str, Any]:
    return {"type": "image", "source": _as_source(loaded)}


def _as_document_source(loaded: Media) -> dict[str, Any]:
    return {"type": "content", "content": [_as_messages_part(loaded)]}
