"""Llama-architecture models with SmolLM's tokenizer."""

from dataclasses import replace
from functools import partial

import gguf

from engine.models.convert.source import Array, Checkpoint, Recipe, Tensor, Untested, require

_OFF = (None, False)
# Transformers 5 leaves out SmolLM's first step, as it trains and as it saves. What remains is GPT-2's.
_PRE_TOKENIZERS = {("Digits", "ByteLevel"): "smollm", ("ByteLevel",): "gpt-2"}


class Llama(Recipe):
    architecture = "llama"
    default_type = "Q8_0"

    def __init__(self, source: Checkpoint) -> None:
        super().__init__(source)
        require(
            self.config,
            "a Llama",
            hidden_act=("silu",),
            rope_scaling=(None,),
            rope_interleaved=_OFF,
            partial_rotary_factor=(None, 1),
            attention_bias=_OFF,
            mlp_bias=_OFF,
        )
        require(self.config.get("rope_parameters"), "a Llama", rope_type=(None, "default"))
        self.heads = self.config["num_attention_heads"]
        self.kv_heads = self.config.get("num_key_value_heads") or self.heads
        self.head_size = self.config["hidden_size"] // self.heads
        require(self.config, "a Llama", head_dim=(None, self.head_size))
        self.pre_tokenizer = self._check_tokenizer()
        self.tokens, self.types = source.vocabulary()

    def _check_tokenizer(self) -> str:
        """Returns llama.cpp's name for the pre-tokenizer, which is all that a GGUF says of it."""
        tokenizer = self.source.tokenizer
        where = "a tokenizer"
        splitting = tokenizer.get("pre_tokenizer") or {}
        steps = splitting.get("pretokenizers", [splitting])
        name = _PRE_TOKENIZERS.get(tuple(step.get("type") for step in steps))
        if not name:
            raise Untested("a Llama whose tokenizer is not SmolLM's")
        if name == "smollm":
            require(steps[0], where, individual_digits=(True,))
        require(steps[-1], where, add_prefix_space=(False,), use_regex=(None, True))
        require(tokenizer, where, normalizer=(None,))
        after = tokenizer.get("post_processor") or {}
        adds_nothing = [list(piece) for piece in after.get("single", ())] == [["Sequence"]]
        if not adds_nothing:
            require(after, "a tokenizer's post-processor", type=(None, "ByteLevel"))
        require(tokenizer["model"], where, type=("BPE",), byte_fallback=_OFF, ignore_merges=_OFF)
        require(self.source.json("tokenizer_config.json"), where, add_bos_token=_OFF, add_eos_token=_OFF)
        return name

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        self.describe_shape(writer)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_rope_freq_base((config.get("rope_parameters") or config).get("rope_theta", 10000.0))
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_vocab_size(config["vocab_size"])
        writer.add_rope_dimension_count(self.head_size)

        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        self.source.special_tokens(merges=True).add_to_gguf(writer, quiet=True)
        writer.add_add_space_prefix(False)
        if "add_bos_token" not in self.source.json("tokenizer_config.json"):
            writer.add_add_bos_token(False)

    def tensors(self) -> list[Tensor]:
        stored = [tensor for tensor in self.source.tensors() if not tensor.name.endswith(".inv_freq")]
        heads = {"attn_q": self.heads, "attn_k": self.kv_heads}
        result = []
        for tensor in self.renamed(stored, gguf.MODEL_ARCH.LLAMA):
            count = heads.get(tensor.name.split(".")[-2])
            result.append(replace(tensor, change=partial(interleave, heads=count)) if count else tensor)
        return result


def interleave(rows: Array, heads: int) -> Array:
    """Transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    return rows.reshape(heads, 2, -1, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape)
