"""Makes what the tests compare with, using the real peft. It runs in an environment that has torch.

python reference.py OUTPUT DEMO_FOLDER EMBEDDER_FOLDER RERANKER_FOLDER
"""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers as tf

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WIDE_HEADS = {**SIZES, "head_dim": 32}  # so that a head's size does not follow from the width
GEMMA = {**WIDE_HEADS, "query_pre_attn_scalar": 32, "sliding_window": 128}
GEMMA3 = {**GEMMA, "num_hidden_layers": 6}  # llama.cpp needs a layer of full attention, which is the sixth
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "llama": tf.LlamaConfig(**SIZES),
    "mistral": tf.MistralConfig(**WIDE_HEADS),
    "qwen2": tf.Qwen2Config(**SIZES),
    "qwen3": tf.Qwen3Config(**WIDE_HEADS),
    "gemma": tf.GemmaConfig(**WIDE_HEADS),
    "gemma2": tf.Gemma2Config(**GEMMA),
    "gemma3": tf.Gemma3TextConfig(**GEMMA3),
    "gemma3-multimodal": tf.Gemma3Config(text_config=GEMMA3, vision_config=VISION),
    "phi3": tf.Phi3Config(**SIZES),
}
TARGETS = [f"{name}_proj" for name in ("q", "k", "v", "qkv", "o", "gate", "up", "gate_up", "down")]
PATTERNS = {
    "rank_pattern": {"o_proj": 2, r"layers\.1\.mlp\.down_proj": 6},
    "alpha_pattern": {r"0\.self_attn\.o_proj": 1, "down_proj": 12, "k_proj": 3},
}
# Each adapter's options, and the type that it is saved in.
ADAPTERS = {
    "plain": ({}, torch.float32),
    "rslora": ({"use_rslora": True}, torch.bfloat16),
    "patterns": (PATTERNS, torch.float16),
    "one-layer": ({**PATTERNS, "use_rslora": True, "layers_to_transform": [0]}, torch.float32),
}
REFUSED = {
    "dora": peft.LoraConfig(target_modules=["q_proj"], use_dora=True),
    "pissa": peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa"),
    "saved": peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "tokens": peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3]),
    "embedding": peft.LoraConfig(target_modules=["q_proj", "embed_tokens"]),
    "ia3": peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]),
}
PROMPTS = [[1, 9, 33, 17, 60, 5, 41, 22, 8, 50, 13, 27], [1, 44, 7, 19, 3]]
TEXT = "In 1969,  12 people said: don't panic.\n\n 42 is the"


def random_model(config):
    torch.manual_seed(0)
    is_multimodal = isinstance(config, tf.Gemma3Config)
    kind = tf.AutoModelForImageTextToText if is_multimodal else tf.AutoModelForCausalLM
    model = kind.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "norm" in name:
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def logprobs(model, prompts=PROMPTS):
    return [model(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1).tolist() for ids in prompts]


def save_adapter(model, folder, options, dtype, spread=0.1):
    """Returns peft's model as it is loaded from the saved files, on a base of its own."""
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=TARGETS, task_type="CAUSAL_LM", **options)
    adapted = peft.get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name and "vision" not in name:  # text alone does not train the vision layers
            parameter.normal_(0, spread)
        if "lora_" in name:
            parameter.data = parameter.data.to(dtype)
    adapted.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(adapted.unload(), folder).eval()


def save_family(folder, config):
    folder.mkdir()
    model = random_model(config)
    torch_names = model.state_dict().items()
    language = {n.replace("language_model.", ""): t for n, t in torch_names if "vision" not in n}
    tensors = {name: tensor.tolist() for name, tensor in language.items() if "projector" not in name}
    base = {"config": config.get_text_config().to_dict(), "tensors": tensors}
    (folder / "base.json").write_text(json.dumps(base))
    expected = {"prompts": PROMPTS, "base": logprobs(model)}
    for name, (options, dtype) in ADAPTERS.items():
        expected[name] = logprobs(save_adapter(random_model(config), folder / name, options, dtype))
    (folder / "expected.json").write_text(json.dumps(expected))


def save_again(source, folder, kind):
    model = kind.from_pretrained(source)
    tokenizer = tf.AutoTokenizer.from_pretrained(source)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def main(output, demo, embedder, reranker):
    torch.set_grad_enabled(False)
    for name, config in CONFIGS.items():
        save_family(output / name, config)
    for name, config in REFUSED.items():
        peft.get_peft_model(random_model(CONFIGS["llama"]), config).save_pretrained(output / "refused" / name)

    save_again(embedder, output / "embedder", tf.AutoModel)
    save_again(reranker, output / "reranker", tf.AutoModelForSequenceClassification)
    model, tokenizer = save_again(demo, output / "demo", tf.AutoModelForCausalLM)
    ids = tokenizer(TEXT).input_ids
    expected = {"text": TEXT, "ids": ids, "base": logprobs(model.float(), [ids])}
    tuned = save_adapter(model, output / "demo-adapter", {"use_rslora": True}, torch.bfloat16, spread=0.02)
    expected["tuned"] = logprobs(tuned, [ids])
    (output / "demo.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
