"""How a file's text is encoded."""

import io
from pathlib import Path
from typing import IO

from stoker.clients.client import log
from stoker.clients.errors import ClientError
from stoker.clients.inputs.lines import STRAY_MARKS

SAMPLE_BYTES = 10_000_000
MAX_SMALL_BYTES = 1_000_000

# Files that people pass by mistake, by their first bytes.
_OTHER_KINDS = {
    b"PK\x03\x04": "a spreadsheet or zip archive: save it as plain text",
    b"\xd0\xcf\x11\xe0": "an older or protected spreadsheet: save it as CSV or XLSX",
    b"\x1f\x8b": "compressed: unpack it first",
    b"%PDF-": "a PDF: save it as text",
    b"{\\rtf": "rich text: save it as plain text",
}


def detect(file: IO[bytes], name: str, remedy: str) -> str:
    """The name of the codec, by the file's first SAMPLE_BYTES. One that is not Unicode is announced."""
    import chardet

    file.seek(0)
    sample = file.read(SAMPLE_BYTES)
    for start, kind in _OTHER_KINDS.items():
        if sample.startswith(start):
            raise ClientError(f"{name} is {kind}.")
    encoding = chardet.detect(
        sample, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=SAMPLE_BYTES, compat_names=False
    )["encoding"]
    if encoding is None:
        raise ClientError(f"{name} does not look like text: if it is, {remedy}.")
    if encoding == "ascii":  # the file may go on past the sample
        return "utf-8"
    if not encoding.startswith("utf"):
        log.warning("%s is not UTF-8, and is read as %s. If that is wrong, %s.", name, encoding, remedy)
    return encoding


def read_small(path: Path, flag: str) -> str:
    """The text of a file that `flag` names, such as a template."""
    try:
        with path.open("rb") as file:
            content = io.BytesIO(file.read(MAX_SMALL_BYTES + 1))
        if len(content.getvalue()) > MAX_SMALL_BYTES:
            raise ClientError(f"{path} ({flag}) is larger than the limit of {MAX_SMALL_BYTES:,} bytes.")
        encoding = detect(content, str(path), "save it as UTF-8")
        content.seek(0)
        return io.TextIOWrapper(content, encoding).read().strip(STRAY_MARKS)
    except OSError as error:
        raise ClientError(f"Cannot read {path} ({flag}): {error.strerror}.") from None
    except UnicodeError:
        raise ClientError(f"{path} ({flag}) holds bytes that are not text: save it as UTF-8.") from None
