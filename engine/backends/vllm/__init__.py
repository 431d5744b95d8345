"""vLLM's OpenAI server."""

from engine.backends.vllm.backend import Vllm

__all__ = ["Vllm"]
