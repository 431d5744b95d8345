"""Whether a file of text holds JSON, a table or a prompt on each line, and its values as that."""

import re
from collections.abc import Iterator
from typing import IO, Literal

from stoker.clients.errors import ClientError
from stoker.clients.inputs.cells import plain_name
from stoker.clients.inputs.headers import (
    Header,
    best_header,
    check_header,
    likely_header,
    no_column,
    top_lines,
)
from stoker.clients.inputs.json_rows import count_json, parse, read_json
from stoker.clients.inputs.lines import Values, read_text
from stoker.clients.inputs.rows import Reading
from stoker.clients.inputs.tables import Notice, count_rows, read_table

Format = Literal["json", "csv", "text"]

_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
}


class TextFile:
    def __init__(
        self, text: IO[str], name: str, suffix: str, reading: Reading, notice: Notice, as_released: bool
    ) -> None:
        self._text, self._name, self._suffix = text, name, suffix
        self._reading, self._notice, self._as_released = reading, notice, as_released

    def form(self) -> Format:
        """By the extension. Where that leaves a doubt, by the first lines, and the guess is announced."""
        if known := _SUFFIXES.get(self._suffix):
            return known
        try:
            head, header = self._rewound().read(4096).lstrip(), self._header()
        except UnicodeError:
            return "text"  # reading the rows reports it
        first = head.partition("\n")[0]
        if re.match(r'\{\s*"[^"\n]*"\s*:|\[\s*\{|\[\s*\n\s*"', head) or (
            first[:2] == '["' and isinstance(parse(first), list)
        ):
            self._notice("it is read as JSON; --format text takes each line for a prompt")
            return "json"
        template = self._reading.template
        if self._reading.column or (template and {*map(plain_name, template.fields)} != {"prompt"}):
            return "csv"
        if not (header and self._is_first_and_plain(header, first)):
            return "text"
        # Excel's "Unicode Text" is a table with tabs in a .txt file.
        if self._suffix == ".txt" and not self._as_released and header.separator != "\t":
            self._notice("its first line looks like a header, but is taken for a prompt; see --format csv")
            return "text"
        self._notice("it is read as a table with a header; --format text takes each line for a prompt")
        return "csv"

    def values(self, form: Format) -> Values:
        if form != "csv":
            return (read_json if form == "json" else read_text)(self._rewound())
        top = self._top_lines()
        if header := self._header():
            if not self._as_released:
                check_header(header, top, self._reading, self._name)
            return read_table(self._rewound(), header, self._notice)
        likely = likely_header(top)
        if not likely and next(read_text(self._rewound()), None) is None:
            return iter(())
        advice = "" if self._reading.template else " With no header, pass --format text."
        raise ClientError(
            no_column(self._name, likely or Header(0, "", ["no header"]), self._reading) + advice
        )

    def each_row(self, form: Format) -> Iterator[object]:
        """For counting: quicker than `values`, and may leave out bad rows."""
        if form != "csv":
            return (count_json if form == "json" else read_text)(self._rewound())
        header = self._header()
        return count_rows(self._rewound(), header) if header else iter(())

    def _rewound(self) -> IO[str]:
        self._text.seek(0)
        return self._text

    def _header(self) -> Header | None:
        return best_header(self._top_lines(), self._reading.wanted, as_released=self._as_released)

    def _top_lines(self) -> list[Header]:
        prefers_tabs = self._suffix in (".tsv", ".tab") and not self._as_released
        separators = "\t,;|" if prefers_tabs else ",\t;|"
        return top_lines(self._rewound(), separators, as_released=self._as_released)

    def _named_in(self, header: Header) -> str:
        """The wanted column by which the header was found."""
        return next(name for name in map(plain_name, self._reading.wanted) if name in header.names)

    def _is_first_and_plain(self, header: Header, first: str) -> bool:
        named = re.escape(self._named_in(header))
        is_first = re.search(rf'(?i)(^|[,;|\t]) *"?{named}"? *($|[,;|\t])', first)
        return bool(is_first) and all(len(name) <= 30 and name.count("_") < 3 for name in header.names)
