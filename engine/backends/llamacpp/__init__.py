"""llama.cpp's llama-server."""

from engine.backends.llamacpp.backend import LlamaCpp

__all__ = ["LlamaCpp"]
