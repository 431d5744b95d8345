"""PEFT folders, written with numpy as `save_pretrained` would."""

import json
from pathlib import Path

import numpy as np

from tests.support.models import safetensors
from utils.settings import DEMO_MODEL

DEMO_LAYERS = 30
# The outputs and inputs of the demo model's projections.
DEMO_SHAPES = {
    "self_attn.q_proj": (576, 576),
    "self_attn.k_proj": (192, 576),
    "self_attn.o_proj": (576, 576),
}


def peft_files(seed=0, *, layers=DEMO_LAYERS, shapes=DEMO_SHAPES, spread=0.25, tensors=None, **config):
    """An adapter's files by name, as `Hub.add` takes them. `tensors` and `config` add to the usual ones.

    By default it is for the demo model, and strong enough that each seed gives other greedy answers.
    """
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": DEMO_MODEL,
        "r": 8,
        "lora_alpha": 8,
        "target_modules": [projection.partition(".")[2] for projection in shapes],
        "bias": "none",
        **config,
    }
    random = np.random.RandomState(seed)
    matrices = {}
    for layer in range(layers):
        for projection, (outputs, inputs) in shapes.items():
            module = f"base_model.model.model.layers.{layer}.{projection}"
            matrices[f"{module}.lora_A.weight"] = random.normal(0, spread, (config["r"], inputs))
            matrices[f"{module}.lora_B.weight"] = random.normal(0, spread, (outputs, config["r"]))
    matrices |= tensors or {}
    return {
        "adapter_config.json": json.dumps(config).encode(),
        "adapter_model.safetensors": safetensors({n: m.astype(np.float32) for n, m in matrices.items()}),
    }


def peft_folder(folder, seed=0, **options):
    """Write `peft_files` into the folder, and return it."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in peft_files(seed, **options).items():
        (folder / name).write_bytes(content)
    return folder
