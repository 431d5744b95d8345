"""Hugging Face's Text Generation Inference."""

from engine.backends.tgi.backend import Tgi

__all__ = ["Tgi"]
