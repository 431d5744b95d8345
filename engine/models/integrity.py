"""Notices that a cached file has changed, without reading it on an ordinary start.

A file's record holds its digest, and the size and times that it had when it was last hashed. It is hashed
again only if those differ. The records are a stored format: see docs/models.md.
"""

import contextlib
import enum
import hashlib
import logging
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from engine.models import store
from engine.models.progress import size

log = logging.getLogger("stoker.models")

ROOT_DISK = Path("/")

_BLOCK_BYTES = 4 << 20
_GIT_DIGEST_LENGTH = 40
_SLOW_TO_HASH_BYTES = 100_000_000

_audited: ContextVar[set[Path] | None] = ContextVar("audited", default=None)
# A start searches for the same weights several times, and some of those searches write no record.
_digests: dict[tuple[Path, "Stamp", bool], str] = {}


class Verdict(enum.Enum):
    INTACT = enum.auto()
    DAMAGED = enum.auto()
    UNCONFIRMED = enum.auto()  # unchanged since it was first seen, but never compared with its origin
    UNRECORDED = enum.auto()


@dataclass(frozen=True)
class Stamp:
    size: int
    mtime_ns: int
    ctime_ns: int  # every write changes it, and no program can set it back

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class Record:
    digest: str  # of the right content
    confirmed: bool  # the digest comes from the file's origin
    intact: bool  # the file had that digest when it had this stamp
    stamp: Stamp
    inode: int

    @property
    def verdict(self) -> Verdict:
        if not self.intact:
            return Verdict.DAMAGED
        return Verdict.INTACT if self.confirmed else Verdict.UNCONFIRMED


@contextlib.contextmanager
def audit() -> Iterator[set[Path]]:
    """Within this, every file is hashed whatever its times say. Yields the set of files that were checked."""
    files: set[Path] = set()
    token = _audited.set(files)
    _digests.clear()
    try:
        yield files
    finally:
        _audited.reset(token)


def note_audited(path: Path) -> None:
    """Add a file to those that the running audit has checked, if one is running."""
    audited = _audited.get()
    if audited is not None:
        audited.add(path)


def is_auditing() -> bool:
    return _audited.get() is not None


@dataclass(frozen=True)
class Verifier:
    """Judges files, and keeps its records in `cache`. Its methods raise OSError for an unreadable file."""

    cache: Path
    volume: Path | None = None  # a cache that is only read
    may_write: bool = True

    def check(self, path: Path, digest: str | None = None, *, untouched: bool = False) -> Verdict:
        """Judge a file by its times if they settle it, and else by its hash.

        For a file that has no record, the caller may know its right `digest`, or that it is `untouched`
        since it was downloaded.
        """
        note_audited(path)
        own = read_record(self.cache, path)
        home = self.read_only_home(path)
        shipped = read_record(home, path) if home else None
        if not is_auditing():
            if own and own.stamp == Stamp.of(path):
                return own.verdict
            if home and shipped:
                if _is_as_shipped(path, shipped, record_path(home, path)):
                    return shipped.verdict
            elif own and _came_in_an_image(path, own):
                return self._save(path, replace(own, stamp=Stamp.of(path), inode=path.stat().st_ino))
            elif untouched:
                return Verdict.INTACT
        if digest:
            return self.compare(path, digest)
        record = shipped or own
        if record:
            return self.compare(path, record.digest, confirmed=record.confirmed)
        return Verdict.UNRECORDED

    def read_only_home(self, path: Path) -> Path | None:
        """The cache that holds `path`, if no new record can be written there."""
        if path.is_relative_to(self.cache):
            return None if os.access(self.cache, os.W_OK) else self.cache
        return next((root for root in (store.BAKED, self.volume) if root and path.is_relative_to(root)), None)

    def compare(self, path: Path, digest: str, *, confirmed: bool = True) -> Verdict:
        """Hash the file, and record the outcome."""
        stamp = Stamp.of(path)
        intact = has_digest(path, digest)
        return self._save(path, Record(digest, confirmed, intact, stamp, path.stat().st_ino))

    def adopt(self, path: Path) -> Verdict:
        """Record a file whose right digest is not known now, so that later changes are noticed."""
        return self.compare(path, digest_of(path), confirmed=False)

    def vouch(self, path: Path, digest: str, *, confirmed: bool = True) -> None:
        """Record a file that the caller has just written and hashed."""
        self._save(path, Record(digest, confirmed, True, Stamp.of(path), path.stat().st_ino))

    def _save(self, path: Path, record: Record) -> Verdict:
        if self.may_write:
            # With no record, the next start only has to hash the file again.
            with contextlib.suppress(OSError):
                store.write_json(record_path(self.cache, path), asdict(record))
        return record.verdict


def record_path(cache: Path, path: Path) -> Path:
    """A cache's own files are known by their relative path, so that their records move with them."""
    name = path.relative_to(cache) if path.is_relative_to(cache) else path
    return cache / "verified" / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.json"


def read_record(cache: Path, path: Path) -> Record | None:
    fields = store.read_json(record_path(cache, path))
    try:
        record = Record(**{**fields, "stamp": Stamp(**fields["stamp"])})
    except (KeyError, TypeError):
        return None
    return record if isinstance(record.digest, str) else None


def has_digest(path: Path, digest: str) -> bool:
    return digest_of(path, as_git=len(digest) == _GIT_DIGEST_LENGTH) == digest


def digest_of(path: Path, *, as_git: bool = False) -> str:
    """The SHA-256 of a file; or its id in Git, by which the Hub knows small files."""
    stamp = Stamp.of(path)
    if (path, stamp, as_git) not in _digests:
        if stamp.size >= _SLOW_TO_HASH_BYTES:
            log.info("Verifying %s: %s", path, size(stamp.size))
        digest = hashlib.sha1(b"blob %d\0" % stamp.size) if as_git else hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
        _digests[path, stamp, as_git] = digest.hexdigest()
    return _digests[path, stamp, as_git]


def _is_as_shipped(path: Path, record: Record, record_file: Path) -> bool:
    """Whether a file in an image or on object storage is unchanged since its record was written.

    Each machine sees other inodes and times there, so the file only has to be no newer than its record.
    """
    status = path.stat()
    is_same_file = (status.st_ino, status.st_mtime_ns) == (record.inode, record.stamp.mtime_ns)
    if is_same_file:
        return Stamp.of(path) == record.stamp
    return status.st_size == record.stamp.size and status.st_mtime_ns <= record_file.stat().st_mtime_ns


def _came_in_an_image(path: Path, record: Record) -> bool:
    """Whether a file differs from its record only as unpacking an image's layer makes it differ.

    That gives it a new inode, and cuts its time to whole seconds.
    """
    status = path.stat()
    whole_seconds_ns = record.stamp.mtime_ns // 10**9 * 10**9
    is_as_packed = (status.st_size, status.st_mtime_ns) == (record.stamp.size, whole_seconds_ns)
    is_on_root_disk = path.parent.stat().st_dev == ROOT_DISK.stat().st_dev
    return is_as_packed and is_on_root_disk and status.st_ino != record.inode
