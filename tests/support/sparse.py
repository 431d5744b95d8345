"""Models of any size that take kilobytes of disk: a true GGUF header, and a hole for the weights.

The dimensions are those of well-known models, with only the tensors that llama.cpp insists on.
"""

import math
import os

import gguf
import numpy as np

Q4_0, F32 = gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.F32


def write(path, architecture, keys, layer, top=None, *, extra=None, kind=Q4_0, shards=0):
    """`layer(index)` maps a layer's tensors to their shapes. `shards` cuts the file into so many."""
    width, vocabulary = keys["embedding_length"], keys["vocab_size"]
    tensors = {"token_embd": (width, vocabulary), "output_norm": (width,), **(top or {})}
    for index in range(keys["block_count"]):
        tensors |= {f"blk.{index}.{name}": shape for name, shape in layer(index).items()}
    keys = {"context_length": 131072, "attention.layer_norm_rms_epsilon": 1e-5, **keys}
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=shards and -(-len(tensors) // shards))
    own = {f"{architecture}.{name}": value for name, value in keys.items()}
    for name, value in {"tokenizer.ggml.model": "none", **own, **(extra or {})}.items():
        adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        adders.get(type(value), writer.add_array)(name, value)
    for name, shape in tensors.items():
        if shape:
            storage = kind if len(shape) > 1 and shape[0] % 32 == 0 and "bias" not in name else F32
            block, block_bytes = gguf.GGML_QUANT_SIZES[storage]
            full = name if name.endswith((".bias", "ssm_a", "ssm_d")) else f"{name}.weight"
            writer.add_tensor_info(
                full, shape[::-1], np.float32, math.prod(shape) // block * block_bytes, storage
            )
    holes = [
        sum(gguf.GGUFWriter.ggml_pad(info.nbytes, 32) for info in shard.values()) for shard in writer.tensors
    ]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    files = writer.format_shard_names(writer.path)
    writer.close()
    for file, hole in zip(files, holes, strict=True):
        os.truncate(file, gguf.GGUFWriter.ggml_pad(os.path.getsize(file), 32) + hole)
    return files[0]


def _keys(layers, width, heads, kv_heads, head, inner, vocabulary, **more):
    keys = {"block_count": layers, "embedding_length": width, "feed_forward_length": inner}
    keys |= {"vocab_size": vocabulary, "attention.head_count": heads, "attention.head_count_kv": kv_heads}
    keys |= {"attention.key_length": head, "attention.value_length": head}
    return keys | {name.replace("__", "."): value for name, value in more.items()}


def _attention(width, heads, kv_heads, head):
    queries, keys = heads * head, kv_heads * head
    shapes = {"attn_q": (width, queries), "attn_k": (width, keys), "attn_v": (width, keys)}
    return {**shapes, "attn_output": (queries, width)}


def _feed_forward(width, inner, experts=0, suffix=""):
    each, suffix = ((experts,), "_exps") if experts else ((), suffix)
    shapes = {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
    router = {"ffn_gate_inp": (width, experts)} if experts else {}
    return {f"ffn_{name}{suffix}": (*shape, *each) for name, shape in shapes.items()} | router


def _norms(size, names):
    return dict.fromkeys(names.split(), (size,))


def _plain(architecture, *dimensions, norms="attn_norm ffn_norm", head_norms=False, experts=(0, 0), **more):
    """Every layer alike."""
    _, width, heads, kv_heads, head, inner, vocabulary = dimensions
    if experts[0]:
        more |= {
            "expert_count": experts[0],
            "expert_used_count": experts[1],
            "expert_feed_forward_length": inner,
        }
    layer = _attention(width, heads, kv_heads, head) | _feed_forward(width, inner, experts[0])
    layer |= _norms(width, norms) | _norms(head, "attn_q_norm attn_k_norm" if head_norms else "")
    layer |= more.pop("tensors", {})
    top = {} if architecture.startswith(("gemma", "cohere")) else {"output": (width, vocabulary)}
    return architecture, _keys(*dimensions, **more), lambda _: layer, top


_GEMMA_NORMS = "attn_norm ffn_norm post_attention_norm post_ffw_norm"


def _gemma4():
    slides = [index % 6 != 5 for index in range(42)]
    keys = _keys(42, 2560, 8, [2 if one else 1 for one in slides], 512, 10240, 262144)
    keys |= {"attention.sliding_window": 512, "attention.sliding_window_pattern": slides}
    keys |= {"attention.key_length_swa": 256, "attention.value_length_swa": 256}
    keys |= {"attention.shared_kv_layers": 18, "embedding_length_per_layer_input": 0}

    def layer(index):
        kv_heads, head = (2, 256) if slides[index] else (1, 512)
        shapes = _attention(2560, 8, kv_heads, head) | _feed_forward(2560, 10240)
        return shapes | _norms(2560, _GEMMA_NORMS) | _norms(head, "attn_q_norm attn_k_norm")

    return "gemma4", keys, layer, {"rope_freqs": (256,)}


def _gpt_oss():
    biases = {"attn_output.bias": (2880,), "ffn_gate_inp.bias": (32,), "attn_sinks": (64,)}
    biases |= {f"ffn_{name}_exps.bias": (2880, 32) for name in ("gate", "up", "down")}
    options = {"norms": "attn_norm post_attention_norm", "attention__sliding_window": 128, "tensors": biases}
    return _plain("gpt-oss", 24, 2880, 64, 8, 64, 2880, 201088, experts=(32, 4), **options)


def _deepseek():
    keys = _keys(27, 2048, 16, 1, 576, 10944, 102400, expert_count=64, expert_used_count=6)
    keys |= {
        "attention.value_length": 512,
        "attention.key_length_mla": 192,
        "attention.value_length_mla": 128,
    }
    keys |= {"attention.kv_lora_rank": 512, "rope.dimension_count": 64, "leading_dense_block_count": 1}
    keys |= {"expert_feed_forward_length": 1408, "expert_shared_count": 2, "expert_weights_scale": 1.0}
    latent = {"attn_q": (2048, 3072), "attn_kv_a_norm": (512,), "attn_kv_a_mqa": (2048, 576)}
    latent |= {"attn_k_b": (128, 512, 16), "attn_v_b": (512, 128, 16), "attn_output": (2048, 2048)}
    latent |= _norms(2048, "attn_norm ffn_norm")
    experts = _feed_forward(2048, 1408, 64) | _feed_forward(2048, 2816, suffix="_shexp")
    return "deepseek2", keys, lambda index: latent | (experts if index else _feed_forward(2048, 10944))


def _ssm(inner, state, heads, groups):
    names = ("conv_kernel", "inner_size", "state_size", "time_step_rank", "group_count")
    return {f"ssm.{name}": value for name, value in zip(names, (4, inner, state, heads, groups), strict=True)}


def _mamba_layer(width, state, heads, groups):
    inner, convolved = 2 * width, 2 * width + 2 * groups * state
    shapes = {"ssm_in": (width, inner + convolved + heads), "ssm_out": (inner, width), "attn_norm": (width,)}
    shapes |= {"ssm_conv1d": (4, convolved), "ssm_conv1d.bias": (convolved,), "ssm_dt.bias": (heads,)}
    return shapes | {"ssm_a": (1, heads), "ssm_d": (1, heads), "ssm_norm": (inner // groups, groups)}


def _mamba():
    keys = {"block_count": 24, "embedding_length": 768, "vocab_size": 50288, **_ssm(1536, 128, 24, 1)}
    return "mamba2", keys | {"attention.head_count": 24}, lambda _: _mamba_layer(768, 128, 24, 1)


def _granite_hybrid():
    kv_heads = [8 if index % 10 == 5 else 0 for index in range(40)]

    def layer(index):
        mixer = _attention(2048, 32, 8, 64) if kv_heads[index] else _mamba_layer(2048, 128, 64, 1)
        return mixer | _feed_forward(2048, 8192) | _norms(2048, "attn_norm ffn_norm")

    return "granitehybrid", _keys(40, 2048, 32, kv_heads, 64, 8192, 100352) | _ssm(4096, 128, 64, 1), layer


def _qwen35():
    keys = _keys(64, 5120, 24, 4, 256, 17408, 248320) | _ssm(6144, 128, 48, 16)
    keys |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    full = _attention(5120, 24, 4, 256) | {"attn_q": (5120, 12288)} | _norms(256, "attn_q_norm attn_k_norm")
    linear = {"attn_qkv": (5120, 10240), "attn_gate": (5120, 6144), "ssm_conv1d": (4, 10240), "ssm_a": (48,)}
    linear |= {"ssm_dt.bias": (48,), "ssm_beta": (5120, 48), "ssm_alpha": (5120, 48), "ssm_norm": (128,)}
    linear |= {"ssm_out": (6144, 5120)}
    common = _feed_forward(5120, 17408) | _norms(5120, "attn_norm post_attention_norm")
    return "qwen35", keys, lambda index: common | (linear if (index + 1) % 4 else full)


def _lfm2():
    kv_heads = [8 if index % 3 == 2 else 0 for index in range(16)]
    full = _attention(2048, 32, 8, 64) | _norms(64, "attn_q_norm attn_k_norm")
    short = {
        "shortconv.conv": (3, 2048),
        "shortconv.in_proj": (2048, 6144),
        "shortconv.out_proj": (2048, 2048),
    }
    common = _feed_forward(2048, 8192) | _norms(2048, "attn_norm ffn_norm")
    keys = _keys(16, 2048, 32, kv_heads, 64, 8192, 65536, shortconv__l_cache=3)
    top = {"output_norm": None, "token_embd_norm": (2048,)}
    return "lfm2", keys, lambda index: common | (full if kv_heads[index] else short), top


MODELS = {
    "llama-8b": _plain("llama", 32, 4096, 32, 8, 128, 14336, 128256),
    "llama-70b": _plain("llama", 80, 8192, 64, 8, 128, 28672, 128256),
    "mixtral": _plain("llama", 32, 4096, 32, 8, 128, 14336, 32000, experts=(8, 2), context_length=32768),
    "qwen2-7b": _plain("qwen2", 28, 3584, 28, 4, 128, 18944, 152064),
    "qwen3-32b": _plain("qwen3", 64, 5120, 64, 8, 128, 25600, 151936, head_norms=True, context_length=40960),
    "qwen3-30b-a3b": _plain("qwen3moe", 48, 2048, 32, 4, 128, 768, 151936, head_norms=True, experts=(128, 8)),
    "phi3": _plain(
        *("phi3", 32, 3072, 32, 32, 96, 8192, 32064),
        tensors={"ffn_gate": None, "ffn_up": (3072, 16384)},
        context_length=4096,
        attention__sliding_window=2047,
    ),
    "gemma2-9b": _plain(
        "gemma2", 42, 3584, 16, 8, 256, 14336, 256000, norms=_GEMMA_NORMS, context_length=8192
    ),
    "gemma3-27b": _plain(
        *("gemma3", 62, 5376, 32, 16, 128, 21504, 262144),
        norms=_GEMMA_NORMS,
        head_norms=True,
        attention__sliding_window=1024,
    ),
    "gemma4": _gemma4(),
    "gpt-oss-20b": _gpt_oss(),
    "command-r7b": _plain(
        *("cohere2", 32, 4096, 32, 8, 128, 14336, 256000),
        norms="attn_norm",
        attention__sliding_window=4096,
        attention__layer_norm_epsilon=1e-5,
        logit_scale=0.25,
    ),
    "olmo3-7b": _plain(
        *("olmo2", 32, 4096, 32, 32, 128, 11008, 100278),
        norms="attn_q_norm attn_k_norm post_attention_norm post_ffw_norm",
        attention__sliding_window=4096,
    ),
    "llama4-scout": _plain(
        *("llama4", 48, 5120, 40, 8, 128, 8192, 202048),
        experts=(16, 1),
        tensors=_feed_forward(5120, 8192, suffix="_shexp"),
        interleave_moe_layer_step=1,
    ),
    "deepseek-v2-lite": _deepseek(),
    "mamba2-130m": _mamba(),
    "granite-4-micro": _granite_hybrid(),
    "qwen3.5-27b": _qwen35(),
    "lfm2": _lfm2(),
}


def _byte_vocabulary():
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {
        "model": "llama",
        "tokens": tokens,
        "scores": [0.0] * 259,
        "token_type": [2, 3, 3] + [6] * 256,
    }
    return {f"tokenizer.ggml.{name}": value for name, value in vocabulary.items()}


def small_recurrent(path):
    """A Mamba that runs at once, with a token for each byte. Its weights are all zero."""
    keys = {"block_count": 2, "embedding_length": 64, "vocab_size": 259, "attention.head_count": 2}
    return write(
        path,
        "mamba2",
        keys | _ssm(128, 16, 2, 1),
        lambda _: _mamba_layer(64, 16, 2, 1),
        extra=_byte_vocabulary(),
        kind=F32,
    )


def small_sliding(path):
    """The same of a Gemma 3, with a context of 8,192 tokens and a window of 512."""
    options = {"norms": _GEMMA_NORMS, "attention__sliding_window": 512, "context_length": 8192}
    model = _plain("gemma3", 6, 64, 1, 1, 32, 64, 259, head_norms=True, **options)
    return write(path, *model, extra=_byte_vocabulary(), kind=F32)


def model(folder, name, file=None, **options):
    """Write one of MODELS, and return its path."""
    path = folder / (file or f"{name}.gguf")
    path.parent.mkdir(parents=True, exist_ok=True)
    return write(path, *MODELS[name], **options)
