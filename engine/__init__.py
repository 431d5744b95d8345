"""Everything about the local inference server. It knows no platform."""

import engine.runtime.neighbour  # noqa: F401 - before anything imports `utils`
from engine.core import Engine, LlamaCPPEngine, LlamaCPPOpenAIEngine
from engine.rewriting import rewrite

__all__ = ["Engine", "LlamaCPPEngine", "LlamaCPPOpenAIEngine", "rewrite"]
