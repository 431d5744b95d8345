"""Which engine the weights call for, when ENGINE is not set."""

import re
from typing import NamedTuple

from engine.models.names import NotConverted
from utils.errors import ConfigError, StokerError


class Choice(NamedTuple):
    engine: str
    reason: str  # completes "since ..."

    def __str__(self) -> str:
        return f"{self.engine}, since {self.reason}"

    def explaining(self, error: StokerError) -> ConfigError:
        """For a refusal by an engine that the user did not name."""
        return ConfigError(f"{error.message} ENGINE is not set, and the engine would be {self}.")


USUAL = Choice("llama.cpp", "ENGINE is not set and no weights need another engine")


def after(refusal: NotConverted) -> Choice:
    """The engine for weights that llama.cpp's plan has refused. All of a worker's models share it."""
    found = re.search(r"Cannot use '(.+?)'.* not tested on (.+)\. Name a GGUF", refusal.message, re.DOTALL)
    if not found:
        return Choice("vllm", "Stoker does not convert the weights to GGUF")
    return Choice("vllm", f"{found[1]} has no GGUF file, and Stoker does not convert {found[2]}")
