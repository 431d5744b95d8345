"""`--choices`: telling the model its labels, and holding it to them in as few tokens as possible."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from stoker.clients.answer_format import CUT_JSON, INVALID_ANSWER, response_format
from stoker.clients.errors import EMPTY_ANSWER, RequestFailed
from stoker.clients.transport import Body

T = TypeVar("T")

_SPARE_TOKENS = 4


class Labels:
    """Rewords a request that asks for a label inside an object, which is the form that every server takes.

    Results files know a request by that form, so they resume whichever form was sent.
    """

    def __init__(self, choices: list[str], in_object: dict[str, Any]) -> None:
        self._in_object = in_object
        has_commas = any("," in label for label in choices)
        listed = json.dumps(choices, ensure_ascii=False) if has_commas else ", ".join(choices)
        self._instruction = f"Answer with one of these labels: {listed}."
        self._most_tokens = max(len(label.encode()) for label in choices) + _SPARE_TOKENS
        self._forms: list[Body] = [  # the cheapest first
            {"guided_choice": choices},
            {"response_format": response_format({"type": "string", "enum": choices})},
            {"response_format": in_object},
        ]
        self._form = 0  # the cheapest that the server is not known to refuse or ignore

    def worded(self, body: Body) -> Body:
        """The request in the form that is tried first."""
        return self._in_form(body, self._form)

    def for_any_server(self, body: Body) -> Body:
        return self._in_form(body, len(self._forms) - 1)

    async def ask(self, body: Body, attempt: Callable[[Body], Awaitable[T]]) -> T:
        """Try the forms in turn. Once a later one has given a label, further requests start with it."""
        form = self._form
        while True:
            try:
                outcome = await attempt(self._in_form(body, form))
            except RequestFailed as failure:
                if form == len(self._forms) - 1 or not _may_be_the_form(failure):
                    raise
                form += 1
            else:
                self._form = max(self._form, form)
                return outcome

    def _in_form(self, body: Body, form: int) -> Body:
        worded = dict(body)
        if "messages" in body:
            worded["messages"] = self._with_instruction(body["messages"])
        elif "prompt" in body:
            worded["prompt"] = f"{self._instruction}\n\n{body['prompt']}"
        if body.get("response_format") != self._in_object:  # the row has a format of its own
            return worded
        del worded["response_format"]
        worded.update(self._forms[form])
        if "guided_choice" in self._forms[form]:  # a server that ignores the field would write on and on
            name = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
            limit = body.get(name)
            worded[name] = min(limit, self._most_tokens) if isinstance(limit, int) else self._most_tokens
        return worded

    def _with_instruction(self, messages: list[Any]) -> list[Any]:
        """It opens the user's last message, where a small model heeds it best and the server can cache it."""
        for place, message in reversed(list(enumerate(messages))):
            if message.get("role") != "user":
                continue
            content = message.get("content") or ""
            if isinstance(content, list):
                content = [{"type": "text", "text": self._instruction}, *content]
            else:
                content = f"{self._instruction}\n\n{content}"
            return [*messages[:place], {**message, "content": content}, *messages[place + 1 :]]
        return [*messages, {"role": "user", "content": self._instruction}]


def _may_be_the_form(failure: RequestFailed) -> bool:
    """Whether the server refused the request, or answered with something other than a label."""
    return failure.status in (400, 422) or failure.type in (INVALID_ANSWER, CUT_JSON, EMPTY_ANSWER)
