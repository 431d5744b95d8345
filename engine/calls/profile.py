"""What is known about a running engine, and which of its models a request means."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from utils.errors import ModelNotFound
from utils.routes import Task

DEFAULT_NAME = "stoker"  # lets a client ask for the default model without knowing its name


def not_served(wanted: str, names: Iterable[str]) -> ModelNotFound:
    message = f"The model {wanted[:100]!r} is not served here. Use one of: {', '.join(names)}."
    return ModelNotFound(message, param="model")


@dataclass
class Profile:
    models: dict[str, str]  # the name that clients see -> the engine's own; the default comes first
    slots: int
    context: int | None = None  # tokens per request
    listing: list[dict[str, Any]] = field(default_factory=list)  # the engine's own /v1/models entries
    digest: str | None = None  # of the default model, where the engine gives one
    lacks: frozenset[Task] = frozenset()  # what the model is known not to be for
    reads: frozenset[str] | None = None  # the types of chat parts that it takes beside text, if known
    pool: int | None = None  # tokens of cache that the slots share, if Stoker must keep it from overflowing
    cheap_pool: int | None = None  # how full it is worth having, if each token attends over all that it holds
    aliases: tuple[str, ...] = ()  # the engine's further names for the default model

    @property
    def served(self) -> str | None:
        return next(iter(self.models), None)

    def choose(self, wanted: str | None) -> str | None:
        """The public name of the model that answers. With one model, any name means that one."""
        return self.named(wanted) if wanted and len(self.models) > 1 else self.served

    def named(self, wanted: str) -> str:
        name = self.find(wanted)
        if name is None:
            raise not_served(wanted, self.models)
        return name

    def find(self, wanted: str) -> str | None:
        if wanted in self.models:
            return wanted
        for name, engine_name in self.models.items():
            if wanted == engine_name or wanted.lower() == name.lower():
                return name
        if self.served and wanted.lower() in (DEFAULT_NAME, *map(str.lower, self.aliases)):
            return self.served
        return None

    def models_reply(self) -> dict[str, Any]:
        entries = {entry["id"]: entry for entry in self.listing}
        blank = {"object": "model", "created": 0, "owned_by": "stoker"}
        data = [{**entries.get(own, blank), "id": name} for name, own in self.models.items()]
        for entry in data[1:]:  # llama.cpp lists no adapter, so their entries are copies of the model's
            entry.pop("aliases", None)
        for entry in data:
            if "root" in entry:  # vLLM puts the path of the weights here
                entry["root"] = entry["id"]
        return {"object": "list", "data": data}
