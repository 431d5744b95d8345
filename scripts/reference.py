"""`make docs`: writes the settings and command reference from the code."""

import inspect
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
from pydantic.fields import FieldInfo

from stoker.all_settings import GROUPS
from stoker.cli import main as cli

DOCS = Path(__file__).resolve().parents[1] / "docs"
NOTICE = "<!-- Written by `make docs` from the code. Edit the code, not this page. -->"
WIDTH = 120

Option = tuple[str, str]  # its flags, and its help

COMMANDS_INTRO = "`stoker COMMAND --help` adds examples. Several commands [share options](#shared-options)."

SETTINGS_INTRO = """\
Settings come from environment variables, then from `.env` and [`stoker.toml`](projects.md#stokertoml) in the
working directory. `stoker check` shows what they resolve to. Other workers' variables are in
[moving in](moving-in.md).

- Blank, `None` and `null` mean unset. Spaces and one pair of quotes around the whole value are dropped.
- Booleans take `true`/`false`, `1`/`0`, `yes`/`no` and `on`/`off`, in any letter case.
  One with no default is off.
- A name with an underscore may have any letter case. If it is also set in upper case, that one wins.
- Lists are separated by commas, semicolons or line breaks.
- A wrong value stops the start with one line that names the variable and what it accepts. So does `***`,
  which Stoker prints in place of a secret.
- `.env` may be UTF-8 or UTF-16, with any line ending and names in any letter case. Values are literal: a
  backslash escapes nothing, and `${NAME}` is not expanded. Quotes around a value may span lines. Outside
  quotes, a `#` after a space starts a comment."""


def _default(field: FieldInfo) -> str:
    extra: Any = field.json_schema_extra or {}
    value = field.default
    if "default" in extra:
        return str(extra["default"])
    if isinstance(value, bool):
        return "on" if value else ""
    if isinstance(value, tuple):
        value = ",".join(map(str, value))
    return "" if value in (None, "") else f"`{value}`"


def settings_page() -> str:
    lines = ["# Settings", "", NOTICE, "", SETTINGS_INTRO]
    for group in GROUPS:
        title = (group.__doc__ or group.__name__).splitlines()[0].rstrip(".")
        lines += ["", f"## {title}", ""]
        for name, field in group.model_fields.items():
            default = _default(field)
            meaning = f"{field.description} Default: {default}." if default else str(field.description)
            lines += _option_lines([(name.upper(), meaning)])
    return "\n".join(lines) + "\n"


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text, WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )


def _option_lines(options: Iterable[Option]) -> list[str]:
    return [line for flags, meaning in options for line in _wrapped(f"- `{flags}`: {meaning}", "  ")]


def _options(context: click.Context) -> list[Option]:
    options = (param for param in context.command.params if isinstance(param, click.Option))
    records = (option.get_help_record(context) for option in options)
    return [(record[0], " ".join(record[1].split())) for record in records if record]


def _description(context: click.Context) -> str:
    """The usage and the help's prose. Click marks a paragraph of examples with a backspace."""
    usage = " ".join([context.command_path, *context.command.collect_usage_pieces(context)])
    paragraphs = inspect.cleandoc(context.command.help or "").split("\n\n")
    return " ".join([f"`{usage}`:", *(" ".join(text.split()) for text in paragraphs if "\b" not in text)])


def commands_page() -> str:
    root = click.Context(cli, info_name="stoker", **cli.context_settings)
    contexts = {}
    for name in cli.list_commands(root):
        command = cli.get_command(root, name)
        assert command
        contexts[name] = click.Context(command, root, info_name=name)
    options = {name: _options(context) for name, context in contexts.items()}

    # An option that several commands take is listed once, under all of their names.
    shared: dict[tuple[str, ...], list[Option]] = {}
    for option in dict.fromkeys(option for own in options.values() for option in own):
        takers = tuple(name for name in options if option in options[name])
        shared.setdefault(takers, []).append(option)

    lines = ["# Commands", "", NOTICE, "", COMMANDS_INTRO]
    for name, context in contexts.items():
        lines += ["", f"## `stoker {name}`", "", *_wrapped(_description(context))]
        own = shared.pop((name,), None)
        if own:
            lines += ["", *_option_lines(own)]
    lines += ["", "## Shared options"]
    for takers, common in shared.items():
        *others, last = (f"`{name}`" for name in takers)
        lines += ["", f"{', '.join(others)} and {last} also take:", "", *_option_lines(common)]
    return "\n".join(lines) + "\n"


def pages() -> dict[Path, str]:
    return {DOCS / "settings.md": settings_page(), DOCS / "commands.md": commands_page()}


if __name__ == "__main__":
    for path, content in pages().items():
        path.write_text(content, encoding="utf-8")
