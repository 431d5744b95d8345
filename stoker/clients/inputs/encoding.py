"""Telling how a file's text is encoded."""

import codecs
import io
import re
from pathlib import Path
from typing import IO

from stoker.clients.errors import ClientError

WESTERN = "cp1252"
MAX_SMALL_BYTES = 1_000_000

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or zip archive: save it as plain text",
    b"\xd0\xcf\x11\xe0": "an older or protected spreadsheet: save it as CSV or XLSX",
    b"\x1f\x8b": "compressed: unpack it first",
    b"%PDF-": "a PDF: save it as text",
    b"{\\rtf": "rich text: save it as plain text",
}
_BAD_BYTE = re.compile("[\udc80-\udcff]")
_GOOD_LETTER = re.compile("[\x80-\ud7ff\ue000-\U0010ffff]")


def detect(file: IO[bytes], name: str) -> str:
    """UTF-8, UTF-16 or UTF-32; else Windows' Western code page, which Excel writes, if the text looks it."""
    file.seek(0)
    head = file.read(4096)
    for start, what in _NOT_TEXT.items():
        if head.startswith(start):
            raise ClientError(f"{name} is {what}.")
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) < len(head) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > len(head) / 8:
        raise ClientError(f"{name} is not a text file.")

    file.seek(0)
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    good = bad = in_runs = 0
    while chunk := file.read(1 << 16):
        if not (text := decoder.decode(chunk)).isascii():
            good += len(_GOOD_LETTER.findall(text))
            bad += len(_BAD_BYTE.findall(text))
            in_runs += sum(map(len, re.findall(rb"[\x80-\xff]{3,}", chunk)))
    if good >= bad:  # a few damaged rows are reported one by one
        return "utf-8"
    # In Western text, accented letters stand among plain ones. Other scripts give runs of high bytes.
    if in_runs > bad / 4:
        raise ClientError(f"{name} is not UTF-8: save it as UTF-8, or name its encoding with --encoding.")
    return WESTERN


def read_small(path: Path, flag: str) -> str:
    """The text of a file that `flag` names, such as a template."""
    try:
        with path.open("rb") as file:
            content = io.BytesIO(file.read(MAX_SMALL_BYTES + 1))
        if len(content.getvalue()) > MAX_SMALL_BYTES:
            raise ClientError(f"{path} ({flag}) is larger than the limit of {MAX_SMALL_BYTES:,} bytes.")
        name = detect(content, str(path))
        content.seek(0)
        return io.TextIOWrapper(content, name).read().strip("\ufeff\x1a\x00")
    except OSError as error:
        raise ClientError(f"Cannot read {path} ({flag}): {error.strerror}.") from None
    except UnicodeError:
        raise ClientError(f"{path} ({flag}) holds bytes that are not text: save it as UTF-8.") from None
