"""From a link or base64 to what the engine gets, within a job's limits, and without repeating work."""

import asyncio
import contextlib
import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

from engine.pipeline.pictures import fetching, media
from engine.pipeline.pictures.media import Kind, Media, Unreadable
from engine.pipeline.pictures.memory import Cache, Lease, Outcome
from utils import aio

MAX_LINKS = 256
MAX_ADDED_BYTES = 100_000_000  # llama.cpp takes no larger body
LINK_TIMEOUT_S = 20.0
ALL_LINKS_TIMEOUT_S = 60.0

_LINK_KEPT_S = 600
_DEAD_LINK_KEPT_S = 60
_USUAL_TYPES = {Kind.RECORDING: "audio/wav", Kind.VIDEO: "video/mp4", Kind.ANY: "audio/wav"}
_FORMATS = "JPEG, PNG, WebP, AVIF, GIF, BMP or TIFF"

# A decoded picture is far larger than its file, so the number of threads is the bound on that memory.
_decoders = ThreadPoolExecutor(2, thread_name_prefix="pictures")
_cache = Cache(max_bytes=128_000_000)


class Loader:
    """Belongs to one job. `lease` is charged with what the results add to that job's size."""

    def __init__(self, hosts: fetching.Hosts, lease: Lease) -> None:
        self._hosts = hosts
        self._lease = lease
        self._links = 0
        self._links_deadline = time.monotonic() + ALL_LINKS_TIMEOUT_S

    async def load(self, source: str, kind: Kind, is_answered: bool) -> Media:
        """Raises Unreadable. `is_answered` says that the model has had this source in an earlier request."""
        if media.is_link(source):
            outcome = await self._linked(source, kind, is_answered)
        else:
            outcome = await _inline(source, kind)
        if outcome.failure:
            raise Unreadable(outcome.failure)
        loaded = outcome.media or Media(media.declared_type(source), source.partition(",")[2])
        added = max(len(loaded.base64) - len(source), 0)
        if self._lease.held + added > MAX_ADDED_BYTES:
            raise Unreadable(f"is past the {MAX_ADDED_BYTES // 10**6} MB that a job's pictures may add to it")
        self._lease.take(added)
        return loaded

    async def _linked(self, link: str, kind: Kind, is_answered: bool) -> Outcome:
        """A new turn's link is always fetched, since what it shows may have changed."""
        self._links += 1
        if self._links > MAX_LINKS:
            raise Unreadable(f"is past the {MAX_LINKS} links that a job may hold")
        key = await asyncio.to_thread(_key, link, kind, self._hosts)
        if is_answered and (known := _cache.get(key)):
            return known
        seconds = min(LINK_TIMEOUT_S, self._links_deadline - time.monotonic())
        if seconds <= 0:
            raise Unreadable(f"was not fetched in the {ALL_LINKS_TIMEOUT_S:g} s that a job's links may take")
        try:
            outcome = Outcome(await self._fetched(link, kind, seconds))
            _cache.put(key, outcome, _LINK_KEPT_S)
        except Unreadable as error:
            outcome = Outcome(failure=str(error))
            if is_answered:
                _cache.put(key, outcome, _DEAD_LINK_KEPT_S)
        return outcome

    async def _fetched(self, link: str, kind: Kind, seconds: float) -> Media:
        too_slow = Unreadable(f"is a link that took more than {seconds:.2g} s")
        with contextlib.closing(Lease()) as lease:
            download = await aio.within(
                seconds, fetching.fetch(link, self._hosts, lease.take), lambda: too_slow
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
    if kind in (Kind.RECORDING, Kind.VIDEO):
        return _for_a_player(data, declared_type, kind)
    if file_format := media.picture_format(data):
        from engine.pipeline.pictures import rendering

        return rendering.as_shown(data, file_format)
    if name := media.unreadable_format(data):
        raise Unreadable(f"is {name}, which Stoker cannot read. Send {_FORMATS}")
    if kind is Kind.ANY:
        return _for_a_player(data, declared_type, kind)
    raise Unreadable(f"is not a picture in {_FORMATS}")


def _for_a_player(data: bytes, declared_type: str, kind: Kind) -> Media:
    if media.is_playlist(data):
        raise Unreadable("is a playlist. Send the recording or the video itself")
    is_plausible = declared_type.startswith(("audio/", "video/"))
    return Media.of(declared_type if is_plausible else _USUAL_TYPES[kind], data)
