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
    wanted_name_in,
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
_JSON_START = re.compile(r'\{\s*"[^"\n]*"\s*:|\[\s*\{|\[\s*\n\s*"')


class TextFile:
    def __init__(self, text: IO[str], name: str, suffix: str, reading: Reading, notice: Notice) -> None:
        self._text = text
        self._name = name
        self._suffix = suffix
        self._reading = reading
        self._notice = notice

    def form(self) -> Format:
        """By the extension. Where that leaves a doubt, by the first lines, and the guess is announced."""
        if self._suffix in _SUFFIXES:
            return _SUFFIXES[self._suffix]
        try:
            head = self._rewound().read(4096).lstrip()
            header = self._header()
        except UnicodeError:
            return "text"  # reading the rows reports it
        first_line = head.partition("\n")[0]
        is_list_of_strings = first_line.startswith('["') and isinstance(parse(first_line), list)
        if _JSON_START.match(head) or is_list_of_strings:
            self._notice("it is read as JSON; --format text takes each line for a prompt")
            return "json"
        if self._options_name_columns():
            return "csv"
        if not (header and self._looks_like_header(header, first_line)):
            return "text"
        if not self._may_be_table(header):
            self._notice("its first line looks like a header, but is taken for a prompt; see --format csv")
            return "text"
        self._notice("it is read as a table with a header; --format text takes each line for a prompt")
        return "csv"

    def values(self, form: Format) -> Values:
        if form == "json":
            return read_json(self._rewound())
        if form == "text":
            return read_text(self._rewound())
        header = self._header()
        if header:
            self._check_header(header)
            return read_table(self._rewound(), header, self._notice)
        likely = likely_header(self._top_lines())
        if not likely and next(read_text(self._rewound()), None) is None:  # the file is empty
            return iter(())
        message = no_column(self._name, likely or Header(0, "", ["no header"]), self._reading)
        if not self._reading.template:
            message += " With no header, pass --format text."
        raise ClientError(message)

    def each_row(self, form: Format) -> Iterator[object]:
        """For counting: quicker than `values`, and may leave out bad rows."""
        if form == "json":
            return count_json(self._rewound())
        if form == "text":
            return read_text(self._rewound())
        header = self._header()
        return count_rows(self._rewound(), header) if header else iter(())

    def _rewound(self) -> IO[str]:
        self._text.seek(0)
        return self._text

    def _top_lines(self) -> list[Header]:
        separators = "\t,;|" if self._suffix in (".tsv", ".tab") else ",\t;|"
        return top_lines(self._rewound(), separators)

    def _header(self) -> Header | None:
        return best_header(self._top_lines(), self._reading.wanted)

    def _check_header(self, header: Header) -> None:
        check_header(header, self._top_lines(), self._reading, self._name)

    def _may_be_table(self, header: Header) -> bool:
        """A .txt file is a table only with tabs, which is Excel's "Unicode Text"."""
        return self._suffix != ".txt" or header.separator == "\t"

    def _options_name_columns(self) -> bool:
        """A template of only `{prompt}` suits a file with a prompt on each line too."""
        template = self._reading.template
        if template:
            return any(plain_name(name) != "prompt" for name in template.fields)
        return bool(self._reading.column)

    def _looks_like_header(self, header: Header, first_line: str) -> bool:
        """Whether the first line has the wanted column, and the header's cells are too short for prose."""
        name = re.escape(wanted_name_in(header, self._reading))
        is_in_first_line = re.search(rf'(?i)(^|[,;|\t]) *"?{name}"? *($|[,;|\t])', first_line)
        are_short = all(len(cell) <= 30 and cell.count("_") < 3 for cell in header.names)
        return bool(is_in_first_line) and are_short
