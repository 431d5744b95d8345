"""How long a request may be on llama-server, and whether its slots can share one pool."""

from engine.backends.llamacpp.options import Options
from engine.fitting import Fit
from engine.models.model_info import ModelInfo
from utils.routes import Task
from utils.settings import Settings

_TRAINED = "context_length"
_ORIGINAL = "rope.scaling.original_context_length"
# These take a tensor's shape or a part of their graph from the trained context, so it cannot be overridden.
_FIXED_CONTEXT = ("gpt2", "starcoder", "mpt", "glm-dsa", "laguna")
# These switch to their long RoPE factors once a slot could hold more than the original context.
_LONG_ROPE = ("phi3", "phimoe", "minicpm", "minicpm3")
_NO_POOL = ("minimax-m3",)  # in a pool, its sparse attention is replaced by a dense one


class Context:
    """llama-server gives a request its slot's cache, but no more than the model's trained context."""

    def __init__(self, info: ModelInfo, options: Options, settings: Settings) -> None:
        self._info = info
        self._options = options
        self._architecture = str(info.keys.get("general.architecture"))
        self._trained = self._number(_TRAINED)
        self._original = self._number(_ORIGINAL) or self._trained
        self.longest = self._extended() or self._trained  # that the model can use
        caps = [cap for cap in (settings.max_model_len, options.number("KV_UNIFIED_PER_SLOT")) if cap]
        self.cap = min(*caps, self.longest or caps[0]) if caps else None  # that the user has set

    def _number(self, name: str) -> int | None:
        return self._options.overridden(f"{self._architecture}.{name}") or self._info.number(name)

    def _extended(self) -> int | None:
        """The context that the user's YaRN flags give the model."""
        options = self._options
        kind = options.value("ROPE_SCALING_TYPE")
        kind = kind or self._info.keys.get(f"{self._architecture}.rope.scaling.type")
        factor = options.rope_factor()
        original = options.number("YARN_ORIG_CTX") or self._original
        if kind != "yarn" or not (factor and original) or self._architecture in _FIXED_CONTEXT:
            return None
        return int(original * factor)

    @property
    def is_pooled(self) -> bool:
        """Unless the user has chosen, a chat model gets a pool wherever that changes no answer."""
        if self._options.embeds(self._info):
            return False
        chosen = self._options.wants_pool()
        if chosen is not None:
            return chosen
        is_for_chat = self._options.task(self._info) is Task.GENERATION
        return is_for_chat and self._architecture not in _NO_POOL and self._can_cap_in_pool()

    def _can_cap_in_pool(self) -> bool:
        if self.cap is None or self.cap == self._trained:
            return True
        if not self._original or self._architecture in _FIXED_CONTEXT:
            return False
        return self._architecture not in _LONG_ROPE or self.cap > self._original

    def overrides(self, fit: Fit) -> list[str]:
        """Values for --override-kv, by which every build gives a request the context that was planned.

        RoPE's original context defaults to the trained one, so it is held at what it was.
        """
        if not (self._trained and self.longest and fit.context) or self._architecture in _FIXED_CONTEXT:
            return []
        planned = min(fit.context, self.longest)
        cache = fit.context if fit.pool is None else fit.pool or self._trained
        if planned == min(cache, self._trained):
            return []
        keys = {_TRAINED: planned, _ORIGINAL: self._original}
        return [f"{self._architecture}.{name}=int:{value}" for name, value in keys.items()]
