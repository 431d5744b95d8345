"""What a GGUF model needs of each GPU's memory, as llama.cpp lays it out. Every figure is in bytes."""

import bisect
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine.models.model_info import ModelInfo

MARGIN = 1 << 30  # on each GPU, for the driver's context, kernels and scratch space
CACHE_STEP = 256  # llama.cpp rounds a cache up to a multiple of so many tokens
_LEAST_POOL_BUFFERS = 100 << 20  # the sum leaves out small tensors, which only a tiny model would notice
ELEMENT_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "q8_0": 34 / 32, "q5_1": 24 / 32, "q5_0": 22 / 32}
ELEMENT_BYTES |= {"q4_1": 20 / 32, "q4_0": 18 / 32, "iq4_nl": 18 / 32}

# In these architectures every nth layer has full attention, and the others a sliding window. The figures are
# from llama.cpp's code, and a header may override them.
_FULL_EVERY = {"gemma2": 2, "gpt-oss": 2, "gemma3n": 5, "gemma3": 6, "gemma4": 6}
_FULL_EVERY |= dict.fromkeys(("cohere2", "olmo2", "exaone4", "exaone-moe", "afmoe", "llama4"), 4)
_FIXED_WINDOWS = {"gemma2": 4096, "llama4": 8192}
_ATTEND_EVERY_FOURTH = ("qwen3next", "qwen35", "qwen35moe")
_RECURRENT_WITHOUT_HEADS = ("jamba", "granitehybrid", "lfm2", "lfm2moe", "nemotron_h", "nemotron_h_moe")
_ALL_RECURRENT = ("mamba", "mamba2", "rwkv6", "rwkv7")
_LATENT = ("deepseek2", "mistral4")
_NO_CACHE = re.compile(r"(.*-)?(euro)?bert(-.*)?|gemma-embedding")
_GROUPED = re.compile(
    r"llama|deci|gemma|phi[23]|phimoe|qwen[23](vl)?(moe)?|mistral3|glm4(moe)?|chatglm|granite(moe)?|command-r"
    r"|starcoder2?|internlm2|minicpm|olmoe?|exaone|nemotron|stablelm|falcon|gpt2|gptneox|dbrx|deepseek|smollm3"
    r"|seed_oss|hunyuan-(dense|moe)|ernie4_5(-moe)?|minimax-m2|apertus|arcee|dots1|bailingmoe2?|falcon-h1"
)


class Size(NamedTuple):
    slots: int
    context: int  # the most tokens in one slot
    small_cache: bool = False  # q8_0 in place of f16
    pool: int | None = None  # tokens that the slots share; None if each has a cache of its own


@dataclass(frozen=True)
class Layout:
    """The engine's options that change what a model needs."""

    key_type: str = "f16"
    value_type: str = "f16"
    batch: int | None = 512  # None for the whole context, as an embedding model reads it
    flash_attention: bool = True
    f16_mask: bool = False  # the build is known to make no f32 copy of the attention mask
    full_windows: bool = False  # sliding layers hold the whole context too
    gpu_layers: int | None = None  # the last so many, of which the output is one; None for all
    on_cpu: tuple[str, ...] = ()  # regular expressions for the names of tensors that stay in main memory
    cache_on_gpu: bool = True
    shares: tuple[float, ...] = ()  # of the layers, for each GPU; by default as its free memory
    extra_bytes: int = 0  # adapters, and a projector that the user has named
    draft: ModelInfo | None = None  # a second model, which gets a context as large as the first one's
    rollbacks: int = 0  # for the model's own draft layers: further copies of each recurrent state


class Need(NamedTuple):
    weights: int = 0
    cache: int = 0
    buffers: int = 0
    margin: int = 0


class _Layer(NamedTuple):
    keys: int = 0  # elements that each token takes
    values: int = 0
    window: int | None = None  # the tokens that a sliding layer looks back on
    state: int = 0  # bytes that a recurrent layer takes for each slot


