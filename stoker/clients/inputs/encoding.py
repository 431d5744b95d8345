"""How a file's text is encoded."""

import io
import itertools
from pathlib import Path
from typing import IO

from stoker.clients.client import log
from stoker.clients.errors import ClientError
from stoker.clients.inputs.lines import STRAY_MARKS

MAX_SMALL_BYTES = 1_000_000

# Together a little more than the 200 kB that chardet examines.
_BLOCK_BYTES = 512
_SAMPLE_BLOCKS = 400

# Files that people pass by mistake, by their first bytes.
_OTHER_KINDS = {
    b"PK\x03\x04": "a spreadsheet or zip archive: save it as plain text",
    b"\xd0\xcf\x11\xe0": "an older or protected spreadsheet: save it as CSV or XLSX",
    b"\x1f\x8b": "compressed: unpack it first",
    b"%PDF-": "a PDF: save it as text",
    b"{\\rtf": "rich text: save it as plain text",
}


def detect(file: IO[bytes], name: str, remedy: str) -> str:
    """The name of the file's codec. One that is not Unicode is announced."""
    import chardet

    sample = _sample(file)
    for start, kind in _OTHER_KINDS.items():
        if sample.startswith(start):
            raise ClientError(f"{name} is {kind}.")
    found = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, compat_names=False)
    encoding = found["encoding"]
    if encoding is None:
        raise ClientError(f"{name} does not look like text: if it is, {remedy}.")
    if encoding.startswith(("utf", "ascii")):
        return encoding
    if _is_damaged_utf8(sample):
        return "utf-8-sig"
    log.warning("%s is not UTF-8, and is read as %s. If that is wrong, %s.", name, encoding, remedy)
    return encoding


def _is_damaged_utf8(sample: bytes) -> bool:
    """For one stray byte chardet guesses a code page, which would garble every row and fail none."""
    outside_ascii = [char for char in sample.decode(errors="replace") if not char.isascii()]
    return outside_ascii.count("\ufffd") < len(outside_ascii) / 2


def _sample(file: IO[bytes]) -> bytes:
    """The file's start, and its parts that are not ASCII, since the first of those may come late."""
    file.seek(0)
    blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
    sample = [next(blocks, b"")]
    for block, following in itertools.pairwise(itertools.chain(sample[:1], blocks)):
        # A block's last character may end in the following one, with a byte that looks like ASCII.
        if not (block.isascii() and following.isascii()):
            sample.append(following)
        if len(sample) == _SAMPLE_BLOCKS:
            break
    return b"".join(sample)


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
