"""Everything about the local inference server. It knows no platform."""

from engine import moved as moved
from engine.core import LlamaCPPEngine, LlamaCPPOpenAIEngine

__all__ = ["LlamaCPPEngine", "LlamaCPPOpenAIEngine"]
