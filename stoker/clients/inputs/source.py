"""An input file of any accepted form."""

import contextlib
import hashlib
import io
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from stoker.clients.client import log
from stoker.clients.errors import ClientError
from stoker.clients.inputs import encoding
from stoker.clients.inputs.json_rows import parse, read_json
from stoker.clients.inputs.lines import Values, read_text
from stoker.clients.inputs.rows import Row, make_row
from stoker.clients.inputs.tables import HEADER_WITHIN_LINES, find_header, read_table
from stoker.clients.options import Format, Options

_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
}


class InputFile:
    """A private copy of the file, so that a pipe can be read twice and an edit cannot change a run."""

    def __init__(self, path: Path, text: IO[str], digest: str, options: Options) -> None:
        self.path = path
        self.digest = digest  # SHA-256 of the file's bytes
        self._text = text
        self._column = options.column
        self._format = options.format or _SUFFIXES.get(path.suffix.lower()) or self._sniff()

    def rows(self) -> Iterator[Row]:
        """Start again from the top."""
        column = self._column if self._format == "json" else None
        try:
            for index, (line, value) in enumerate(self._values()):
                yield make_row(index, line, value, column)
        except UnicodeError as error:
            raise ClientError(f"{self.path} is damaged or in another encoding: {error}.") from None

    def _rewound(self) -> IO[str]:
        self._text.seek(0)
        return self._text

    def _values(self) -> Values:
        if self._format != "csv":
            return (read_json if self._format == "json" else read_text)(self._rewound())
        if header := find_header(self._rewound(), self._column):
            if header.names.count(header.prompt) > 1:
                raise ClientError(f"{self.path}, line {header.line}, has two `{header.prompt}` columns.")
            return read_table(self._rewound(), header)
        first = next(read_text(self._rewound()), None)
        if first is None:
            return iter(())
        raise ClientError(
            f"{self.path} has no `{self._column or 'prompt'}` column in its first {HEADER_WITHIN_LINES} "
            f"lines; it starts with {str(first[1])[:100]!r}. Name it with --column, or pass --format text."
        )

    def _sniff(self) -> Format:
        try:
            head = self._rewound().read(4096).lstrip()
            header = find_header(self._rewound(), self._column)
        except UnicodeError:
            return "text"  # reading the rows reports it
        first = head.partition("\n")[0]
        if re.match(r'\{\s*"[^"\n]*"\s*:|\[\s*\{|\[\s*\n\s*"', head) or (
            first[:2] == '["' and isinstance(parse(first), list)
        ):
            return "json"
        # Excel's "Unicode Text" is a table in a .txt file.
        starts = header and re.search(rf'(?i)(^|[,;|\t]) *"?{re.escape(header.prompt)}"? *($|[,;|\t])', first)
        plain_names = header and all(len(name) <= 30 and name.count("_") < 3 for name in header.names)
        return "csv" if self._column or (starts and plain_names) else "text"


@contextlib.contextmanager
def open_source(path: Path, options: Options) -> Iterator[InputFile]:
    digest = hashlib.sha256()
    with tempfile.TemporaryFile() as copy:
        try:
            with path.open("rb") as original:
                while block := original.read(1 << 16):
                    digest.update(block)
                    copy.write(block)
        except OSError as error:
            raise ClientError(f"Cannot read {path}: {error.strerror}.") from None
        name = options.encoding or encoding.detect(copy, str(path))
        if name == encoding.WESTERN and not options.encoding:
            log.warning("%s is not UTF-8, and is read as Windows-1252; --encoding names another.", path)
        copy.seek(0)
        with io.TextIOWrapper(copy, name, errors="surrogateescape") as text:
            yield InputFile(path, text, digest.hexdigest(), options)
