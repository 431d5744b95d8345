"""Turns a model name into weights on disk: found, downloaded or converted.

Whatever is on disk is found without the network or a heavy import; the rest happens in a child process.
Every function raises ConfigError if each worker would fail alike, and HostError if this machine may be
at fault.
"""

from engine.models.find import find_folder, find_gguf, locate
from engine.models.header import gguf_metadata
from engine.models.names import public_name
from engine.models.search import Weights

__all__ = ["Weights", "find_folder", "find_gguf", "gguf_metadata", "locate", "public_name"]
