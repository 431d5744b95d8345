"""Pictures, audio and video: their bytes, their formats, and how a job writes them."""

import base64
import binascii
import enum
import re
import urllib.parse
from typing import NamedTuple

_HTTP_URL = re.compile(r"\s*https?://", re.IGNORECASE)
_DATA_URL = re.compile(r"\s*data:([^,]{0,1000}),", re.IGNORECASE)
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+", re.ASCII)
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_HEAD_BYTES = 512

# How a file of each format begins, under Pillow's name for the format.
_READABLE = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"RIFF....WEBP",
    "AVIF": rb"....ftyp(....){0,8}avi[fs]",
    "BMP": rb"BM....\0\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "PPM": rb"P[1-6]\s",
}
_UNREADABLE = {
    "a HEIC picture": rb"....ftyp(hei|hev|mif1|msf1)",
    "a JPEG XL picture": rb"\xff\x0a|....JXL ",
    "a JPEG 2000 picture": rb"\xff\x4f\xff\x51|....jP  ",
    "a Photoshop file": rb"8BPS",
    "a PDF": rb"%PDF",
    "a web page": rb"(?i)\W*<(!doctype html|html)",
    "an SVG drawing": rb"(?i)\W*<(svg|(\?xml|!).*svg)",
}
# A player that is given one of these opens the URLs and files that it lists.
_PLAYLIST = re.compile(rb"(?i)[\s\xef\xbb\xbf]*(#EXTM3U|ffconcat|v=0\s|<\?xml|<MPD)")


class Kind(enum.Enum):
    PICTURE = "picture"
    AUDIO = "audio clip"
    VIDEO = "video"
    FILE = "file"  # given by a URL, and taken only if it is a picture
    ANY = "picture or audio clip"  # only its bytes tell which

    @property
    def with_article(self) -> str:
        return f"an {self.value}" if self is Kind.AUDIO else f"a {self.value}"


class Unreadable(Exception):
    """Its text ends a sentence that begins with the name of the picture: "is cut short"."""


class Media(NamedTuple):
    media_type: str
    base64: str

    @classmethod
    def of(cls, media_type: str, data: bytes) -> "Media":
        return cls(media_type, base64.b64encode(data).decode())

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


def is_url(source: str) -> bool:
    return bool(_HTTP_URL.match(source))


def declared_type(source: str) -> str:
    """The media type that a data: URL names, or nothing."""
    header = _DATA_URL.match(source)
    named = _MEDIA_TYPE.match(header[1].lower()) if header else None
    return named[0] if named else ""


def decoded(source: str) -> bytes:
    """The bytes in a data: URL, or in bare base64 of either alphabet, with or without padding."""
    header = _DATA_URL.match(source)
    text = source[header.end() :] if header else source
    data = text.encode(errors="replace")
    if header:
        data = urllib.parse.unquote_to_bytes(data)
        if not header[1].strip().lower().endswith("base64"):
            return data
    data = data.translate(_URL_SAFE_TO_STANDARD, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except binascii.Error:
        if header:
            raise Unreadable("is not valid base64") from None
        raise Unreadable("is neither base64, a data: URL, nor an http or https URL") from None


def picture_format(data: bytes) -> str | None:
    """Pillow's name for the format, if it is one that Stoker reads."""
    return _recognised(data, _READABLE)


def unreadable_format(data: bytes) -> str | None:
    """What to call a file that is often sent as a picture, and that Stoker does not read."""
    return _recognised(data, _UNREADABLE)


def is_playlist(data: bytes) -> bool:
    return bool(_PLAYLIST.match(data[:_HEAD_BYTES]))


def holds_picture(source: str, media_type: str) -> bool:
    """Whether a file that a job holds is a picture, by its media type or else its first bytes."""
    declared = media_type.lower()
    if declared.startswith(("image/", "text/")):
        return declared.startswith("image/")
    start = source[: 4 * _HEAD_BYTES].rpartition(",")[2]
    try:
        head = decoded("".join(start.split())[:64])
    except Unreadable:
        return False
    return picture_format(head) is not None


def _recognised(data: bytes, signatures: dict[str, bytes]) -> str | None:
    head = data[:_HEAD_BYTES]
    return next((name for name, start in signatures.items() if re.match(start, head, re.DOTALL)), None)
