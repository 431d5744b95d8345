"""Writes a tiny model as a GGUF, as llama.cpp's own converter would. It shares no code with Stoker's."""

import gguf
import numpy as np

from tests.support.models import finish_gguf

_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}


def write(path, config, tensors):
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(path, architecture)
    _describe(writer, architecture, config)
    known = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config["num_hidden_layers"])
    for name, values in tensors.items():
        array = np.array(values, np.float32)
        if architecture.startswith("gemma") and name == "lm_head.weight":
            continue
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            array += 1
        if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            order = np.arange(len(array)).reshape(heads, 2, -1).transpose(0, 2, 1).flatten()
            array = array[order]
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), array)
    finish_gguf(writer)
    return path


def _describe(writer, architecture, config):
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(head)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    rope = config["rope_parameters"]
    writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
    if architecture in ("gemma2", "gemma3"):
        writer.add_sliding_window(config["sliding_window"])
    if architecture == "gemma2":
        writer.add_attn_logit_softcapping(config["attn_logit_softcapping"])
        writer.add_final_logit_softcapping(config["final_logit_softcapping"])
    words = [f"\u2581w{index}" for index in range(3, config["vocab_size"])]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *words])
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.NORMAL] * len(words))
