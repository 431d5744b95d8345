"""Where in a conversation a picture stands, which decides what happens if it cannot be read."""

from typing import Any

from engine.pipeline.pictures.places import Path
from utils import prompts
from utils.routes import EMBEDDINGS, RESPONSES


class History:
    def __init__(self, route: str, body: dict[str, Any]) -> None:
        self._field = "input" if route == RESPONSES else "messages"
        given = body.get(self._field)
        self._turns = given if isinstance(given, list) and route != EMBEDDINGS else []
        self._latest = prompts.latest_user_turn(self._turns)
        before_latest = self._turns[: self._latest.start] if self._latest else self._turns
        answers = [index for index, turn in enumerate(before_latest) if _is_the_models(turn)]
        self._last_answer = answers[-1] if answers else -1

    def is_answered(self, part: Path) -> bool:
        """Whether the model has spoken since this part."""
        index = self._turn_of(part)
        return index is not None and index <= self._last_answer

    def takes_a_note(self, part: Path) -> bool:
        """Whether a note may replace the part: it is in an earlier turn, or in a tool's result.

        A client sends those again with every request, so it could never get past a refusal.
        """
        index = self._turn_of(part)
        if index is None or not self._can_be_text(part):
            return False
        if index not in self._latest:
            return True
        match part:
            case (_, _, "content", int(block), *_):
                return prompts.type_of(self._turns[index]["content"][block]) == "tool_result"
        return False

    def _can_be_text(self, part: Path) -> bool:
        """Whether a text part may stand in this place."""
        match part:
            case (_, _, *_, "content" | "output" | "images", _):
                return True
            case ("input", _) | ("input", _, "output"):  # of Responses: a bare part, or a screenshot
                return True
        return False

    def _turn_of(self, part: Path) -> int | None:
        is_in_a_turn = self._turns and part[0] == self._field and len(part) > 1
        return int(part[1]) if is_in_a_turn else None


def _is_the_models(turn: Any) -> bool:
    return prompts.role_of(turn) == "assistant" or prompts.type_of(turn).endswith("_call")
