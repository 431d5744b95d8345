"""From a URL or base64 to what the engine gets, within a job's limits, and without repeating work."""

import asyncio
import contextlib
import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

from engine.pipeline.pictures import fetching, media
from engine.pipeline.pictures.media import Kind, Media, Unreadable
from engine.pipeline.pictures.memory import Cache, Lease, Outcome
from utils import aio

MAX_URLS = 256
MAX_ADDED_BYTES = 100_000_000  # llama.cpp takes no larger body
URL_TIMEOUT_S = 20.0
ALL_URLS_TIMEOUT_S = 60.0

_URL_KEPT_S = 600
_DEAD_URL_KEPT_S = 60
_USUAL_TYPES = {Kind.AUDIO: "audio/wav", Kind.VIDEO: "video/mp4", Kind.ANY: "audio/wav"}
_FORMATS = "JPEG, PNG, WebP, AVIF, GIF, BMP or TIFF"

# A decoded picture is far larger than its file, so the number of threads is the bound on that memory.
_decoders = ThreadPoolExecutor(2, thread_name_prefix="pictures")
_cache = Cache(max_bytes=128_000_000)


class Loader:
    """Belongs to one job. `lease` is charged with what the results add to that job's size."""

    def __init__(self, hosts: fetching.Hosts, lease: Lease) -> None:
        self._hosts = hosts
        self._lease = lease
        self._urls = 0
        self._urls_deadline = time.monotonic() + ALL_URLS_TIMEOUT_S

    async def load(self, source: str, kind: Kind, is_answered: bool) -> Media:
        """Raises Unreadable. `is_answered` says that the model has had this source in an earlier request."""
        if media.is_url(source):
            outcome = await self._from_url(source, kind, is_answered)
        else:
            outcome = await _inline(source, kind)
        if outcome.failure:
            raise Unreadable(outcome.failure)
        loaded = outcome.media
        if loaded is None:  # it is a data: URL that needs no change
            loaded = Media(media.declared_type(source), source.partition(",")[2])
        added = max(len(loaded.base64) - len(source), 0)
        if self._lease.held + added > MAX_ADDED_BYTES:
            raise Unreadable(f"is past the {MAX_ADDED_BYTES // 10**6} MB that a job's pictures may add to it")
        self._lease.take(added)
        return loaded

    async def _from_url(self, url: str, kind: Kind, is_answered: bool) -> Outcome:
        """A new turn's URL is always fetched, since what it shows may have changed."""
        self._urls += 1
        if self._urls > MAX_URLS:
            raise Unreadable(f"is past the {MAX_URLS} URLs that a job may hold")
        key = await asyncio.to_thread(_key, url, kind, self._hosts)
        known = _cache.get(key) if is_answered else None
        if known:
            return known
        seconds = min(URL_TIMEOUT_S, self._urls_deadline - time.monotonic())
        if seconds <= 0:
            raise Unreadable(f"was not fetched in the {ALL_URLS_TIMEOUT_S:g} s that a job's URLs may take")
        try:
            outcome = Outcome(await self._fetched(url, kind, seconds))
            _cache.put(key, outcome, _URL_KEPT_S)
        except Unreadable as error:
            outcome = Outcome(failure=str(error))
            if is_answered:
                _cache.put(key, outcome, _DEAD_URL_KEPT_S)
        return outcome

    async def _fetched(self, url: str, kind: Kind, seconds: float) -> Media:
        too_slow = Unreadable(f"is a URL that took more than {seconds:.2g} s")
        with contextlib.closing(Lease()) as lease:
            download = await aio.within(
                seconds, fetching.fetch(url, self._hosts, lease.take), lambda: too_slow
            )
            return await asyncio.wrap_future(_decoders.submit(_prepared, *download, kind))


async def _inline(source: str, kind: Kind) -> Outcome:
    key = await asyncio.to_thread(_key, source, kind)
    outcome = _cache.get(key)
    if outcome is None:
        outcome = await asyncio.wrap_future(_decoders.submit(_inline_outcome, source, kind))
        _cache.put(key, outcome)
    return outcome


def _key(source: str, *circumstances: object) -> bytes:
    digest = hashlib.sha256(repr(circumstances).encode())
    digest.update(source.encode(errors="surrogatepass"))
    return digest.digest()


def _inline_outcome(source: str, kind: Kind) -> Outcome:
    try:
        prepared = _prepared(media.decoded(source), media.declared_type(source), kind)
    except Unreadable as error:
        return Outcome(failure=str(error))
    return Outcome() if prepared.url == source else Outcome(prepared)


def _prepared(data: bytes, declared_type: str, kind: Kind) -> Media:
    """A picture's format is read from its bytes, whatever type was declared."""
    if not data:
        raise Unreadable("is empty")
    if kind in (Kind.AUDIO, Kind.VIDEO):
        return _audio_or_video(data, declared_type, kind)
    file_format = media.picture_format(data)
    if file_format:
        from engine.pipeline.pictures import rendering

        return rendering.as_shown(data, file_format)
    name = media.unreadable_format(data)
    if name:
        raise Unreadable(f"is {name}, which Stoker cannot read. Send {_FORMATS}")
    if kind is Kind.ANY:
        return _audio_or_video(data, declared_type, kind)
    raise Unreadable(f"is not a picture in {_FORMATS}")


def _audio_or_video(data: bytes, declared_type: str, kind: Kind) -> Media:
    if media.is_playlist(data):
        raise Unreadable("is a playlist. Send the audio or the video itself")
    is_plausible = declared_type.startswith(("audio/", "video/"))
    return Media.of(declared_type if is_plausible else _USUAL_TYPES[kind], data)
