"""What an answer or a call must meet: as the caller gave it, and as the engine gets it."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from engine.backends.common import loosening
from engine.backends.common.constraints import narrowing
from engine.backends.common.constraints.narrowing import Narrowed
from engine.backends.common.constraints.validation import Checker
from utils.errors import InvalidRequest

_CHECK_LIMIT_S = 2


class Form(NamedTuple):
    """The JSON that the model writes in one pass."""

    narrowed: Narrowed
    param: str
    fault: Callable[[Any], str | None]  # mends the finished value, and says what it still breaks


@dataclasses.dataclass
class Rule:
    """The schema of the answer, or of one tool."""

    schema: Any
    param: str
    subject: str = ""  # how an error names it
    prefix: str = "d"  # of its definitions, which thus stay apart from those of other tools
    is_strict: bool = True  # if not, what cannot be enforced is passed over
    _narrowed: Narrowed | None = None

    def narrowed(self) -> Narrowed:
        """Raises InvalidRequest, naming the keyword and its place."""
        if self._narrowed is None:
            try:
                self._narrowed = self._narrow(self.schema)
            except InvalidRequest:
                if self.is_strict:
                    raise
                self._narrowed = self._narrow(loosening.loosened(self.schema, self.param))
        return self._narrowed

    def _narrow(self, schema: Any) -> Narrowed:
        return narrowing.narrowed(schema, self.param, self.subject, self.prefix, self.is_strict)

    def is_met_by(self, text: str) -> bool:
        """For what the model wrote freely. Whatever cannot be shown to fit does not."""
        try:
            checker = Checker(self.schema, _CHECK_LIMIT_S, checks_formats=self.is_strict)
            return not checker.fault(json.loads(text))
        except Exception:  # the library has no one error for a schema that it cannot apply
            return False

    def fault(self, value: Any) -> str | None:
        """For what the model wrote under the narrowed schema."""
        mends = self.narrowed().needs_mending
        try:
            if mends:
                Checker(self.schema, _CHECK_LIMIT_S, mends=True).visit(value)
            return Checker(self.schema, _CHECK_LIMIT_S).fault(value) if self.is_strict else None
        except Exception:  # the grammar has held the value to everything but what is mended
            return "a limit on an array, which took too long to check" if mends and self.is_strict else None

    def form(self) -> Form:
        return Form(self.narrowed(), self.param, self.fault)


def one_call(rules: dict[str, Rule]) -> Form:
    """A call to any one of these tools, as an object with `name` and `arguments`."""
    root = {"anyOf": [_call(name, rule.narrowed().root) for name, rule in rules.items()]}
    return Form(_joined(root, rules), "tools", lambda call: rules[call["name"]].fault(call["arguments"]))


def these_calls(calls: list[tuple[str, Any]], rules: dict[str, Rule]) -> Form:
    """A list of calls, each given as a name and its arguments. The model writes those that are None."""
    items = [
        _call(name, rules[name].narrowed().root if arguments is None else {"const": arguments})
        for name, arguments in calls
    ]
    written = {name: rules[name] for name, arguments in calls if arguments is None}

    def fault(made: list[dict[str, Any]]) -> str | None:
        faults = [written[call["name"]].fault(call["arguments"]) for call in made if call["name"] in written]
        return next(filter(None, faults), None)

    return Form(_joined({"type": "array", "prefixItems": items}, written), "tools", fault)


def _call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    parts = {"name": {"const": name}, "arguments": arguments}
    return {"type": "object", "properties": parts, "required": list(parts), "additionalProperties": False}


def _joined(root: dict[str, Any], rules: dict[str, Rule]) -> Narrowed:
    parts = [rule.narrowed() for rule in rules.values()]
    return Narrowed(
        root,
        {name: schema for part in parts for name, schema in part.defs.items()},
        any(part.needs_mending for part in parts),
        any(part.quotes_numbers for part in parts),
    )