class Model:
    """Raises ValueError for a header that lacks the model's dimensions."""

    def __init__(self, info: ModelInfo, layout: Layout) -> None:
        self._info = info
        self._layout = layout
        self.architecture = str(info.keys.get("general.architecture"))
        self.is_known = _is_known(self.architecture)
        self._count = self._most("block_count")
        self._width = self._most("embedding_length")
        if not (0 < self._count <= 4096 and self._width):
            raise ValueError("its header gives no layers or no width")
        self._layers = [self._layer(index) for index in range(self._count)]
        self._weights = self._weights_by_layer()
        draft_layout = Layout(
            batch=layout.batch,
            flash_attention=layout.flash_attention,
            f16_mask=layout.f16_mask,
            shares=layout.shares,
        )
        self._draft = Model(layout.draft, draft_layout) if layout.draft and layout.draft.keys else None
        # q8_0 packs 32 elements of a head together.
        packs = all(size % 32 == 0 for size in (*self._head_sizes(""), *self._head_sizes("_swa")))
        self.takes_small_cache = packs and any(layer.keys for layer in self._layers)

    @property
    def caches_on_cpu(self) -> bool:
        """Whether the layout leaves some of the cache in main memory."""
        layers = self._layout.gpu_layers
        return not self._layout.cache_on_gpu or (layers is not None and layers < self._count)

    def needs(self, size: Size, free: Sequence[int]) -> list[Need]:
        """What each GPU has to hold. `free` is the memory of each, by which the layers are shared out."""
        weights = [0] * len(free)
        cache = [0] * len(free)
        weights[0] = self._layout.extra_bytes + self._info.projector_bytes
        for index, gpu in self._placement(free).items():
            weights[gpu] += self._weights[index]
            if index < self._count and self._layout.cache_on_gpu:
                cache[gpu] += self._cache(self._layers[index], size)

        needs = [Need()] * len(free)
        used = [gpu for gpu, held in enumerate(weights) if held]
        for gpu in used:
            buffers = self._buffers(
                size, has_output=gpu == used[-1], has_projector=gpu == 0, pipelined=len(free) > 1
            )
            needs[gpu] = Need(weights[gpu], cache[gpu], buffers, MARGIN)
        if self._draft:
            for gpu, draft in enumerate(self._draft.needs(size._replace(small_cache=False), free)):
                both = total([needs[gpu], draft])
                needs[gpu] = both._replace(margin=min(both.margin, MARGIN))  # one process has one margin
        return needs

    def _placement(self, free: Sequence[int]) -> dict[int, int]:
        """The GPU of each layer that is on one, by the layer's index. The output counts as a last layer."""
        layout = self._layout
        layers = self._count + 1
        on_gpu = layers if layout.gpu_layers is None else min(layout.gpu_layers, layers)
        shares: Sequence[float] = free
        if any(layout.shares):
            shares = [layout.shares[gpu] if gpu < len(layout.shares) else 0 for gpu in range(len(free))]
        bounds = [part / (sum(shares) or 1) for part in itertools.accumulate(shares)]
        placement = {}
        for position, index in enumerate(range(layers - on_gpu, layers)):
            placement[index] = min(bisect.bisect(bounds, position / on_gpu), len(free) - 1)
        return placement

    def checkpoint_bytes(self, size: Size) -> int:
        """Of one saved copy of a slot's sliding and recurrent layers, which cannot be rewound."""
        one_slot = size._replace(slots=1, pool=None)
        return sum(self._cache(layer, one_slot) if layer.window else layer.state for layer in self._layers)

    def _cache(self, layer: _Layer, size: Size) -> int:
        layout = self._layout
        key_bytes = ELEMENT_BYTES.get("q8_0" if size.small_cache else layout.key_type, 2)
        value_bytes = ELEMENT_BYTES.get("q8_0" if size.small_cache else layout.value_type, 2)
        per_token = layer.keys * key_bytes + layer.values * value_bytes
        states = size.slots * layer.state * (1 + layout.rollbacks)
        return round(self._cells(layer.window, size) * per_token + states)

    def _cells(self, window: int | None, size: Size) -> int:
        """The tokens that a layer has room for, over all slots."""
        if size.pool is None:
            return size.slots * self._cells(window, size._replace(slots=1, pool=padded(size.context)))
        if window and not self._layout.full_windows:
            return padded(min(size.pool, size.slots * window + self._batch(size)))
        return size.pool

    def _batch(self, size: Size) -> int:
        return self._layout.batch or size.context

    def _buffers(self, size: Size, *, has_output: bool, has_projector: bool, pipelined: bool) -> int:
        """An upper bound: llama.cpp lets some of these share their memory."""
        experts = self._most("expert_used_count") * (self._most("expert_feed_forward_length") + self._width)
        inner = max(self._most("feed_forward_length"), experts, 4 * self._most("ssm.inner_size"))
        floats = 4 * inner + 8 * self._width  # for each token of a batch
        if has_output and not _NO_CACHE.fullmatch(self.architecture):
            # Older builds keep a copy of the logits, unless the batch is the whole context.
            floats += self._vocabulary_size() * (2 if self._layout.batch else 1)
        if not self._layout.flash_attention:  # the scores, and their softmax
            floats += 2 * (size.pool or padded(size.context)) * self._most("attention.head_count")
        count = 4 * self._batch(size) * floats
        count += self._mask_bytes(size) * (4 if pipelined else 1)
        count += 3 * size.slots * max(layer.state for layer in self._layers)
        if size.small_cache or ELEMENT_BYTES.get(self._layout.key_type, 2) < 2:  # a layer is unpacked to f16
            count += 2 * self._cells(None, size) * max(layer.keys + layer.values for layer in self._layers)
        if has_projector:  # an image's activations, which llama.cpp sizes only as it loads
            count += self._info.projector_bytes // 2
        return max(count, _LEAST_POOL_BUFFERS) if size.pool else count

    def _mask_bytes(self, size: Size) -> int:
        """In a pool, a mask spans the cache of all slots."""
        batch = self._batch(size)
        if size.pool is None:
            return 8 * batch * padded(size.context)
        windows = {layer.window for layer in self._layers if layer.keys}  # each kind of layer has a mask
        cells = sum(self._cells(window, size) for window in windows)
        if self._layout.f16_mask and self._layout.flash_attention:
            return cells * (2 * batch + 4 * size.slots)  # such a build also lists each slot's cells
        return cells * 6 * batch

    def _vocabulary_size(self) -> int:
        tokens = self._info.keys.get("tokenizer.ggml.tokens", 0)  # a long list is replaced by its length
        return self._most("vocab_size") or (len(tokens) if isinstance(tokens, list) else tokens)

    def _weights_by_layer(self) -> list[int]:
        """The input's embeddings go with the output: they may be one tensor, which the GPU then holds."""
        weights = [0] * (self._count + 1)
        for name, count in self._info.tensors.items():
            if not any(re.search(pattern, name) for pattern in self._layout.on_cpu):
                found = re.match(r"blk\.(\d+)\.", name)
                index = min(int(found[1]), self._count) if found else self._count
                weights[index] += count
        return weights

    def _layer(self, index: int) -> _Layer:
        if not self.is_known:
            return self._largest_layer()
        name = self.architecture
        heads = self._at("attention.head_count_kv", index, self._at("attention.head_count", index))
        draft_layers = self._most("nextn_predict_layers")
        if index >= self._count - draft_layers and self._layout.rollbacks:
            key, value = self._head_sizes("")
            return _Layer(heads * key, heads * value)
        uncached_layers = draft_layers + self._most("attention.shared_kv_layers")
        if index >= self._count - uncached_layers or _NO_CACHE.fullmatch(name):
            return _Layer()
        if self._is_recurrent(index, heads):
            is_feed_forward = name.startswith("nemotron_h") and self._at("feed_forward_length", index)
            return _Layer() if is_feed_forward else _Layer(state=self._state())
        window = self._window(index)
        key, value = self._head_sizes("_swa" if window else "")
        if name in _LATENT and self._most("attention.key_length_mla"):
            value = 0  # the keys hold the compressed values too
        return _Layer(heads * key, heads * value, window, self._state() if name == "falcon-h1" else 0)

    def _largest_layer(self) -> _Layer:
        """For an unknown architecture: the largest cache and state that the header could mean."""
        heads = self._most("attention.head_count_kv") or self._most("attention.head_count")
        key, value = self._head_sizes("")
        indexer = self._most("attention.indexer.key_length")
        passes = self._most("num_loops") or 1
        return _Layer((heads * key + indexer) * passes, heads * value * passes, state=self._state())

    def _is_recurrent(self, index: int, heads: int) -> bool:
        if self.architecture in _ATTEND_EVERY_FOURTH:
            usual = (index + 1) % (self._most("full_attention_interval") or 4) != 0
            return bool(self._at("attention.recurrent_layers", index, usual))
        hybrid = self.architecture in _RECURRENT_WITHOUT_HEADS
        return self.architecture in _ALL_RECURRENT or (hybrid and not heads)

    def _window(self, index: int) -> int | None:
        if self.architecture not in _FULL_EVERY or (self.architecture == "exaone4" and self._count != 64):
            return None
        window = self._at("attention.sliding_window", 0, _FIXED_WINDOWS.get(self.architecture, 0))
        if window and self.architecture == "llama4":
            window = _FIXED_WINDOWS["llama4"]
        pattern = self._key("attention.sliding_window_pattern") or _FULL_EVERY[self.architecture]
        if isinstance(pattern, list):
            slides = bool(self._at("attention.sliding_window_pattern", index))
        else:
            slides = (index + 1) % pattern != 0
        return window if window and slides else None

    def _head_sizes(self, suffix: str) -> tuple[int, int]:
        """The lengths of a key and of a value. `suffix` is "_swa" for a sliding layer."""
        usual = self._width // (self._most("attention.head_count") or self._width)
        key = self._most(f"attention.key_length{suffix}") or self._most("attention.key_length")
        value = self._most(f"attention.value_length{suffix}") or self._most("attention.value_length")
        return key or usual, value or usual

    def _state(self) -> int:
        """Of one recurrent layer for one slot, in float32."""
        most = self._most
        if most("wkv.head_size"):  # RWKV
            return 4 * self._width * (most("wkv.head_size") + (most("token_shift_count") or 2))
        if most("shortconv.l_cache"):  # LFM2
            return 4 * self._width * (most("shortconv.l_cache") - 1)
        head = most("kda.head_dim")
        if head:  # Kimi's delta attention
            return 4 * most("attention.head_count") * head * (head + 3 * max(most("ssm.conv_kernel") - 1, 3))
        inner = most("ssm.inner_size")
        state = most("ssm.state_size")
        convolved = max(most("ssm.conv_kernel") - 1, 0) * (inner + 2 * most("ssm.group_count") * state)
        return 4 * (convolved + inner * state)

    def _key(self, name: str) -> Any:
        value = self._info.keys.get(f"{self.architecture}.{name}")
        items = value if isinstance(value, list) else [value]
        return value if items and all(isinstance(item, int) and item >= 0 for item in items) else None

    def _at(self, name: str, index: int, default: int = 0) -> int:
        """A key may hold one number for all layers, or one for each."""
        value = self._key(name)
        if isinstance(value, list):
            value = value[index] if index < len(value) else None
        return default if value is None else int(value)

    def _most(self, name: str) -> int:
        """A key's largest value over all layers; 0 if the header lacks it."""
        value = self._key(name) or 0
        return int(max(value) if isinstance(value, list) else value)


def total(needs: Iterable[Need]) -> Need:
    """Add them up, part by part."""
    return Need(*(sum(parts) for parts in zip(*needs, strict=True)))


def _is_known(architecture: str) -> bool:
    listed = (*_FULL_EVERY, *_ATTEND_EVERY_FOURTH, *_RECURRENT_WITHOUT_HEADS, *_ALL_RECURRENT, *_LATENT)
    return architecture in listed or bool(
        _GROUPED.fullmatch(architecture) or _NO_CACHE.fullmatch(architecture)
    )


def padded(tokens: int) -> int:
    return (tokens + CACHE_STEP - 1) // CACHE_STEP * CACHE_STEP
