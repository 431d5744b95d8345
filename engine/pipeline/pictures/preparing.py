"""Replaces each picture in one request by what the engine should get, or by a note, or refuses the job."""

import logging
from collections.abc import Iterator
from typing import Any

from engine.backends.base import Backend
from engine.calls.profile import Profile
from engine.calls.request import Request
from engine.pipeline.pictures import places, restating
from engine.pipeline.pictures.fetching import Hosts
from engine.pipeline.pictures.history import History
from engine.pipeline.pictures.loading import Loader
from engine.pipeline.pictures.media import Kind, Media, Unreadable
from engine.pipeline.pictures.memory import Lease
from engine.pipeline.pictures.places import Path, Place
from utils import aio, prompts
from utils.errors import InvalidRequest, Unsupported
from utils.routes import CHAT, COMPLETIONS, ENGINE_ROUTES, RESPONSES

log = logging.getLogger("stoker.engine")

_AT_ONCE = 8  # the most pictures that one job loads at a time, so that other jobs get the decoders too
# The type of chat part that a model must take, to read each kind.
_PART_TYPES = {
    Kind.PICTURE: "image_url",
    Kind.FILE: "image_url",
    Kind.AUDIO: "input_audio",
    Kind.VIDEO: "input_video",
}


class Preparation:
    def __init__(self, request: Request, backend: Backend, profile: Profile, lease: Lease) -> None:
        self._route = request.path
        self._backend = backend
        self._reads = profile.reads
        self._loader = Loader(Hosts(backend.settings.private_media_hosts, backend.media_domains), lease)
        self._body: dict[str, Any] = _copied(request.fields)
        self._history = History(self._route, self._body)
        self._replacements: list[tuple[Path, Any]] = []

    async def body(self, markdown_field: str | None) -> dict[str, Any]:
        """The body for the engine. `markdown_field` is the caller's name for a prompt in TGI's dialect."""
        engine_reads_markdown = self._backend.reads_markdown_pictures and self._can_read(Kind.PICTURE)
        if engine_reads_markdown and self._route == CHAT:
            self._body["messages"] = [restating.markdown_as_parts(turn) for turn in self._body["messages"]]
        prompt_fields = await self._prompt_fields(markdown_field, engine_reads_markdown)
        await self._replace_all(list(places.find(self._route, self._body)))
        if self._route == CHAT:
            restating.images_as_parts(self._body)
        if engine_reads_markdown:
            self._body = restating.without_markdown(self._body)
        return self._body | prompt_fields

    # Pictures that are parts of a turn, a query or a document

    async def _replace_all(self, found: list[Place]) -> None:
        """Load the newest first. If the job passes a limit, it is then the oldest that become notes."""
        for is_answered in (False, True):
            chosen = [place for place in found if self._history.is_answered(place.part) == is_answered]
            queue = reversed(chosen)
            workers = min(len(chosen), _AT_ONCE)
            await aio.all_of(self._work_through(queue) for _ in range(workers))
        # A part is replaced after what lies within it.
        for path, value in sorted(self._replacements, key=lambda pair: -len(pair[0])):
            holder: Any = self._body
            for step in path[:-1]:
                holder = holder[step]
            holder[path[-1]] = value

    async def _work_through(self, queue: Iterator[Place]) -> None:
        for place in queue:
            self._replacements.append(await self._replacement(place))

    async def _replacement(self, place: Place) -> tuple[Path, Any]:
        name = f"`{places.name_of(place.part)}`"
        param = str(place.part[0])
        if self._would_be_ignored(place):
            message = (
                f"{name} would be ignored by {self._backend.name}. Send it as a part of a turn's content."
            )
            raise Unsupported(message, param=param)
        takes_a_note = self._history.takes_a_note(place.part)
        if not self._can_read(place.kind):
            if not takes_a_note:
                raise _model_cannot_read(name, place.kind, param)
            return place.part, self._note(place.kind, "read")
        kind = place.kind
        if kind is Kind.ANY and not (self._can_read(Kind.AUDIO) or self._can_read(Kind.VIDEO)):
            kind = Kind.PICTURE
        try:
            loaded = await self._loader.load(place.source, kind, self._history.is_answered(place.part))
        except Unreadable as error:
            if not takes_a_note:
                raise InvalidRequest(f"The {kind.value} in {name} {error}.", param=param) from None
            log.warning("A note takes the place of the %s in %s, which %s.", kind.value, name, error)
            cause = str(error).partition(". ")[0]  # the rest is advice for the caller
            return place.part, self._note(kind, f"see: it {cause}")
        return place.path, place.form(loaded)

    def _would_be_ignored(self, place: Place) -> bool:
        if not self._backend.normalised or self._route not in ENGINE_ROUTES:
            return False
        if place.path[0] in places.OTHER_SERVERS_FIELDS:
            return True
        return "images" in place.path and self._route != CHAT

    def _note(self, kind: Kind, ending: str) -> dict[str, str]:
        """A text part that tells the model what is missing."""
        text = f"[{kind.with_article.capitalize()} was here, which you cannot {ending}.]"
        return {"type": "input_text" if self._route == RESPONSES else "text", "text": text}

    def _can_read(self, kind: Kind) -> bool:
        if self._reads is None:
            return True
        return bool(self._reads) if kind is Kind.ANY else _PART_TYPES[kind] in self._reads

    # Pictures that are within a prompt's text, or beside it

    async def _prompt_fields(self, markdown_field: str | None, engine_reads_markdown: bool) -> dict[str, Any]:
        """The fields that replace the body's prompt, if it has pictures."""
        if self._route == COMPLETIONS and self._backend.normalised and self._body.get("images"):
            return await self._with_images(self._body.pop("images"))
        if not (engine_reads_markdown or markdown_field):
            return {}
        field = "inputs" if "inputs" in self._body else "prompt"
        prompt = self._body.get(field)
        name = markdown_field or field
        if engine_reads_markdown and isinstance(prompt, list) and all(isinstance(one, str) for one in prompt):
            restated = [await self._with_markdown(one, name) for one in prompt]
            return {field: [fields["prompt"] for fields in restated]}
        if not isinstance(prompt, str):
            return {}
        fields = await self._with_markdown(prompt, name)
        return {field: fields.pop("prompt"), **fields}

    async def _with_images(self, images: Any) -> dict[str, Any]:
        prompt = self._body.get("prompt")
        sources = images if isinstance(images, list) else [images]
        if not all(isinstance(text, str) for text in (prompt, *sources)):
            message = "`images` must be a list of base64 texts or of URLs, beside one `prompt` that is text."
            raise InvalidRequest(message, param="images")
        return await self._prompt_of(restating.around_images(str(prompt), len(sources)), sources, "images")

    async def _with_markdown(self, prompt: str, name: str) -> dict[str, Any]:
        texts, sources = prompts.split_markdown(prompt)
        has_inline_picture = any(source[:5].lower() == "data:" for source in sources)
        if not self._can_read(Kind.PICTURE) and not has_inline_picture:
            return {"prompt": prompt}  # as on TGI, a URL is only text to a model that reads no pictures
        if not sources and not self._backend.reads_markdown_pictures:
            return {"prompt": prompt}
        return await self._prompt_of(texts, sources, name)

    async def _prompt_of(self, texts: list[str], sources: list[str], param: str) -> dict[str, Any]:
        if not self._can_read(Kind.PICTURE):
            raise _model_cannot_read(f"`{param}`", Kind.PICTURE, param)
        if self._backend.reads_markdown_pictures:
            texts = restating.without_markdown(texts)
        pictures: list[Media] = []
        for number, source in enumerate(sources, 1):
            try:
                pictures.append(await self._loader.load(source, Kind.PICTURE, is_answered=False))
            except Unreadable as error:
                raise InvalidRequest(f"Picture {number} in `{param}` {error}.", param=param) from None
        return restating.prompt_fields(self._backend, texts, pictures, param)


def _model_cannot_read(name: str, kind: Kind, param: str) -> Unsupported:
    return Unsupported(f"{name} holds {kind.with_article}, which this model cannot read.", param=param)


def _copied(value: Any) -> Any:
    """A deep copy of JSON. The lists and objects in a request are the caller's, and must not change."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value
