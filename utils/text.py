"""Bytes as text: a file as its editor saved it, or Unicode that must not be misread."""

import json

from utils.errors import InvalidRequest


def decode(raw: bytes, name: str) -> str:
    """The text of a file in any common encoding. `name` is for the error."""
    import chardet  # with its models it takes 0.1 s and 25 MB, which a worker that reads no file is spared

    encoding = chardet.detect(
        raw, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(raw) + 1, compat_names=False
    )["encoding"]
    if encoding is None:
        raise InvalidRequest(f"{name} does not look like text: save the file as UTF-8.")
    return _decode_as(encoding, raw, name)


def decode_unicode(raw: bytes, name: str) -> str:
    """UTF-8, UTF-16 or UTF-32 only: no code page is guessed for a program's output, a setting or a key."""
    return _decode_as(json.detect_encoding(raw), raw, name)


def _decode_as(encoding: str, raw: bytes, name: str) -> str:
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"{name}, line {line}, is not UTF-8 text: encode it as UTF-8.") from None
