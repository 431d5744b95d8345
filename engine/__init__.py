"""Everything about the local inference server. It knows no platform."""

from engine.core import Engine, LlamaCPPEngine, LlamaCPPOpenAIEngine
from engine.rewriting import rewrite

__all__ = ["Engine", "LlamaCPPEngine", "LlamaCPPOpenAIEngine", "rewrite"]
